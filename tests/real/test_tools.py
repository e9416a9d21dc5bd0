"""`batch`, `bench` and `verify` on a real model: through the coordinator, and straight to it."""

import contextlib
import json
from pathlib import Path

import pytest

from tests.clients.commands import asking, read_jsonl, started, write_jsonl
from tests.support.coordinator import CLIENT_KEY
from tests.support.stack import Stack
from tests.support.templates import HERMES

FRANCE, ITALY = "What is the capital of France?", "What is the capital of Italy?"


@pytest.fixture(scope="module")
def stack(llama, tmp_path_factory):
    with contextlib.ExitStack() as cleanup:
        stack = Stack(cleanup, llama, tmp_path_factory.mktemp("model"), HERMES)
        stack.add_worker(MAX_PARALLEL_REQUESTS=1)  # Batches would change llama.cpp's rounding.
        yield stack


@pytest.fixture(params=["coordinator", "llama-server"])
def url(request, stack):
    return stack.hub.url if request.param == "coordinator" else stack.server.url


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*args, code=0):
    with started(*args) as process:
        printed, said = process.communicate()
    assert process.returncode == code, said
    return printed


def batch(url, *flags):
    files = "--data_path", "in.jsonl", "--output_path", "out.jsonl"
    run("batch", "--url", url, "--api_key", CLIENT_KEY, "--num_threads", 1, *files, *flags)
    return read_jsonl("out.jsonl")


def test_batch(url):
    too_long = asking("word " * 3000)
    write_jsonl("in.jsonl", [asking(FRANCE, ITALY), too_long, asking("Tell a long story.")])
    capitals, story = batch(url, "--max_tokens", 12, "--system_prompt", "Answer in one sentence.")
    _, _, first, _, second = (turn["content"] for turn in capitals["conversations"])
    assert ("Paris" in first, "Rome" in second, "truncated" in capitals) == (True, True, False)
    assert (story["conversation_id"], story["finish_reason"]) == (2, "length")
    [failure] = read_jsonl("out.jsonl.failures")
    assert (failure["conversation_id"], failure["error_type"]) == (1, "http_400")


def test_batch_without_chat(url, stack):
    write_jsonl("in.jsonl", [asking(FRANCE)])
    [line] = batch(url, "--max_tokens", 12, "--chat", "false", "--tokenizer", stack.hub.model)
    prompt = f"<|im_start|>user\n{FRANCE}<|im_end|>\n<|im_start|>assistant\n"
    assert line["text"].startswith(prompt + "The capital of France is Paris")


def test_bench(url):
    chat = {"item_id": "chat", "messages": [{"role": "user", "content": FRANCE}]}
    write_jsonl("items.jsonl", [{"item_id": "raw", "prompt": "1, 2, 3, 4,"}, chat])
    command = "bench", "--server", url, "--api-key", CLIENT_KEY, "--max-tokens", 8
    run(*command, "--items", "items.jsonl", "--out", "rows.jsonl")
    raw, chat = read_jsonl("rows.jsonl")
    assert (raw["text"], raw["finish_reason"]) == (" 5, 6, 7", "length")
    assert (raw["prompt_tokens"], raw["completion_tokens"]) == (11, 8)
    assert 0 < raw["ttft_ms"] < raw["latency_ms"]
    assert "Paris" in chat["text"]

    envelope = "bench", "envelope", "--outputs", "rows.jsonl", "--tpot-ms", 1e9, "--ttft-ms"
    assert json.loads(run(*envelope, 1e9))["items"] == 2
    assert json.loads(run(*envelope, 0, code=1))["over"] == 2

    run(*command, "--prompt-tokens", 24, "--limit", 1, "--out", "synthetic.jsonl")
    assert read_jsonl("synthetic.jsonl")[0]["prompt_tokens"] == 24


def test_verify(stack):
    golden = Path("golden.json")
    Path("prompts.txt").write_text(f"{FRANCE}\n{ITALY}\n")
    command = "verify", "--url", stack.hub.url, "--api_key", CLIENT_KEY, "--golden_json", golden
    run(*command, "--prompt_txt", "prompts.txt", "--record", "--max_seq_len", 8)
    assert "PASS" in run(*command)
    golden.write_text(golden.read_text().replace("Paris", "Oslo"))
    assert "Oslo" in run(*command, code=1)
