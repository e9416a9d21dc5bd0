"""What is particular to one server."""

import dataclasses
import json
import subprocess
import sys
import threading
from unittest import mock

import gevent
import pytest

from tests.support import dialects
from tests.support.coordinator import clean_environment
from tests.support.lanes import identified, scripted, wait_until_idle
from tests.support.scripted_server import FOREVER, End, Http, always, event
from tests.support.vocabularies import smol
from worker.engine.dialects import ollama, tgi, vllm
from worker.engine.dialects.dialect import CompletionRequest
from worker.engine.failures import Kind, ServerError
from worker.protocol.job import JobError, Sampling


def request(text="Hi", ids=None, max_new_tokens=9, **fields):
    return CompletionRequest(text, ids, Sampling(max_new_tokens=max_new_tokens), **fields)


def failure(peer, *steps):
    peer.script = always(*steps)
    with pytest.raises((ServerError, JobError)) as raised:
        list(identified(peer).stream(request(), "name"))
    return raised.value


def cards(*models):
    return Http(
        200, {"data": [{"owned_by": "vllm", "id": id_, "root": root} for id_, root in models]}
    )


def test_identity_follows_the_weights_and_not_the_other_models():
    with scripted("vllm") as peer:
        peer.pages["/v1/models"] = cards(("chat", "org/a"))
        server = identified(peer, model_id="org/a")
        first = server.info.identity
        for models, is_same in [
            ([("chat", "org/a"), ("adapter", "org/lora")], True),
            ([("chat", "org/b")], False),
            ([("other", "org/a")], False),
            ([("chat", "org/a")], True),
        ]:
            peer.pages["/v1/models"] = cards(*models)
            server.identify()
            assert (server.info.identity == first) == is_same


@pytest.mark.parametrize(
    "dialect, route, change",
    [
        ("tgi", "/info", {"model_id": "org/b"}),
        ("llamacpp", "/props", {"model_path": "b.gguf"}),
        ("llamacpp", "/tokenize", {"tokens": [1, 2]}),
        ("sglang", "/model_info", {"model_path": "org/b"}),
        ("ollama", "/api/tags", {"models": [{"name": "served-name:latest", "digest": "0"}]}),
    ],
)
def test_other_weights_or_another_tokenizer_are_another_identity(dialect, route, change):
    with scripted(dialect) as peer:
        first = identified(peer).info.identity
        assert identified(peer).info.identity == first
        peer.pages[route] = Http(200, dialects.ALL[dialect].pages.get(route, {}) | change)
        assert identified(peer).info.identity != first


def test_a_llama_cpp_router_is_asked_about_our_model():
    with scripted("llamacpp") as peer:
        peer.pages["/props?model=org/small%3AQ4"] = peer.pages["/props"]
        peer.pages["/props"] = Http(200, {"role": "router", "default_generation_settings": {}})
        peer.pages["/v1/models"] = Http(200, {"data": [{"id": "large"}, {"id": "org/small:Q4"}]})
        server = identified(peer, served_model_name="org/small:Q4")
        list(server.stream(request(), server.info.name))
        assert (server.info.limit.total, peer.calls[0].body["model"]) == (4096, "org/small:Q4")
        with pytest.raises(ServerError, match=r"SERVED_MODEL_NAME.*large"):
            identified(peer, model_id="org/absent")


def test_a_routers_embedder_is_known_by_its_command_line_once_it_is_loaded_too():
    status = {"value": "loaded", "args": ["llama-server", "--embeddings"]}
    with scripted("llamacpp") as peer:
        peer.pages["/props?model=a"] = peer.pages["/props"]
        peer.pages["/props"] = Http(200, {"role": "router", "default_generation_settings": {}})
        peer.pages["/v1/models"] = Http(200, {"data": [{"id": "a", "status": status}]})
        assert identified(peer).info.embeds


