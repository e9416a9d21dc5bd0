"""What becomes of a job that is interrupted."""

import asyncio

import pytest

from tests.support.in_process_fleet import MODEL, ScriptedWorker
from worker.coordinator.scheduler.pending_job import MAX_ANSWER_LENGTH, MAX_FAILURES_PER_WORKER
from worker.protocol.job import GenerateJob, Message, PromptStamp, Resume
from worker.protocol.to_coordinator import ModelConfig, Progress, ToolCall, WorkerConfig, WorkerInfo

HI = [Message("user", "Hi")]
CONSTRAINED = [GenerateJob(HI, json_schema={}), GenerateJob(HI, tools=[{}], tool_choice="required")]
STAMP = PromptStamp("digest", 100)


@pytest.mark.parametrize("job", [GenerateJob(HI), *CONSTRAINED])
def test_an_answer_that_advances_survives_any_number_of_deaths(fleet, job):
    worker, client = fleet.worker(), fleet.ask(job=job)
    for count in range(20):
        work = worker.take()
        assert work.job.resume == (Resume("x" * count, count) if count else None)
        work.start().token("x").worker.die()
        worker = fleet.worker()
    worker.take().answer("!")
    assert client.outcome == "x" * 20 + "!"


def test_deaths_add_up_over_the_fleet_and_progress_clears_them(fleet):
    first, client = fleet.worker(), fleet.ask()
    first.take().start().fail(deaths=1).worker.die()
    fleet.worker(released=True).take().worker.die()
    work = fleet.worker().take()
    assert work.job.dispatch.deaths == 2
    work.start().token("x").worker.die()
    work = fleet.worker("last").take()
    assert work.job.dispatch.deaths == 0
    work.start().fail("failed", "secret words", deaths=3)
    assert (client.outcome, client.error.worker_name) == ("crashes_servers", "last")


def test_a_workers_own_trouble_is_not_held_against_the_request(fleet):
    fleet.worker(slots=0)
    client = fleet.ask()
    for _ in range(3):
        fleet.worker().take().fail(error="the safety check failed").worker.resize(0)
        leaving = fleet.worker()
        leaving.resize(0, draining=True)
        leaving.die()
    work = fleet.worker().take()
    assert work.job.dispatch.deaths == 0
    work.answer()
    assert client.outcome == "Done"


def test_a_call_that_advances_unseen_is_not_blamed_for_lost_links(fleet):
    worker, client = fleet.worker(), fleet.ask()
    worker.take().start().worker.die()
    for _ in range(4):
        work = fleet.worker().take().start()
        work.worker.send(Progress(work.id))
        work.worker.die()
    work = fleet.worker().take()
    assert work.job.dispatch.deaths == 0
    work.answer()
    assert client.outcome == "Done"


def test_a_lost_link_counts_though_its_worker_has_reported_a_death_before(fleet):
    worker, client = fleet.worker(), fleet.ask()
    worker.take().start().fail(deaths=2)
    fleet.wait(1)
    worker.take().start().retry(deaths=2, is_ready=True).worker.die()
    assert client.outcome == "crashes_servers"


def test_workers_that_die_before_they_begin_a_job_are_counted_apart(fleet):
    worker, client = fleet.worker(), fleet.ask()
    worker.take().start().fail(deaths=2)
    for _ in range(3):
        assert client.outcome is None
        fleet.worker().take().worker.die()
    assert client.outcome == "crashes_servers"


@pytest.mark.parametrize("is_ready", [False, True])
def test_a_lost_link_adds_a_death_only_if_the_job_may_have_reached_a_server(fleet, is_ready):
    worker, _ = fleet.worker(), fleet.ask()
    work = worker.take().start().token("x").retry(deaths=1, is_ready=is_ready)
    assert worker.proceeds == [work.id] * is_ready
    worker.die()
    assert fleet.worker().take().job.dispatch.deaths == 1 + is_ready


