"""Faults of the generation server, mostly under Open-Assistant's coordinator, which retries none.

The contract suite has those that differ by dialect.
"""

import threading
import time

import pytest

from tests.support.coordinator import wait_until
from tests.support.daemon import PLAIN, job
from tests.support.scripted_server import DROP, FOREVER, GREETING, End, Http, always, event, in_turn

SETTINGS = {"FIRST_TOKEN_TIMEOUT": 1.5, "TOKEN_TIMEOUT": 1.5, "MAX_TOTAL_LENGTH": 1000}
SETTINGS |= {"protocol": PLAIN}
KEEP_ALIVES = [b": still here\n\n", b"event: ping\ndata: now\n\n", 0.1] * 600


@pytest.mark.parametrize(
    "fault",
    [
        [Http(500)],
        [Http(429, headers={"Retry-After": 0.1})],
        [DROP],
        [b"event: error\ndata: boom\n\n"],
        [event({"error": "busy", "error_type": "overloaded"})],
        [event({"unrelated": 1})],
        [Http(200, "not a stream")],
    ],
    ids=["500", "429", "cut", "error", "busy", "odd", "no stream"],
)
def test_a_transient_fault_is_retried(linked, fault):
    linked.server.script = in_turn(fault, [GREETING, End()])
    assert linked.link.ask().text == GREETING
    assert linked.server.calls[0].body == linked.server.calls[1].body


@pytest.mark.parametrize("silence", [[FOREVER], KEEP_ALIVES], ids=["silent", "keep-alives"])
def test_a_silent_prompt_is_not_read_again_on_the_same_server(linked, silence):
    linked.server.script = always(*silence)
    assert "1.5 s (FIRST_TOKEN_TIMEOUT)" in linked.link.ask().error
    (call,) = linked.server.calls
    wait_until(lambda: call.was_aborted)


def test_a_stalled_answer_is_continued_and_its_stream_aborted(linked):
    linked.server.script = in_turn(["One two", *KEEP_ALIVES], [" three", End()])
    assert linked.link.ask().text == "One two three"
    wait_until(lambda: linked.server.calls[0].was_aborted)


def test_half_a_character_is_generated_again_and_not_counted(linked):
    half = event({"token": {"id": next(linked.server.pieces("🦙"))[0], "text": ""}})
    linked.server.script = in_turn(["One", half, DROP], ["🦙", End()])
    assert linked.link.ask(sampling={"max_new_tokens": 10}).text == "One🦙"
    assert linked.server.calls[1].max_tokens == 9


def test_an_answer_cut_at_its_last_token_is_complete(linked):
    linked.server.script = in_turn(["One two <|", DROP])
    length = len(list(linked.server.pieces("One two <|")))
    reply = linked.link.ask(sampling={"max_new_tokens": length})
    assert (reply.text, reply.last["finish_reason"]) == ("One two <|", "length")


def test_a_request_that_always_fails_costs_only_itself(linked):
    linked.server.script = lambda call: [DROP] if "bad" in call.prompt else [GREETING, End()]
    bad, good = linked.link.ask("bad"), linked.link.ask("good")
    assert good.text == GREETING
    assert "connection broke" in bad.error and linked.server.trials
    assert linked.link.ask().text == GREETING


def test_a_key_that_the_server_no_longer_takes_is_not_retried(bench):
    link = bench.connect(PLAIN)
    bench.server.script = bench.server.trial_script = always(Http(401, {"error": "who are you"}))
    assert "HTTP 401" in link.ask().error and len(bench.server.calls) == 1


def test_a_refusal_that_comes_as_json_with_http_200_keeps_its_words(linked):
    linked.server.script = always(Http(200, {"error": {"message": "too odd", "code": 400}}))
    assert "too odd" in linked.link.ask().error and len(linked.server.calls) == 1


def test_no_continuation_passes_the_servers_input_limit(bench):
    bench.server.pages["/info"] = Http(200, {"max_input_tokens": 100, "max_total_tokens": 200})
    bench.server.script = always("One two", DROP)
    assert "input limit of 100" in bench.connect(PLAIN).ask("word " * 500).error


def test_overload_lowers_the_concurrency_until_every_request_fits(bench):
    def two_at_once(call):
        if len(bench.server.running) > 2:
            return [0.2, event({"error": "CUDA out of memory", "error_type": "generation"})]
        return [0.4, GREETING, End()]

    bench.server.script = two_at_once
    link = bench.connect(PLAIN, MAX_PARALLEL_REQUESTS=6)
    assert [reply.text for reply in [link.ask() for _ in range(6)]] == [GREETING] * 6
    assert bench.metric("worker_slots_usable") < 6 == bench.metric("worker_slots_total")


def test_servers_share_the_load_fail_over_and_come_back(bench):
    first, second, go_on = bench.server, bench.add_server(), threading.Event()
    second.stop()
    link = bench.connect(PLAIN, INFERENCE_SERVER_URL=f"{first.url},{second.url}")
    second.start()
    wait_until(lambda: bench.metric("worker_healthy_servers") == 2)

    first.script = second.script = lambda call: (
        [" two", End()] if call.prompt.endswith("One") else ["One", go_on, " two", End()]
    )
    replies = [link.ask().wait_for("One") for _ in range(4)]
    assert (len(first.running), len(second.running)) == (2, 2)
    first.stop()
    wait_until(lambda: len(second.calls) == 4)
    go_on.set()
    assert [reply.text for reply in replies] == ["One two"] * 4


def test_without_a_server_work_is_held_untouched_until_one_is_back(bench):
    link = bench.connect(PLAIN)
    bench.server.stop()
    replies = [link.ask() for _ in range(3)]
    wait_until(lambda: bench.metric("worker_requests_held") == 3)
    assert bench.status("/readyz").status_code == 503
    assert not [reply for reply in replies if reply.frames]
    bench.server.start()
    assert [reply.text for reply in replies] == [GREETING] * 3


def test_after_the_deadline_the_link_is_closed_until_a_server_is_back(bench):
    link = bench.connect(PLAIN, SERVER_DOWN_TIMEOUT=0.5)
    loading = Http(503, {"error": "Loading model"})
    bench.server.pages["/health"], bench.server.script = loading, always(loading)
    held = link.ask()
    wait_until(link.closed.is_set)
    time.sleep(1)
    assert not held.frames and bench.links.empty()
    bench.server.reset()
    bench.server.pages["/health"] = Http(200)
    assert bench.next_link().ask().text == GREETING


def test_a_coordinator_that_can_pause_is_paused_and_gets_its_work_back(bench):
    link = bench.connect()
    link.wait_for_slots(4)
    bench.server.stop()
    assert link.send(job()).code == "returned"
    bench.server.start()
    wait_until(lambda: [frame["slots"] for frame in link.capacities] == [4, 0, 4])
    assert link.send(job()).text == GREETING