def test_another_file_under_llama_cpps_one_name_is_news_in_its_catalog():
    with scripted("llamacpp") as peer:
        server, catalogs = identified(peer), []
        for file in ("owl-Q4.gguf", "owl-Q4.gguf", "owl-Q8.gguf"):
            props = {"total_slots": 1, "model_alias": "owl", "model_path": file}
            peer.pages["/props"] = Http(200, props)
            catalogs.append(server.read_catalog().models)
    assert catalogs[0] == catalogs[1] != catalogs[2] and [*catalogs[2]] == ["owl"]


def test_a_routers_model_is_asked_again_only_when_it_was_started_again():
    def runs(port, file):
        status = {"value": "loaded", "args": ["llama-server", "--port", port]}
        peer.pages["/v1/models"] = Http(200, {"data": [{"id": "a", "status": status}]})
        peer.pages["/props?model=a"] = Http(200, {"model_path": file})
        peer.pages["/tokenize"] = Http(200, {"tokens": [len(file)]})

    with scripted("llamacpp") as peer:
        peer.pages["/props"] = Http(200, {"role": "router", "default_generation_settings": {}})
        runs("1", "a.gguf")
        server = identified(peer)
        for port, expected in [("1", ("a", "a.gguf", [6])), ("2", ("a", "new.gguf", [8]))]:
            runs(port, "new.gguf")
            server.identify()
            assert server.info.identity == expected


@pytest.mark.parametrize("wanted, length", [(None, 4096), (6000, 6000), (99999, 8192)])
def test_ollama_is_always_sent_one_context_length(wanted, length):
    with scripted("ollama") as peer:
        server = identified(peer, max_total_length=wanted)
        peer.pages["/api/ps"] = Http(200, {"models": []})
        server.identify()
        list(server.stream(request(), server.info.name))
        options = peer.calls[0].body["options"]
        assert (server.info.limit.total, options["num_ctx"]) == (length, length)


@pytest.mark.parametrize("dialect", ["llamacpp", "ollama"])
def test_a_penalty_covers_the_context_by_its_length(dialect):
    with scripted(dialect) as peer:
        penalized = Sampling(max_new_tokens=9, presence_penalty=1)
        list(identified(peer).stream(CompletionRequest("Hi", None, penalized), "name"))
        body = peer.calls[0].body
        assert body.get("options", body)["repeat_last_n"] == 4096


@pytest.mark.parametrize(
    "version, architecture, lacks, shows_special_tokens",
    [
        ("0.24.0", "llama", set(), True),
        ("0.24.0", "qwen3moe", {"repetition_penalty", "typical_p"}, True),
        ("0.30.0-rc1", "qwen3moe", set(), False),
        ("0.34.1", "llama", {"typical_p"}, False),
        ("0.0.0", "qwen3moe", {"typical_p"}, False),
    ],
)
def test_what_ollama_honours_goes_by_its_release(
    version, architecture, lacks, shows_special_tokens
):
    with scripted("ollama") as peer:
        peer.pages["/api/version"] = Http(200, {"version": version})
        peer.pages["/api/show"] = Http(200, {"model_info": {"general.architecture": architecture}})
        dialect = identified(peer).dialect
        assert dialect.lacks & {"repetition_penalty", "typical_p"} == lacks
        assert dialect.shows_special_tokens == shows_special_tokens


def test_sglangs_real_limits_and_its_ignored_seed_are_read():
    state = {"max_req_input_len": 900}
    state["internal_states"] = [{"effective_max_running_requests_per_dp": 6}] * 2
    with scripted("sglang") as peer:
        assert "seed" not in identified(peer).dialect.lacks
        peer.pages["/server_info"] = Http(200, state)
        server = identified(peer)
        assert (server.info.limit.total, server.info.slots) == (900, 12)
        assert "seed" in server.dialect.lacks