@pytest.mark.parametrize(("ending", "deaths"), [("stall", 2), ("decline", 1)])
def test_deaths_that_a_retry_reported_are_kept_however_the_stay_ends(fleet, ending, deaths):
    worker, _ = fleet.worker(), fleet.ask()
    work = worker.take().start().retry(deaths=1, is_ready=True)
    other = fleet.worker(length=2000)
    if ending == "stall":
        fleet.do(worker.connected.end_stalls, 0)
    else:
        work.fail("invalid_request", declined=True, deaths=1)
    assert other.take().job.dispatch.deaths == deaths


def test_a_job_that_freezes_plain_workers_is_stopped(fleet):
    fleet.worker(slots=0)
    client = fleet.ask()
    config = WorkerConfig(ModelConfig(MODEL, 1000, 1001))
    for _ in range(3):
        plain = ScriptedWorker(fleet, fleet.host, WorkerInfo(config, {})).connected
        fleet.wait(1)
        fleet.do(fleet.host.leave, plain)
        fleet.do(plain.disconnect, False, True)
    assert client.outcome == "crashes_servers"


def test_a_suspect_that_waits_for_a_server_outlives_its_links(fleet):
    worker, client = fleet.worker(), fleet.ask()
    worker.take().start().fail(deaths=2)
    for _ in range(5):
        fleet.worker().take().start().retry(deaths=2).worker.die()
    fleet.worker().take().start().retry(deaths=2, is_ready=True).token("Done").finish()
    assert client.outcome == "Done"


@pytest.mark.parametrize("new_fleet", [2], indirect=True)
def test_a_lost_coordinator_hides_no_death(fleet):
    worker, _ = fleet.worker(), fleet.ask()
    worker.take().start().retry(deaths=1, is_ready=True)
    fleet.part()
    assert fleet.worker(at=fleet.home).take().job.dispatch.deaths == 2


@pytest.mark.parametrize("new_fleet", [2], indirect=True)
def test_a_draining_coordinator_keeps_a_suspect_until_it_is_cleared(fleet):
    worker, _ = fleet.worker(), fleet.ask()
    work = worker.take().start().retry(deaths=2, is_ready=True)
    fleet.do(lambda: [asyncio.create_task(fleet.host.drain())])
    fleet.wait(1)
    assert not worker.cancels
    work.token("x")
    fleet.wait(1)
    assert worker.cancels == [work.id]


def test_held_back_output_that_gets_further_each_time_is_an_advance(fleet):
    worker, client = fleet.worker(), fleet.ask(job=CONSTRAINED[1])
    for tokens in range(0, 200, 10):
        work = worker.take().start()
        assert work.job.dispatch.furthest == tokens
        work.fail(furthest=tokens + 10)
        fleet.wait(1)
    for _ in range(MAX_FAILURES_PER_WORKER):
        worker.take().start().fail(furthest=200)
        fleet.wait(1)
    assert client.outcome == "unavailable"


def test_released_workers_whose_servers_fail_count_as_deaths(fleet):
    workers, client = [fleet.worker(released=True) for _ in range(4)], fleet.ask()
    for worker in workers[:3]:
        worker.take().fail(error="the generation server failed: no answer")
    assert (client.outcome, workers[3].jobs) == ("crashes_servers", [])


def test_a_lone_worker_that_keeps_failing_ends_the_job_without_blaming_it(fleet):
    worker, client = fleet.worker(released=True), fleet.ask()
    for _ in range(MAX_FAILURES_PER_WORKER):
        worker.take().fail(error="the generation server failed: secret")
        fleet.wait(1)
    assert client.outcome == "unavailable"
    assert "secret" in str(client.error) and "secret" not in client.error.cause


