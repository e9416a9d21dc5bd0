"""Generations outlive their link."""

import random
import threading
import time

import pytest

from tests.support.coordinator import wait_until
from tests.support.daemon import PLAIN, job
from tests.support.scripted_server import FOREVER, GREETING, End, always, event


def token(text):
    return event({"token": {"id": 9000, "text": text}})


def resumed(link):
    """The ids of the requests that the worker goes on with."""
    (frame,) = wait_until(lambda: link.others)
    assert frame["response_type"] == "resumed"
    return frame["request_ids"]


def test_answers_go_through_any_drops_with_nothing_lost_or_repeated(bench):
    words = [f" {number}" * 50 for number in range(600)]
    chance, go_on = random.Random(1), threading.Event()

    def count(call):
        for word in words:
            yield from [token(word), 0.005]
        yield from [go_on, End()]

    bench.server.script = count
    link = bench.connect()
    replies = [link.ask() for _ in range(3)]
    link.ping()
    for _ in range(5):
        if chance.random() < 0.6:
            link.reading.clear()  # What the worker sends from now on is lost.
        time.sleep(chance.uniform(0.02, 0.2))
        link.drop()
        link = bench.next_link()
    go_on.set()
    assert [reply.text for reply in replies] == ["".join(words)] * 3
    assert len(bench.server.calls) == 3


def test_the_worker_names_the_requests_that_it_still_has(bench):
    go_on = threading.Event()
    bench.server.script = lambda call: ["One", go_on if "short" in call.prompt else FOREVER, End()]
    link = bench.connect(MAX_PARALLEL_REQUESTS=2)
    short, long = (link.ask(question).wait_for("One") for question in ("short", "long"))
    next_up, held = link.ask(), link.ask()
    link.ping()
    bench.accepting.clear()
    link.drop()
    wait_until(lambda: "No link to" in bench.daemon.log)
    go_on.set()
    wait_until(lambda: "outcome=ok" in bench.daemon.log)
    bench.accepting.set()
    again = bench.next_link()
    assert again.info["identity"] == link.info["identity"]
    assert resumed(again) == [long.id, next_up.id, held.id]
    assert short.frames[-1]["text"] == short.text == "One"
    again.send({"id": long.id, "request_type": "cancel"})
    assert long.code == "cancelled" and held.wait_for("One")


def test_without_a_link_the_buffer_is_bounded_and_slows_the_server(bench):
    sent, words, go_on = [], 800, threading.Event()

    def flood(call):
        yield from ["One", go_on]
        for number in range(words):
            sent.append(f"{number:05}" * 8000)
            yield token(sent[-1])
        yield End()

    def has_stalled():
        before = len(sent)
        time.sleep(0.5)
        return 0 < before == len(sent)

    bench.server.script = flood
    link = bench.connect()
    reply = link.ask().wait_for("One")
    bench.accepting.clear()
    link.drop()
    go_on.set()
    wait_until(has_stalled)
    assert len(sent) < words / 2  # Most of these are in the sockets' buffers.
    bench.accepting.set()
    assert reply.text == "One" + "".join(sent) and len(bench.server.calls) == 1


def test_after_the_grace_the_work_is_aborted_and_a_late_welcome_is_turned_down(bench):
    bench.server.script = always("One", FOREVER)
    link = bench.connect(grace_seconds=2)
    reply = link.ask().wait_for("One")
    bench.accepting.clear()
    link.drop()
    wait_until(lambda: bench.server.calls[0].was_aborted)
    bench.server.reset()
    bench.accepting.set()
    while (fresh := bench.next_link()).session is link.session:
        wait_until(fresh.closed.is_set)
    assert fresh.ask().text == GREETING and not fresh.others
    assert reply.frames[-1]["text"] == "One"


def test_a_link_that_returns_in_time_ends_the_grace(bench):
    go_on = threading.Event()
    bench.server.script = always("One", go_on, " two", End())
    reply = bench.connect(grace_seconds=2).ask().wait_for("One")
    bench.link.drop()
    assert resumed(bench.next_link()) == [reply.id]
    time.sleep(2)
    go_on.set()
    assert reply.text == "One two"


@pytest.mark.parametrize("change", ["restarted", "plain", "miscounts"])
def test_a_coordinator_that_does_not_know_the_session_gets_nothing_of_it(bench, change):
    bench.server.script = always("One", FOREVER)
    link = bench.connect()
    old = link.ask().wait_for("One")
    if change == "miscounts":
        link.session.receiver.received += 1000
    else:
        bench.sessions.clear()
    if change == "plain":
        bench.protocol = PLAIN
    bench.server.script = always(GREETING, End())
    link.drop()
    while (fresh := bench.next_link()).session is link.session:
        wait_until(fresh.closed.is_set)
    assert fresh.ask().text == GREETING and not fresh.others
    wait_until(lambda: bench.server.calls[0].was_aborted)
    assert change == "plain" or fresh.send(job() | {"id": old.id}).text == GREETING


def test_open_assistants_work_ends_with_its_link(bench):
    bench.server.script = always("One", FOREVER)
    bench.connect(PLAIN).ask().wait_for("One")
    bench.link.drop()
    assert "session" not in bench.next_link().info
    wait_until(lambda: bench.server.calls[0].was_aborted)
