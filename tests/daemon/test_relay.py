"""The main job, as Open-Assistant's coordinator sees it."""

import threading

import psutil

from tests.support.coordinator import wait_until
from tests.support.daemon import PLAIN
from tests.support.scripted_server import FOREVER, GREETING, End, Http, always, event
from tests.support.vocabularies import smol_tokenizer

SETTINGS = {
    "protocol": PLAIN,
    "MODEL_CONFIG_NAME": "distilgpt2",
    "API_KEY": "link-secret",
    "BEARER_TOKEN": "server-secret",
    "STOP_WORDS_STR": '["HALT"]',
    "STOP_WORDS_LIST": "[[260, 1112]]",
}


def test_the_handshake_advertises_the_named_config_and_this_machine(linked):
    request, info = linked.link.connection.request, linked.link.info
    assert request.path == "/workers/work"
    assert [request.headers["X-API-Key"], request.headers["X-Protocol-Version"]] == [
        "link-secret",
        "1",
    ]
    lengths = {"max_input_length": 512, "max_total_length": 1024}
    assert info["config"] == {
        "model_config": {"model_id": "distilgpt2", "quantized": False} | lengths,
        "max_parallel_requests": 4,
    }
    assert info["hardware_info"]["mem_total"] == psutil.virtual_memory().total
    assert 0 < linked.link.ping()["metrics"]["mem_usage"] < 100


def test_a_plain_coordinator_sees_no_extension(linked):
    linked.server.script = always("Hello 🦙 <|im", End("length"))
    reply = linked.link.ask()
    assert reply.text == "Hello 🦙 <|im"
    assert reply.frames[0] == {
        "response_type": "token",
        "request_id": reply.id,
        "text": "Hello",
        "token_id": smol_tokenizer().token_to_id("Hello"),
        "log_prob": -0.25,
    }
    assert all(frame.keys() == reply.frames[0].keys() for frame in reply.frames[:-1])
    assert not reply.last.keys() & {"usage", "timings"}
    assert linked.server.calls[0].prompt == "<|prompter|>Hi<|im_end|><|assistant|>"
    assert linked.server.calls[0].headers["Authorization"] == "Bearer server-secret"


def test_text_is_relayed_before_the_next_token_exists(linked):
    go_on = threading.Event()
    linked.server.script = always("Say HA", go_on, "HA", End())
    reply = linked.link.ask().wait_for("Say ")
    go_on.set()
    assert reply.text == "Say HAHA"


def test_configured_stops(linked):
    for stop in ("HALT", smol_tokenizer().decode([260, 1112])):
        linked.server.script = always(f"Go.{stop} on", FOREVER)
        reply = linked.link.ask()
        assert (reply.text, reply.last["finish_reason"]) == ("Go.", "stop_sequence")


def test_slots_fill_at_once_and_the_excess_waits(linked):
    go_on = threading.Event()
    linked.server.script = always(go_on, GREETING, End())
    replies = [linked.link.ask() for _ in range(6)]
    wait_until(lambda: len(linked.server.running) == 4)
    linked.link.ping()
    assert (linked.metric("worker_slots_used"), linked.metric("worker_requests_held")) == (4, 2)
    go_on.set()
    assert [reply.text for reply in replies] == [GREETING] * 6


def test_max_new_tokens_is_clamped_to_what_the_context_leaves(linked):
    for wanted in (None, 0, 5000):
        assert linked.link.ask("word " * 9000, sampling={"max_new_tokens": wanted}).text
        call = linked.server.calls[-1]
        assert 500 < len(call.prompt_ids) <= 512 and len(call.prompt_ids) + call.max_tokens == 1024


def test_events_survive_any_framing_and_unstorable_text_is_cleaned(linked):
    tokens = [event({"token": {"id": 9000, "text": text}}) for text in ("a\0é\u2028", "\ud800b")]
    stream = b": hello\n\nevent: ping\ndata: now\n\n".join(tokens).replace(b"\n", b"\r\n")
    linked.server.script = always(*(bytes([byte]) for byte in stream), End())
    assert linked.link.ask().text == "aé\u2028\ufffdb"


def test_plugins_are_declined_openly(linked):
    reply = linked.link.ask(plugins=[{"url": "a", "enabled": False}, {"url": "b", "enabled": True}])
    assert reply.text == GREETING
    used = reply.last["used_plugin"]
    assert (used["url"], used["execution_details"]["status"]) == ("b", "failure")
    assert "not supported" in used["execution_details"]["error_message"]


def test_bad_frames_cost_only_themselves(linked):
    link = linked.link
    link.connection.send("{oops")
    link.connection.send(b"\xff\x00")
    unknown = link.send({"request_type": "from_the_future"})
    assert "thread" in link.send({"request_type": "work", "thread": 7}).error
    assert "32 MiB" in link.ask("x" * 2**25).error
    assert link.ask("x " * 2**23).text == GREETING
    assert not unknown.frames


def test_logs_hold_no_secret_no_conversation_and_no_forged_line(linked):
    linked.server.script = always(Http(422, {"error": "bad input: private words"}))
    assert "private words" in linked.link.ask("private words").error
    linked.server.reset()
    assert linked.link.send({"id": "a\nforged", "request_type": "work"}).error
    assert linked.link.ask("private words").text
    log = linked.daemon.log
    assert r"request_id=a\nforged" in log
    assert not [text for text in ("-secret", "private", "friend", "\nforged") if text in log]
