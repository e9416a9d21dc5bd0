"""How long a job waits: for a slow prompt to be read, and for its turn."""

import pytest
from msgspec.structs import replace

from worker.coordinator.scheduler.deadlines import STANDSTILL_SECONDS
from worker.coordinator.workers.connected_worker import SLOW_SECONDS, STALL_SECONDS
from worker.protocol.job import PROMPT_SECONDS


def pass_minutes(fleet, minutes, each=lambda: None):
    for _ in range(2 * minutes):
        each()
        fleet.wait(30)


@pytest.mark.parametrize("timeout", [None, 5])
def test_a_prompt_that_takes_ten_minutes_is_read_once(new_fleet, timeout):
    fleet = new_fleet(coordinator_queue_timeout=timeout)
    worker, client = fleet.worker(slots=2), fleet.ask()
    work = worker.take().start()
    pass_minutes(fleet, 10)
    work.token("Done").finish()
    assert (client.outcome, worker.jobs, worker.cancels) == ("Done", [], [])


def test_a_prompt_whose_server_reports_progress_stays_beside_a_free_worker(fleet):
    slow, free, client = fleet.worker(), fleet.worker(), fleet.ask()
    work = slow.take().start()
    pass_minutes(fleet, 60, each=lambda: work.progress(is_reading=True))
    work.token("Done").finish()
    assert (client.outcome, free.jobs) == ("Done", [])


@pytest.mark.parametrize(("size", "readers"), [(2, 2), (4, 3)])
def test_a_silent_prompt_moves_at_most_twice_and_never_back(fleet, size, readers):
    workers, client = [fleet.worker() for _ in range(size)], fleet.ask()
    work = workers[0].take().start()
    for worker in workers[1:readers]:
        fleet.wait(SLOW_SECONDS - 1)
        assert not worker.jobs
        fleet.wait(1)
        assert work.worker.cancels == [work.id]
        work.fail("cancelled")
        work = worker.take().start()
    pass_minutes(fleet, 10)
    work.token("Done").finish()
    assert client.outcome == "Done" and not any(worker.jobs for worker in workers)


def test_a_silent_prompt_that_is_answered_wants_no_other_worker(fleet):
    worker, _ = fleet.worker(), fleet.ask()
    work = worker.take().start()
    fleet.wait(SLOW_SECONDS)
    work.token("x")
    assert not fleet.worker().jobs


@pytest.mark.parametrize("new_fleet", [1], indirect=True)
def test_a_silent_prompt_is_not_among_the_waiting_jobs_that_an_outage_fails(fleet):
    worker, reading = fleet.worker(), fleet.ask()
    fleet.wait(SLOW_SECONDS)
    waiting = fleet.ask()
    fleet.do(fleet.home.fail_waiting_jobs, "No Redis.")
    worker.take().answer()
    assert (reading.outcome, waiting.outcome) == ("Done", "unavailable")


@pytest.mark.parametrize(
    ("setting", "has_token", "limit"),
    [(None, False, STALL_SECONDS + PROMPT_SECONDS), (None, True, STALL_SECONDS), (50, False, 50)],
)
def test_silence_has_a_limit(new_fleet, setting, has_token, limit):
    fleet = new_fleet(coordinator_stall_timeout=setting)
    worker, _ = fleet.worker(), fleet.ask()
    work = worker.take().start()
    if has_token:
        work.token("x")
    fleet.wait(limit - 1)
    assert not worker.cancels
    fleet.wait(1)
    assert worker.cancels == [work.id]


def test_a_worker_that_allows_a_longer_silence_gets_it(fleet):
    paused = fleet.worker()
    paused.resize(0)
    worker = fleet.admit(replace(paused.info, identity="patient", first_token_timeout=3600))
    client = fleet.ask()
    work = worker.take().start()
    pass_minutes(fleet, 59)
    assert work.token("Done").finish() and client.outcome == "Done"


def test_a_queue_waits_while_a_plain_worker_reads_a_prompt(fleet):
    worker, _, waiting = fleet.worker(plain=True), fleet.ask(), fleet.ask()
    pass_minutes(fleet, 3)
    worker.take().answer(), worker.take().answer()
    assert waiting.outcome == "Done"


def test_progress_frames_keep_a_stall_away(new_fleet):
    fleet = new_fleet(coordinator_stall_timeout=50)
    worker = fleet.worker(slots=2)
    fleet.ask(), fleet.ask()
    busy, stalled = worker.take(), worker.take()
    pass_minutes(fleet, 1, each=busy.progress)
    assert worker.cancels == [stalled.id]


@pytest.mark.parametrize("sign", ["token", "held back", "reading"])
def test_a_queue_that_moves_drops_nobody(fleet, sign):
    worker, clients = fleet.worker(), [fleet.ask() for _ in range(4)]
    for _ in clients:
        work = worker.take().start()
        for _ in range(10):
            work.token("x") if sign == "token" else work.progress(is_reading=sign == "reading")
            fleet.wait(0), fleet.wait(20)
        work.finish()
    assert [client.outcome for client in clients] == ["x" * 10 * (sign == "token")] * 4


def test_a_queue_that_stands_still_gives_up(fleet):
    worker, _, waiting = fleet.worker(), fleet.ask(), fleet.ask()
    fleet.wait(40)
    worker.take().start().token("x")
    fleet.wait(0), fleet.wait(STANDSTILL_SECONDS - 1)
    assert waiting.outcome is None
    fleet.wait(2)
    assert waiting.outcome == "unavailable" and "busy" in waiting.error.cause


def test_a_timeout_that_is_set_is_the_longest_wait(new_fleet):
    fleet = new_fleet(coordinator_queue_timeout=45)
    worker, _, waiting = fleet.worker(), fleet.ask(), fleet.ask()
    work = worker.take().start()
    pass_minutes(fleet, 1, each=lambda: work.token("x"))
    assert waiting.outcome == "unavailable" and "45 s" in waiting.error.cause


def test_the_error_of_a_wait_names_what_is_wrong_with_the_workers(fleet):
    worker = fleet.worker("gpu-1")
    worker.resize(0, reason="its server is down")
    paused = fleet.ask()
    fleet.wait(STANDSTILL_SECONDS)
    worker.die()
    gone = fleet.ask()
    fleet.wait(STANDSTILL_SECONDS)
    assert "gpu-1: its server is down" in paused.error.cause
    assert "has no worker" in gone.error.cause
