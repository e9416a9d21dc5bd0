"""What becomes of a job that is interrupted."""

import asyncio

import pytest

from worker.coordinator.scheduler.output import MAX_ANSWER_LENGTH
from worker.protocol.job import GenerateJob, Message, PromptStamp, Resume
from worker.protocol.to_coordinator import ToolCall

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


@pytest.mark.parametrize("new_fleet", [2], indirect=True)
def test_a_lost_coordinator_hides_no_death(fleet):
    worker, _ = fleet.worker(), fleet.ask()
    worker.take().start().fail("server_died")
    fleet.wait(1)
    worker.take().start()
    fleet.part()
    assert fleet.worker(at=fleet.home).take().job.dispatch.deaths == 2


@pytest.mark.parametrize("new_fleet", [2], indirect=True)
def test_a_draining_coordinator_keeps_a_suspect_until_it_is_cleared(fleet):
    worker, _ = fleet.worker(), fleet.ask()
    worker.take().start().fail("server_died")
    fleet.wait(1)
    work = worker.take().start(can_always_continue=True, fragile_parts=("reasoning",))
    fleet.do(lambda: [asyncio.create_task(fleet.host.drain())])
    fleet.wait(1)
    work.token("", reasoning="Nor does it move in here.")
    fleet.wait(1)
    assert not worker.cancels
    work.token("x")
    fleet.wait(1)
    assert worker.cancels == [work.id]


@pytest.mark.parametrize(
    "difference",
    [{"prompt": None}, {"truncated": True}, {"prompt": PromptStamp("other", 100)}],
)
def test_an_answer_goes_on_from_the_same_prompt_or_not_at_all(fleet, difference):
    first, client = fleet.worker(), fleet.ask()
    first.take().start(prompt=STAMP).token("One").worker.die()
    unlike = fleet.worker()
    wrong = unlike.take()
    assert wrong.job.dispatch.prompt == STAMP
    wrong.start(**{"prompt": STAMP} | difference).token(" wrong").finish()
    fleet.wait(1)
    assert (unlike.cancels, unlike.jobs, client.text) == ([wrong.id], [], "One")
    fleet.worker().take().start(prompt=STAMP).token(" two").finish()
    assert client.outcome == "One two"


@pytest.mark.parametrize(("length", "stamp"), [(1000, PromptStamp("", 100)), (50, None)])
def test_a_client_that_was_told_of_a_cut_gets_one_from_a_larger_worker_too(fleet, length, stamp):
    first, client = fleet.worker(length=100), fleet.ask()
    first.take().start(truncated=True, prompt=PromptStamp("digest", 100)).worker.die()
    work = fleet.worker(length=length).take().start(truncated=True).token("Cut").finish()
    assert (work.job.dispatch.prompt, client.outcome) == (stamp, "Cut")


def test_a_client_that_was_told_of_no_cut_gets_none(fleet):
    first, client = fleet.worker(), fleet.ask()
    first.take().start().worker.die()
    fleet.worker().take().start(truncated=True).token("Wrong").finish()
    fleet.wait(61)
    assert (client.outcome, client.text) == ("unavailable", "")
    assert "same prompt" in str(client.error)


@pytest.mark.parametrize("is_streamed", [True, False])
@pytest.mark.parametrize("plain", [False, True], ids=["native", "plain"])
def test_what_cannot_be_continued_starts_again_if_unseen(fleet, plain, is_streamed):
    def begin(worker):
        return worker.take() if plain else worker.take().start(can_continue=False)

    first, client = fleet.worker(plain=plain), fleet.ask(is_streamed=is_streamed)
    begin(first).token("Half").worker.die()
    second = fleet.worker(plain=plain)
    if is_streamed:
        assert (client.outcome, second.jobs) == ("unavailable", [])
        assert "cannot be continued" in str(client.error)
    else:
        begin(second).token("Whole").finish()
        assert client.outcome == "Whole"


@pytest.mark.parametrize("obstacle", ["lacks resume", "cannot continue", "other prompt"])
def test_an_unstreamed_answer_starts_again_where_no_worker_can_continue_it(fleet, obstacle):
    first, client = fleet.worker(), fleet.ask(is_streamed=False)
    first.take().start(prompt=STAMP).token("Half").worker.die()
    second = fleet.worker(lacks={"resume": "is missing"} if obstacle == "lacks resume" else {})
    if obstacle == "cannot continue":
        second.take().start(prompt=STAMP).fail("cannot_continue")
    elif obstacle == "other prompt":
        second.take().start().fail("cancelled")
    fleet.wait(1)
    assert second.take().answer("Whole").job.resume is None
    assert client.outcome == "Whole"


@pytest.mark.parametrize("is_streamed", [True, False])
def test_a_wrong_result_is_thrown_away_if_unseen(fleet, is_streamed):
    first, second = fleet.worker(), fleet.worker()
    client = fleet.ask(is_streamed=is_streamed)
    first.take().start().token("Wrong").fail("failed")
    if is_streamed:
        assert (client.outcome, second.jobs) == ("generation_failed", [])
    else:
        assert second.take().answer("Right").job.resume is None
        assert client.outcome == "Right"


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
