"""The daemon and its commands on servers that embed, or that build the prompt themselves."""

import base64
import json
import struct

import pytest

from tests.support.daemon import bench as new_bench
from tests.support.daemon import embed_job, job
from tests.support.scripted_server import GREETING, End, Http, always
from tests.support.vocabularies import save_model, smol_tokenizer


@pytest.fixture
def bench():
    with new_bench("vllm") as bench:
        yield bench


@pytest.fixture
def embedder(bench):
    def embed(body):
        too_long = any(len(text.split()) > 300 for text in body["input"])
        return Http(400) if too_long else [[0.5, 2.0] for _ in body["input"]]

    bench.server.embed = embed
    bench.server.script = bench.server.trial_script = always(Http(404))
    return bench


def test_a_server_that_embeds_is_found_out_sized_and_served(embedder):
    link = embedder.connect(MAX_PARALLEL_REQUESTS="auto")
    assert link.info["features"]["task"] == "embed"
    assert link.info["config"]["max_parallel_requests"] == 8
    assert 268 <= link.info["features"]["max_total_length"] <= 301
    (vector,) = link.send(embed_job("Hi")).last["embeddings"]
    assert struct.unpack("<2f", base64.b64decode(vector)) == (0.5, 2.0)
    assert "/v1/embeddings" in link.send(job()).error


def test_check_tries_an_embedding_and_objects_to_a_golden_file(embedder, tmp_path):
    (tmp_path / "golden.json").write_text(json.dumps([{"prompt": "Hi", "output_prompt": ["Ho"]}]))
    daemon = embedder.launch("check", GOLDEN_FILE=tmp_path / "golden.json")
    assert daemon.exit_code(90) == 2
    (failure,) = (line for line in daemon.output.splitlines() if "FAILED" in line)
    assert "GOLDEN_FILE" in failure and "makes embeddings" in failure


def test_a_model_without_a_tokenizer_is_probed_and_served_through_the_chat_route(bench):
    def chat(call):
        words = len(call.body["messages"][-1]["content"].split())
        return [Http(400) if words > 300 else GREETING, End()]

    bench.server.chat_script = chat
    link = bench.connect(MODEL_ID="/no/such/folder", MAX_PARALLEL_REQUESTS="auto")
    assert 268 <= link.info["features"]["max_total_length"] <= 340
    assert link.ask().text == GREETING and not bench.server.calls
    assert "Using the server's own chat route" in bench.daemon.log


def test_without_a_template_or_a_chat_route_only_raw_prompts_are_served(bench, tmp_path):
    folder = save_model(tmp_path, smol_tokenizer(), eos_token="<|endoftext|>")
    link = bench.connect(MODEL_ID=folder)
    assert "CHAT_TEMPLATE_FILE" in link.ask().error
    assert link.send(job(prompt="Hi")).text == GREETING
    assert "Only raw prompts are served" in bench.daemon.log
