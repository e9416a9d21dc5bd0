"""One worker for every model of a machine, behind a real coordinator."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import requests

from tests.support.coordinator import WORKER_KEY, coordinator, wait_until
from tests.support.daemon import bench, daemon
from tests.support.ports import free_port
from tests.support.swapping_server import CONTEXT, SwappingServer, answer_of


class Fleet:
    def __init__(self, cleanup):
        self.enter = cleanup.enter_context
        self.hub = self.enter(coordinator())

    def settings(self, *servers):
        urls = ",".join(server.url for server in servers)
        link = {"BACKEND_URL": self.hub.backend_url, "API_KEY": WORKER_KEY}
        return link | {"INFERENCE_SERVER_URL": urls, "HF_HUB_OFFLINE": 1}

    def join(self, *servers, offers=None, **settings):
        self.worker = self.enter(daemon(**self.settings(*map(self.enter, servers)) | settings))
        offers = offers or sum(len(server.models) for server in servers)
        wait_until(lambda: self.hub.log.count(" joined") >= offers, 90)

    def say(self, model):
        messages = [{"role": "user", "content": "Hi"}]
        completion = self.hub.openai.chat.completions.create(model=model, messages=messages)
        return completion.choices[0].message.content

    def card(self, model):
        return self.hub.get(f"/v1/models/{model}").json()


@pytest.fixture
def fleet():
    with contextlib.ExitStack() as cleanup:
        yield Fleet(cleanup)


def test_models_are_offered_cold_and_follow_the_servers_list(fleet):
    server = SwappingServer("owl:1b", "fox:latest", "embedder:1b", "far:1b", "big:9b-cloud", "x:1b")
    server.models["far:1b"]["remote_host"] = "https://cloud.invalid"
    fleet.join(server, offers=3, OFFER_MODELS="*o*, fox, embed*,far*")
    assert set(fleet.hub.models()) == {"owl:1b", "fox:latest", "embedder:1b"}
    with pytest.raises(openai.BadRequestError, match="only makes embeddings"):
        fleet.say("embedder:1b")
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    for route, fields, why in [
        ("/tokenize", {"prompt": "Hi"}, "does not tokenize.*TOKENIZER_ID"),
        ("/v1/messages/count_tokens", chat, "ollama .* does not tokenize.*usage.*TOKENIZER_ID"),
        ("/v1/rerank", {"query": "Hi", "documents": ["Hello"]}, "only generates"),
    ]:
        with pytest.raises(openai.BadRequestError, match=why):
            fleet.hub.openai.post(
                fleet.hub.url + route, body={"model": "fox"} | fields, cast_to=object
            )
    assert server.loads == []

    assert fleet.say("fox") == answer_of("fox:latest")
    assert fleet.card("fox")["max_model_len"] == CONTEXT
    vectors = fleet.hub.openai.embeddings.create(model="embedder:1b", input="three")
    assert vectors.data[0].embedding == [5, 1]

    del server.models["owl:1b"]
    server.models |= {"doe:2b": {"digest": "doe"}, "fox:latest": {"digest": "pulled anew"}}
    wait_until(lambda: set(fleet.hub.models()) == {"doe:2b", "fox:latest", "embedder:1b"})
    assert server.loads == ["fox:latest", "embedder:1b"]
    assert [fleet.say("doe:2b"), fleet.say("fox")] == [answer_of("doe:2b"), answer_of("fox:latest")]

    fleet.worker.process.terminate()
    assert fleet.worker.exit_code() == 0 and " ERROR " not in fleet.worker.log


def test_models_take_turns_and_one_that_cannot_load_costs_only_its_own_requests(fleet):
    server = SwappingServer("owl", "fox", "broken", token_seconds=0.005)
    fleet.join(server, MAX_PARALLEL_REQUESTS=3)
    for _ in range(2):
        with pytest.raises(openai.InternalServerError, match="could not load broken"):
            fleet.say("broken")
    tries, names = len(server.loads), ["owl", "fox"] * 12
    with ThreadPoolExecutor(len(names)) as pool:
        assert list(pool.map(fleet.say, names)) == list(map(answer_of, names))
    assert tries <= 2 and len(server.loads) - tries <= 4 and server.most_at_once == 3


def test_a_load_is_no_silence(fleet):
    fleet.hub = fleet.enter(coordinator(COORDINATOR_STALL_TIMEOUT=2))
    server = SwappingServer("owl", "fox", load_seconds=4)
    fleet.join(server)
    assert fleet.say("owl") == answer_of("owl") and "made no progress" not in fleet.hub.log


def test_a_job_says_when_it_begins_and_ends_waiting_for_its_model():
    with bench() as rig, SwappingServer("owl", "fox", load_seconds=0.1) as server:
        link = rig.connect(INFERENCE_SERVER_URL=server.url, MODEL_ID="", OFFER_MODELS="owl")
        cold = link.ask()
        assert cold.text == answer_of("owl")
        warm = link.ask()
        assert warm.text == answer_of("owl")
    *waiting, over = cold.frames[: cold.frames.index(cold.of_type("started")[0])]
    assert waiting and all(frame["is_waiting"] for frame in waiting)
    assert over["response_type"] == "progress" and "is_waiting" not in over
    assert warm.frames[0]["response_type"] == "started"


def test_two_servers_of_one_worker_each_keep_a_model_loaded(fleet):
    servers = [SwappingServer("owl", "fox") for _ in range(2)]
    fleet.join(*servers, STATUS_ADDRESS=(address := f"127.0.0.1:{free_port()}"))
    for name in ["owl", "fox", "fox", "owl"] * 2:
        assert fleet.say(name) == answer_of(name)
    assert sorted(server.loads for server in servers) == [["fox"], ["owl"]]
    with requests.Session() as http:
        http.trust_env = False
        metrics = http.get(f"http://{address}/metrics").text
    for line in ("worker_slots_total 2.0", "worker_healthy_servers 2.0", "worker_ready 1.0"):
        assert line in metrics


def test_twenty_models_fit_in_200_mb(fleet):
    server = SwappingServer(*(f"model:{n}" for n in range(20)), room=20, load_seconds=0)
    server.loaded.extend(server.models)
    fleet.join(server)
    assert list(map(fleet.say, server.models)) == list(map(answer_of, server.models))
    assert psutil.Process(fleet.worker.process.pid).memory_info().rss < 200e6


def test_check_lists_the_models_and_loads_none(fleet):
    server = fleet.enter(SwappingServer("owl", "embedder"))
    check = fleet.enter(daemon("check", **fleet.settings(server)))
    assert check.exit_code() == 0 and server.loads == []
    assert "owl" in check.output and "embedder" in check.output
    check = fleet.enter(daemon("check", **fleet.settings(server), OFFER_MODELS="fox"))
    assert check.exit_code() == 1 and "matches none of its models (owl, embedder)" in check.output