@pytest.mark.parametrize("source, top_k", [("model", 20), ("openai", None)])
def test_sglang_gets_the_defaults_that_its_chat_route_would_take(source, top_k):
    sampling = Sampling(temperature=0.3, max_new_tokens=9)
    chat = CompletionRequest("Hi", None, sampling, chat_defaults={"temperature": 0.6, "top_k": 20})
    with scripted("sglang") as peer:
        peer.pages["/server_info"] = Http(200, {"sampling_defaults": source})
        list(identified(peer).stream(chat, "name"))
        assert (peer.calls[0].body["temperature"], peer.calls[0].body.get("top_k")) == (0.3, top_k)


@pytest.mark.parametrize("name, sent", [("base", "base"), ("poet", "base:poet")])
def test_sglang_is_asked_for_an_adapter_by_its_base(name, sent):
    listed = [{"id": id_, "owned_by": "sglang"} for id_ in ("base", "poet")]
    with scripted("sglang") as peer:
        peer.pages["/v1/models"] = Http(200, {"data": listed})
        list(identified(peer, served_model_name=name).stream(request(), name))
        assert peer.calls[0].body["model"] == sent


def test_ollamas_lines_may_be_split_anywhere():
    data = '{"response": "🦜\u2028"}\n{"done": true}'.encode()
    for cut in range(len(data)):
        lines = filter(None, ollama.json_lines(iter([data[:cut], data[cut:]])))
        assert list(map(json.loads, lines)) == [{"response": "🦜\u2028"}, {"done": True}]


@pytest.mark.parametrize("is_reading", [False, True], ids=["closed", "killed in a read"])
@pytest.mark.parametrize("dialect, is_aborted", [("ollama", False), ("vllm", True)])
def test_only_ollama_may_send_its_last_line_to_nobody(dialect, is_aborted, is_reading):
    has_left = threading.Event()
    with scripted(dialect) as peer:
        peer.script = always("One", has_left, 0.01, End("length"))
        server = identified(peer)
        ample = server.dialect.hang_up_delay * 100  # For a busy machine.
        server.dialect = dataclasses.replace(server.dialect, hang_up_delay=ample)
        chunks = server.stream(request(), "name")
        assert next(chunks).text == "One"
        if is_reading:
            killed = mock.patch("socket.SocketIO.readinto", side_effect=gevent.GreenletExit)
            with killed, pytest.raises(gevent.GreenletExit):
                next(chunks)
        chunks.close()
        has_left.set()
        wait_until_idle(peer)
        assert peer.calls[0].was_aborted == is_aborted


HANG_UP_BESIDE_ANOTHER_GREENLET = """
from gevent import monkey; monkey.patch_all()
import sys, gevent
from worker.engine.servers import server
from worker.engine.servers import stream
from worker.engine.dialects.dialect import CompletionRequest
from worker.protocol.job import Sampling

options = server.ServerOptions("auto", "", stream.Timeouts(10, 10))
ollama = server.Server(sys.argv[1], options)
ollama.identify()
chunks = ollama.stream(CompletionRequest("Hi", None, Sampling(max_new_tokens=9)), "name")
print(next(chunks).text)
other = gevent.spawn(lambda: None)
chunks.close()
assert not other.dead, "another greenlet ran, as a timeout could have"
"""


def test_no_timeout_can_strike_while_the_worker_hangs_up_on_ollama():
    with scripted("ollama") as peer:
        peer.script = always("One", FOREVER)
        command = [sys.executable, "-c", HANG_UP_BESIDE_ANOTHER_GREENLET, peer.url]
        run = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, "One\n"), run.stderr


def test_the_greeting_that_finds_a_chat_route_is_read_to_its_end():
    with scripted("ollama") as peer:
        peer.chat_script = always("Hi", End("length"))
        server = identified(peer)
        assert server.find_chat("name")
        list(server.stream(request(), "name"))
        assert peer.calls[0].client_port == peer.chats[0].client_port


