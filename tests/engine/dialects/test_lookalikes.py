"""Servers that look like others, and servers that keep output back."""

import pytest

from tests.support import dialects
from tests.support.daemon import bench, job
from tests.support.lanes import identified, scripted
from tests.support.scripted_server import GREETING, End, Http, always, event
from worker.engine.dialects.dialect import Chunk, CompletionRequest
from worker.engine.failures import ServerError
from worker.engine.servers import stream
from worker.protocol.job import Sampling

PROPS = {"total_slots": 4, "default_generation_settings": {"n_ctx": 2048}}
LOADED = {"key": "a", "type": "llm", "max_context_length": 8192}
LOADED["loaded_instances"] = [{"config": {"context_length": 2048}}]
OLLAMAS_PAGES = dialects.Ollama.pages


def listing(**card):
    return {"/v1/models": {"data": [{"id": "a", **card}]}}


LOOKALIKES = {
    "llama-swap": listing(owned_by="llama-swap", status={"value": "loaded"})
    | {"/api/version": {"version": "250"}},
    "tabbyapi": listing(owned_by="tabbyAPI") | {"/props": PROPS, "/v1/model": {"id": "a"}},
    "localai": OLLAMAS_PAGES | listing() | {"/api/version": {"version": "0.9.0"}},
    "lmstudio": listing(owned_by="organization_owner")
    | {"/api/v1/models": {"models": [LOADED]}}
    | {route: {"error": "Unexpected endpoint"} for route in ("/info", "/props", "/api/version")},
    "mlx-lm": {"/v1/models": {"data": []}, "/v1/models/no/model": {"data": []}},
    "openai": listing(owned_by="somebody") | {"/api/version": {"version": "1.0"}},
}


def publish(peer, pages):
    peer.pages |= {route: Http(200, page) for route, page in pages.items()}


def try_out(server):
    request = CompletionRequest("Hi", None, Sampling(max_new_tokens=9))
    return server.try_out(lambda: "".join(c.text for c in server.stream(request, "a")), "a")


@pytest.mark.parametrize("name", LOOKALIKES)
def test_each_is_told_apart(name):
    with scripted("openai") as peer:
        publish(peer, LOOKALIKES[name])
        server = identified(peer, model_id="a")
        server.identify()
        assert (server.dialect.name, server.info.name) == (name, "a")
        assert server.info.limit == ((2048, None) if name in ("tabbyapi", "lmstudio") else None)


def test_mlx_lm_is_not_asked_for_a_model_that_it_only_has_in_its_cache():
    with scripted("openai") as peer:
        publish(peer, LOOKALIKES["mlx-lm"] | listing())
        assert identified(peer, model_id="org/b").info.name == "org/b"


@pytest.mark.parametrize(
    "name, key, parameters, length",
    [
        ("Org/Large", "org/large", 7_600_000_000, 32768),
        ("org/large@q4_k_m", "org/large", 7_600_000_000, 32768),
        ("nickname", "small", 270_000_000, 2048),
        ("org/unknown", "small", 270_000_000, 2048),
    ],
)
def test_lm_studio_is_judged_by_the_model_that_would_answer(name, key, parameters, length):
    small = {"key": "small", "params_string": "270M", "format": "gguf", "architecture": "gemma3"}
    small["loaded_instances"] = [{"id": "nickname", "config": {"context_length": 2048}}]
    large = {"key": "org/large", "params_string": "7.6B", "format": "mlx", "architecture": "x_y"}
    large |= {"loaded_instances": [], "max_context_length": 32768}
    listed = {"data": [{"id": "nickname"}, {"id": "org/large"}]}
    with scripted("openai") as peer:
        publish(peer, {"/v1/models": listed, "/api/v1/models": {"models": [large, small]}})
        info = identified(peer, model_id=name).info
    shown = info.fingerprint
    assert (info.weights, shown.parameters, info.limit.total) == (key, parameters, length)
    assert shown.architecture == ("gemma3" if key == "small" else "")


@pytest.mark.parametrize("pages", [{"/props": PROPS}, OLLAMAS_PAGES], ids=["llamacpp", "ollama"])
def test_a_server_without_its_kinds_route_is_plain_and_keeps_its_limit(pages):
    with scripted("openai") as peer:
        publish(peer, pages)
        server = identified(peer)
        limit = server.info.limit
        assert try_out(server) == GREETING
        server.identify()
        assert (server.dialect.name, server.info.limit) == ("openai", limit)