@pytest.mark.parametrize(
    "difference",
    [{"prompt_tokens": 4}, {"truncated": True}, {"prompt": PromptStamp("other", 100)}],
)
def test_an_answer_goes_on_from_the_same_prompt_or_not_at_all(fleet, difference):
    first, client = fleet.worker(), fleet.ask()
    first.take().start(prompt=STAMP).token("One").worker.die()
    unlike = fleet.worker()
    wrong = unlike.take()
    assert wrong.job.dispatch.prompt == STAMP
    wrong.start(**difference).token(" wrong").finish()
    fleet.wait(1)
    assert (unlike.cancels, unlike.jobs, client.text) == ([wrong.id], [], "One")
    fleet.worker().take().start(prompt=STAMP).token(" two").finish()
    assert client.outcome == "One two"


def test_a_client_that_was_told_of_no_cut_gets_none(fleet):
    first, client = fleet.worker(), fleet.ask()
    first.take().start().worker.die()
    fleet.worker(released=True).take().start(truncated=True).token("Wrong").finish()
    fleet.wait(61)
    assert (client.outcome, client.text) == ("unavailable", "")
    assert "same prompt" in str(client.error)


UNCONTINUABLE = [
    pytest.param(GenerateJob(HI), False, {"can_continue": False}, id="native"),
    pytest.param(CONSTRAINED[0], True, {}, id="constrained on a released worker"),
]


@pytest.mark.parametrize(("job", "released", "started"), UNCONTINUABLE)
@pytest.mark.parametrize("is_streamed", [True, False])
def test_what_cannot_be_continued_starts_again_if_unseen(
    fleet, job, released, started, is_streamed
):
    first, client = fleet.worker(released=released), fleet.ask(job=job, is_streamed=is_streamed)
    first.take().start(**started).token("Half").worker.die()
    second = fleet.worker(released=released)
    if is_streamed:
        assert (client.outcome, second.jobs) == ("unavailable", [])
        assert "cannot be continued" in str(client.error)
    else:
        assert second.take().start(**started).token("Whole").finish().job.resume is None
        assert client.outcome == "Whole"


def test_a_whole_constrained_answer_starts_again_when_its_continuation_fails(fleet):
    worker, client = fleet.worker(), fleet.ask(job=CONSTRAINED[0], is_streamed=False)
    resumes = []
    for text in ("{", "[", None):
        work = worker.take().start()
        resumes.append(work.job.resume)
        (work.token(text) if text else work).fail()
        fleet.wait(1)
    resumes.append(worker.take().answer("{}").job.resume)
    assert (resumes, client.outcome) == ([None, None, Resume("[", 1), None], "{}")


def test_starting_again_for_ever_is_no_progress(fleet):
    worker, client = fleet.worker(), fleet.ask(is_streamed=False)
    for _ in range(4):
        worker.take().start(can_continue=False).token("x").worker.die()
        worker = fleet.worker()
    assert client.outcome == "crashes_servers"


def test_only_a_worker_with_features_continues_a_constrained_answer(fleet):
    first, client = fleet.worker(), fleet.ask(job=CONSTRAINED[0])
    released = fleet.worker(released=True)
    first.take().start().token("{").worker.die()
    fleet.worker().take().answer("}")
    assert (client.outcome, released.jobs) == ("{}", [])


@pytest.mark.parametrize("in_calls", [False, True])
def test_an_endless_answer_is_cut_off(fleet, in_calls):
    worker, client = fleet.worker(), fleet.ask()
    work, half = worker.take().start(), "x" * (MAX_ANSWER_LENGTH // 2)
    for _ in range(2):
        work.token("", tool_calls=(ToolCall(0, "f", half),)) if in_calls else work.token(half)
    assert (client.outcome, worker.cancels) == ("generation_failed", [work.id])


def test_an_echoed_prompt_is_not_asked_for_twice(fleet):
    first = fleet.worker()
    fleet.ask(job=GenerateJob(prompt="Once", echo="first"))
    first.take().start().token("Once", raw="", tokens=0).worker.die()
    assert fleet.worker().take().job.resume == Resume("", 0)