def test_a_bad_schema_is_not_ollamas_fault():
    with scripted("ollama") as peer:
        refusal = Http(500, {"error": "invalid JSON schema in format"})
        assert failure(peer, refusal).kind is Kind.REFUSAL


def test_sglangs_400_in_mid_stream_is_its_own_fault():
    error = event({"error": {"message": "boom", "code": 400}})
    with scripted("sglang") as peer:
        assert failure(peer, error).kind is Kind.REFUSAL
        assert failure(peer, "One", error).kind is Kind.TRANSIENT


@pytest.mark.parametrize("asked, sent", [(9, 9), (4000, 3936)])
def test_sglang_is_left_room_for_its_draft_tokens(asked, sent):
    with scripted("sglang") as peer:
        list(identified(peer).stream(request(ids=[5] * 96, max_new_tokens=asked), "name"))
        assert peer.calls[0].max_tokens == sent


def test_tgi_finds_no_link_and_the_longer_prompt_still_fits():
    text = "See ![](http://127.0.0.1/a.png) and !![]([](b)"
    ids = smol().encode(text)
    with scripted("tgi") as peer:
        peer.pages["/info"] = Http(200, {"max_total_tokens": 100})
        list(identified(peer).stream(request(text, ids, 100 - len(ids)), "name"))
        call = peer.calls[0]
        assert "![](" not in call.prompt and call.prompt.replace("\u200b", "") == text
        assert len(call.prompt_ids) + call.max_tokens <= 100


@pytest.mark.parametrize(
    "has_vision, tag, is_untouched",
    [
        (False, "text-generation", True),
        (False, None, True),
        (False, "image-text-to-text", False),
        (True, "text-generation", False),
        (None, "text-generation", False),
    ],
)
def test_tgi_gets_a_link_only_if_the_model_surely_has_no_vision(has_vision, tag, is_untouched):
    with scripted("tgi") as peer:
        peer.pages["/info"] = Http(200, {"model_id": "org/a", "model_pipeline_tag": tag})
        list(identified(peer).stream(request("![](a.png)", has_vision=has_vision), "name"))
        assert (peer.calls[0].prompt == "![](a.png)") == is_untouched


def test_what_tgi_cannot_honour_is_refused_by_name():
    assert tgi.DIALECT.schema_problem({"type": "object"})
    assert not tgi.DIALECT.schema_problem({"properties": {"a": {}}})
    words = "Input validation error: `top_n_tokens` must be >= 0 and <= 5. Given: 9"
    with scripted("tgi") as peer:
        error = failure(peer, event({"error": words, "error_type": "validation"}))
        assert (error.param, error.code) == ("top_logprobs", "declined")


def test_vllms_alternatives_that_are_parts_of_characters_stay_apart():
    top = {"token_id:10813": -1.4, "token_id:198": -2.2, "token_id:173": -3.2}
    logprobs = {"tokens": ["token_id:10813"], "token_logprobs": [-1.4], "top_logprobs": [top]}
    data = json.dumps({"choices": [{"text": "", "token_ids": [10813], "logprobs": logprobs}]})
    (entry,) = vllm.parse(data, request(top_logprobs=3, decode=smol().decode)).logprobs
    assert (entry.token, entry.top) == ("", [("", -1.4), ("\n", -2.2), ("\ufffd", -3.2)])


def test_a_sleeping_llama_cpp_is_not_woken_to_tokenize():
    with scripted("llamacpp") as peer:
        peer.pages["/props"] = Http(200, {"total_slots": 1, "model_path": "a.gguf"})
        peer.pages["/tokenize"] = Http(200, {"tokens": [1, 2]})
        server = identified(peer)
        peer.pages["/tokenize"] = Http(500)
        with pytest.raises(ServerError):
            server.identify()
        peer.pages["/props"] = Http(200, peer.pages["/props"].body | {"is_sleeping": True})
        server.identify()
        assert server.info.sample_ids == [1, 2]