def test_an_ollama_that_refuses_is_not_sent_to_its_openai_routes():
    with scripted("ollama") as peer:
        peer.script = always(Http(400, {"error": "no"}))
        server, dialects_tried = identified(peer), []

        def trial():
            dialects_tried.append(server.dialect.name)
            list(server.stream(CompletionRequest("Hi", None, Sampling(max_new_tokens=9)), "a"))

        with pytest.raises(ServerError):
            server.try_out(trial, "a")
        assert dialects_tried == ["ollama"]


def test_one_failed_trial_does_not_make_a_server_plain():
    with scripted("vllm") as peer:
        peer.script = lambda call: [GREETING, End()] if peer.calls[1:] else [Http(500)]
        server = identified(peer)
        assert (try_out(server), server.dialect.name) == (GREETING, "vllm")


@pytest.mark.parametrize(
    "reply, lacks_seed", [(Http(400), False), (Http(200, {"choices": [{"text": "a"}]}), True)]
)
def test_continuous_batching_shows_by_a_penalty_that_is_not_read(reply, lacks_seed):
    with scripted("transformers") as peer:
        peer.trial_script = always(reply)
        server = identified(peer)
        try_out(server)
        assert ("seed" in server.dialect.lacks) == lacks_seed


def words(text):
    return len(text.split())


@pytest.mark.parametrize(
    "text, last, count, is_hidden",
    [
        ("", Chunk(finish="eos_token", tokens=20), words, True),
        ("a b", Chunk(finish="length", tokens=40), words, True),
        ("a " * 99, Chunk(finish="eos_token", tokens=100, ends_in_call=True), words, True),
        ("a " * 99, Chunk(finish="eos_token", tokens=110), words, False),
        ("", Chunk(finish="eos_token", tokens=1), words, False),
        ("", Chunk(finish="eos_token", tokens=20), None, True),
        ("", Chunk(finish="length", tokens=20), None, False),
        ("a b", Chunk(finish="eos_token", tokens=40), None, False),
    ],
)
def test_an_answer_ends_only_if_its_output_was_shown(text, last, count, is_hidden):
    chunks = stream.require_shown((chunk for chunk in [Chunk(text), last]), count)
    assert next(chunks).text == text
    if is_hidden:
        with pytest.raises(stream.HiddenOutput):
            next(chunks)
    else:
        assert next(chunks) is last


def test_after_hidden_output_chats_go_to_the_chat_route():
    end = {"choices": [{"text": "", "finish_reason": "stop"}], "usage": {"completion_tokens": 30}}
    with bench("openai") as running:
        publish(running.server, LOOKALIKES["mlx-lm"])
        running.server.script = always(event(end))
        running.server.chat_script = always("From its chat.", End())
        link = running.connect()
        assert "did not show" in link.send(job()).error
        assert link.send(job()).text == "From its chat."


def test_a_server_that_fails_its_kinds_trial_serves_as_a_plain_one():
    with bench("openai") as running:
        publish(running.server, {"/props": PROPS})
        running.server.chat_script = always(GREETING, End())
        assert running.connect().ask().text == GREETING
        assert "looks like llamacpp" in running.daemon.log


def test_an_ollama_that_hides_tokens_delivers_no_answer_with_a_gap():
    end = b'{"response": "", "done": true, "done_reason": "stop", "eval_count": 30}\n'
    with bench("ollama") as running:
        publish(running.server, {"/api/version": {"version": "0.34.2"}})
        running.server.script = always(end)
        running.server.chat_script = always("From its chat.", End())
        link = running.connect()
        assert "did not show" in link.send(job()).error
        assert link.send(job()).text == "From its chat."


@pytest.mark.parametrize("version, may_run_on", [("0.24.0", False), ("0.30.0", True)])
def test_an_ollama_that_hides_tokens_cannot_be_stopped_at_one(version, may_run_on):
    with scripted("ollama") as peer:
        publish(peer, {"/api/version": {"version": version}})
        assert identified(peer).dialect.may_ignore_stop_tokens == may_run_on


@pytest.mark.parametrize("command", ["check", "probe"])
def test_the_other_commands_take_it_for_a_plain_one_too(command):
    with bench("openai") as running:
        publish(running.server, {"/props": PROPS})
        running.server.chat_script = always(GREETING, End())
        assert running.launch(command, MAX_TOTAL_LENGTH=256).exit_code() == 0
