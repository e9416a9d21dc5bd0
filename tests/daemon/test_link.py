import contextlib
import time

import psutil
import pytest

from tests.support.coordinator import wait_until
from tests.support.daemon import PLAIN, job
from tests.support.scripted_server import FOREVER, GREETING, End, always, event
from tests.support.tcp_relay import TcpRelay
from worker.protocol.to_worker import PROTOCOL

LOREM = {"MODEL_CONFIG_NAME": "_lorem"}


@pytest.mark.parametrize("protocol", [PROTOCOL, PLAIN])
def test_a_closed_link_aborts_its_work_and_leaks_nothing_into_the_next(bench, protocol):
    link = bench.connect(protocol)
    process, usage = psutil.Process(bench.daemon.process.pid), []
    bench.server.script = always("One", FOREVER)
    for _ in range(4):
        for _ in range(4):
            link.ask().wait_for("One")
        link.ask()
        link.connection.close()
        link = bench.next_link()
        wait_until(lambda: not bench.server.running)
        usage.append((process.num_threads(), process.num_fds()))
    assert len(bench.server.calls) == 16
    assert usage[-1][0] <= usage[0][0] and usage[-1][1] <= usage[0][1] + 1
    bench.server.reset()
    assert link.ask().text == GREETING and not link.others
    assert bench.metric("worker_reconnects_total") == 4


def test_a_slow_coordinator_slows_the_server_and_loses_nothing(bench):
    sent, words = [], 800

    def flood(call):
        for number in range(words):
            sent.append(f"{number:05}" * 8000)
            yield event({"token": {"id": 9000, "text": sent[-1]}})
        yield End()

    def has_stalled():
        before = len(sent)
        time.sleep(0.5)
        return 0 < before == len(sent)

    bench.server.script = flood
    link = bench.connect(TOKEN_TIMEOUT=0.3)
    link.reading.clear()
    reply = link.ask()
    wait_until(has_stalled)
    assert len(sent) < words
    link.reading.set()
    assert reply.text == "".join(sent) and len(bench.server.calls) == 1
    assert len(reply.frames) < words, "waiting text is merged"


def test_a_frame_that_arrives_slowly_is_not_silence(bench):
    with contextlib.closing(TcpRelay(bench.port)) as network:
        url = f"ws://127.0.0.1:{network.port}"
        link = bench.connect(**LOREM, BACKEND_URL=url, HEARTBEAT_TIMEOUT=1.5)
        network.delay = 0.1
        assert link.ask("word " * 400_000, sampling={"max_new_tokens": 3}).text


def test_a_flooding_stream_does_not_starve_the_others(bench):
    burst = event({"token": {"id": 9000, "text": "x"}}) * 500
    bench.server.script = lambda call: (
        [burst] * 4000 if "flood" in call.prompt else [GREETING, End()]
    )
    link = bench.connect()
    flood = link.ask("flood")
    wait_until(lambda: flood.frames)
    assert link.ask().text == GREETING
    assert len(flood.streamed) < 500 * 4000 / 2


@pytest.mark.parametrize(
    "request_type, code",
    [("terminate", 0), ("upgrade_protocol", 2), ("wrong_api_key", 1), ("error", 1)],
)
def test_exit_codes_without_retries(bench, request_type, code):
    bench.connect(**LOREM, RETRY_ON_ERROR="false").send({"request_type": request_type})
    assert bench.daemon.exit_code() == code


def test_a_wrong_key_gets_a_plain_message_and_slow_retries(bench):
    link = bench.connect(**LOREM)
    link.send({"request_type": "error"})
    bench.next_link().send({"request_type": "wrong_api_key"})
    wait_until(lambda: "check API_KEY. Trying again in" in bench.daemon.log)
    time.sleep(1)
    assert bench.links.empty() and "check API_KEY" in bench.status("/readyz").text
    bench.daemon.process.terminate()
    assert bench.daemon.exit_code(10) == 0


def test_a_later_coordinator_gets_this_worker_to_say_which_end_to_upgrade(bench):
    link = bench.connect(PLAIN, **LOREM)
    assert link.info["protocol"] == PROTOCOL
    link.send({"request_type": "upgrade_protocol", "protocol": PROTOCOL + 1})
    assert bench.daemon.exit_code() == 2 and "upgrade this worker" in bench.daemon.log


def test_an_earlier_coordinator_is_told_to_upgrade_gets_no_answer_and_is_left(bench):
    link = bench.connect(PLAIN, **LOREM)
    link.protocol, bench.protocol = 1, PROTOCOL
    link.send({"request_type": "accept", "capabilities": ["job", "capacity"]})
    assert "upgrade the coordinator" in link.wait_for_slots(0)["reason"]
    assert "upgrade the coordinator" in bench.status("/readyz").text
    assert link.ask().code == "returned" and len(link.capacities) == 1
    assert bench.next_link().ask().text and bench.status("/readyz").status_code == 200


def test_a_later_release_may_add_fields_to_frames_and_to_a_dispatch(bench):
    link = bench.connect(**LOREM)
    assert link.send(job(dispatch={"novelty": 1}) | {"novelty": 1}).text
