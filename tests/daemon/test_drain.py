import contextlib
import signal
import threading
import time

import pytest

from tests.support.coordinator import wait_until
from tests.support.daemon import PLAIN, job
from tests.support.scripted_server import End, Http, always
from tests.support.tcp_relay import TcpRelay


@pytest.fixture
def go_on(bench):
    """Answers say "One", then wait for this."""
    gate = threading.Event()
    bench.server.script = always("One", gate, " two", End())
    return gate


def stop(bench, number=signal.SIGTERM):
    bench.daemon.process.send_signal(number)
    wait_until(lambda: "Draining" in bench.daemon.log)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_late_work_that_leaves_a_slot_free_is_served(bench, go_on, number):
    link = bench.connect(PLAIN)
    running = link.ask().wait_for("One")
    stop(bench, number)
    late = link.ask()
    link.ping()
    assert not late.frames
    assert (bench.status("/readyz").status_code, bench.status("/healthz").status_code) == (503, 200)
    go_on.set()
    assert (running.text, late.text, bench.daemon.exit_code()) == ("One two", "One two", 0)


def test_late_work_that_fills_every_slot_is_handed_back_untouched(bench, go_on):
    link = bench.connect(PLAIN, MAX_PARALLEL_REQUESTS=2)
    running = link.ask().wait_for("One")
    stop(bench)
    late = [link.ask(), link.ask()]
    link.ping()
    go_on.set()
    assert (running.text, bench.daemon.exit_code()) == ("One two", 0)
    assert not [reply for reply in late if reply.frames]


def test_work_sent_in_reply_to_the_last_answer_over_a_slow_link_is_served(bench, go_on):
    with contextlib.closing(TcpRelay(bench.port)) as network:
        link = bench.connect(PLAIN, BACKEND_URL=f"ws://127.0.0.1:{network.port}")
        running = link.ask().wait_for("One")
        stop(bench)
        network.delay = 0.4
        go_on.set()
        assert running.text == "One two"
        late = link.ask()
        wait_until(lambda: len(bench.server.calls) == 2)
        network.delay = 0
        assert (late.text, bench.daemon.exit_code()) == ("One two", 0)


def test_no_held_work_starts_after_half_the_time(bench, go_on):
    link = bench.connect(PLAIN, DRAIN_TIMEOUT=5)
    running = link.ask().wait_for("One")
    stop(bench)
    late = link.ask()
    time.sleep(2.5)
    go_on.set()
    assert (running.text, bench.daemon.exit_code(), late.frames) == ("One two", 0, [])


def test_the_deadline_fails_what_runs_so_that_another_worker_may_finish_it(bench, go_on):
    link = bench.connect(DRAIN_TIMEOUT=2)
    running = link.send(job()).wait_for("One")
    stop(bench)
    assert link.send(job()).code == "returned"
    assert link.wait_for_slots(0)["draining"]
    assert (running.code, bench.daemon.exit_code()) == ("interrupted", 0)


@pytest.mark.parametrize("is_signal_first", [True, False])
def test_a_drain_that_loses_its_link_delivers_over_another(bench, go_on, is_signal_first):
    link = bench.connect()
    running = link.ask().wait_for("One")
    bench.accepting.clear()
    if is_signal_first:
        stop(bench)
    link.drop()
    wait_until(lambda: "No link to" in bench.daemon.log)
    if not is_signal_first:
        bench.daemon.process.terminate()
    go_on.set()
    wait_until(lambda: "outcome=ok" in bench.daemon.log)
    bench.accepting.set()
    assert (running.text, bench.daemon.exit_code()) == ("One two", 0)
    assert bench.next_link().capacities[-1]["draining"]


@pytest.mark.parametrize("limit", [{"DRAIN_TIMEOUT": 1}, {"grace_seconds": 1}], ids=str)
def test_a_drain_does_not_wait_for_a_link_for_ever(bench, go_on, limit):
    with contextlib.closing(TcpRelay(bench.port)) as network:
        link = bench.connect(BACKEND_URL=f"ws://127.0.0.1:{network.port}", **limit)
        link.ask().wait_for("One")
        stop(bench)
    assert bench.daemon.exit_code() == 0


def test_a_second_signal_exits_at_once(bench, go_on):
    bench.connect().ask().wait_for("One")
    stop(bench)
    bench.daemon.process.terminate()
    assert bench.daemon.exit_code() == 1


def test_a_signal_while_waiting_for_the_server_exits_cleanly(bench):
    bench.server.pages["/health"] = Http(503)
    daemon = bench.launch()
    wait_until(lambda: "HTTP 503" in daemon.log)
    daemon.process.terminate()
    assert daemon.exit_code() == 0
