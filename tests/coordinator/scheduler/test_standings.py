"""A worker whose jobs fail while other workers' succeed is set aside."""

import pytest

from worker.coordinator.scheduler.standings import FIRST_SECONDS, MAX_SECONDS, MAX_STRIKES
from worker.coordinator.workers.connected_worker import SLOW_SECONDS

CAUSE = "its server said HTTP 500"


@pytest.fixture
def good(fleet):
    return fleet.worker("good")


@pytest.fixture
def sick(fleet):
    return fleet.worker("sick", lacks={"echo": "is missing"})


def status_of(fleet, name):
    [model] = fleet.do(fleet.home.status).models
    return next(worker for worker in model.workers if worker.name == name)


def give_to(fleet, worker, besides):
    fleet.wait(0.1)
    besides.resize(0)
    client = fleet.ask()
    besides.resize(1)
    return client, worker.take()


def fail_over(fleet, sick, good, times=MAX_STRIKES, code="server_error"):
    for _ in range(times):
        client, work = give_to(fleet, sick, besides=good)
        work.fail(code, "private words", cause=CAUSE)
        good.take().answer()
        assert client.outcome == "Done"


@pytest.mark.parametrize("code", ["server_error", "server_died", "refused", "failed", "silent"])
def test_it_gets_no_work_and_the_status_says_why(fleet, sick, good, code):
    fail_over(fleet, sick, good, MAX_STRIKES - 1, code)
    assert status_of(fleet, "sick").state == "serving"
    fail_over(fleet, sick, good, 1, code)
    status = status_of(fleet, "sick")
    assert status.state == "paused" and status.reason.endswith(CAUSE)
    fleet.ask(), fleet.ask()
    assert (len(good.jobs), sick.jobs) == (1, [])


def test_the_time_doubles_up_to_a_limit(fleet, sick, good):
    fail_over(fleet, sick, good, MAX_STRIKES - 1)
    for seconds in (FIRST_SECONDS, 20, 40, 80, 160, 320, MAX_SECONDS, MAX_SECONDS):
        fail_over(fleet, sick, good, 1)
        fleet.wait(seconds - 1)
        assert f"Set aside for {seconds} s" in status_of(fleet, "sick").reason
        fleet.wait(1.1)
        assert status_of(fleet, "sick").state == "serving"


def test_it_comes_back_one_job_at_a_time_and_answers_clear_its_record(fleet, sick, good):
    fail_over(fleet, sick, good)
    fleet.wait(FIRST_SECONDS + 1)
    sick.resize(4)
    for _ in range(20):
        fleet.ask()
    for at_once in (1, 1, 4):
        assert len(sick.jobs) == at_once
        sick.take().answer()
    for worker in (sick, good):
        while worker.jobs:
            worker.take().answer()
    fail_over(fleet, sick, good)
    assert f"for {FIRST_SECONDS} s" in status_of(fleet, "sick").reason


def test_it_serves_as_soon_as_it_is_the_last(fleet, sick, good):
    fail_over(fleet, sick, good)
    good.die()
    client = fleet.ask()
    assert status_of(fleet, "sick").state == "serving"
    sick.take().answer()
    assert client.outcome == "Done"


def test_it_still_gets_what_no_other_can_do(fleet, sick, good):
    fail_over(fleet, sick, good)
    client = fleet.ask()
    good.take().fail("declined")
    sick.take().answer()
    assert client.outcome == "Done"


def test_a_lone_worker_is_never_set_aside(fleet, sick):
    for _ in range(2 * MAX_STRIKES):
        fleet.ask()
        sick.take().start().token("x").fail("failed")
        fleet.wait(1)
    assert status_of(fleet, "sick").state == "serving"


def test_requests_that_fail_everywhere_count_against_nobody(fleet, sick, good):
    for _ in range(2 * MAX_STRIKES):
        _, work = give_to(fleet, sick, besides=good)
        work.fail("refused"), good.take().fail("refused")
    assert {status_of(fleet, name).state for name in ("sick", "good")} == {"serving"}


def test_one_crash_is_one_strike_however_many_jobs_it_fails(fleet):
    crashed = fleet.worker("crashed", slots=8)
    clients = [fleet.ask() for _ in range(8)]
    other = fleet.worker(slots=8)
    fleet.wait(1)
    while crashed.jobs:
        crashed.take().fail("server_died")
    while other.jobs:
        other.take().answer()
    assert {client.outcome for client in clients} == {"Done"}
    assert status_of(fleet, "crashed").state == "serving"


def test_answers_that_it_ruins_count_though_no_other_worker_gets_them(fleet, sick, good):
    for _ in range(MAX_STRIKES):
        client, work = give_to(fleet, sick, besides=good)
        work.start(can_continue=False).token("x").fail(cause=CAUSE)
        assert client.outcome == "unavailable"
    assert status_of(fleet, "sick").state == "paused"


def test_a_request_whose_stream_breaks_its_schema_counts_against_nobody(fleet, sick, good):
    for _ in range(2 * MAX_STRIKES):
        client, work = give_to(fleet, sick, besides=good)
        work.start().token("x").fail("failed")
        assert client.outcome == "generation_failed"
    assert status_of(fleet, "sick").state == "serving"


@pytest.mark.parametrize(("seconds", "state"), [(1, "paused"), (150, "serving")])
def test_a_slow_prompt_counts_only_if_another_worker_is_quicker(fleet, sick, good, seconds, state):
    for _ in range(MAX_STRIKES):
        _, work = give_to(fleet, sick, besides=good)
        work.start()
        fleet.wait(SLOW_SECONDS + 1)
        work.fail("cancelled")
        moved = good.take().start()
        fleet.wait(seconds)
        moved.token("x").finish()
    assert status_of(fleet, "sick").state == state
