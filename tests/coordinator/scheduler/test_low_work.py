"""Answers of low priority give up their slots, and lose nothing."""

import pytest

from worker.coordinator.scheduler.model_queue import MAX_ASIDE_SECONDS
from worker.protocol.job import GenerateJob, Message


def pass_time(fleet, seconds):
    for _ in range(round(seconds * 2)):
        fleet.wait(0.5)


@pytest.mark.parametrize("is_streamed", [True, False])
@pytest.mark.parametrize("elsewhere", [True, False])
def test_one_low_answer_steps_aside_and_goes_on_later(fleet, is_streamed, elsewhere):
    worker = fleet.worker(slots=2)
    _, low = (fleet.ask(text, priority="low", is_streamed=is_streamed) for text in "ab")
    _, latest = (worker.take().start(can_always_continue=True).token("One") for _ in range(2))
    fleet.ask("later", priority="low")
    urgent = fleet.ask("urgent", at=fleet.host if elsewhere else fleet.home)
    pass_time(fleet, 1.5)
    assert not worker.cancels
    pass_time(fleet, 2)
    assert worker.cancels == [latest.id]
    latest.token(" unheard").fail("cancelled")
    assert worker.take().answer().question == "urgent"
    rest = worker.take().answer(" two")
    assert (rest.job.resume.raw, low.outcome, urgent.outcome) == ("One", "One two", "Done")


@pytest.mark.parametrize(
    "reason", ["in its prompt", "no continuing", "not always", "fragile", "normal", "low", "capped"]
)
def test_an_answer_keeps_its_slot(fleet, reason):
    worker = fleet.worker()
    fleet.ask(priority="normal" if reason == "normal" else "low")
    work = worker.take()
    work.start(
        can_continue=reason != "no continuing",
        can_always_continue=reason != "not always",
        fragile_parts=("text",) if reason == "fragile" else ("call",),
    )
    if reason != "in its prompt":
        work.token("x")
    cap = 1 if reason == "capped" else None
    fleet.ask(priority="low" if reason == "low" else "high", max_running=cap)
    pass_time(fleet, 10)
    assert not worker.cancels


def test_no_answer_steps_aside_for_a_job_that_its_worker_cannot_do(fleet):
    fleet.worker()
    fleet.ask()
    lacking = fleet.worker(lacks={"stop": "is missing"})
    fleet.ask(priority="low")
    lacking.take().start(can_always_continue=True).token("x")
    fleet.ask(job=GenerateJob([Message("user", "Hi")], stop=["."]), at=fleet.host)
    pass_time(fleet, 5)
    assert not lacking.cancels


def test_under_endless_urgent_work_it_neither_times_out_nor_starves(new_fleet):
    fleet = new_fleet(coordinator_queue_timeout=20)
    worker, low, turns = fleet.worker(), fleet.ask("low", priority="low"), []
    for _ in range(4):
        work = worker.take().start(can_always_continue=True)
        assert work.question == "low"
        fleet.ask("urgent")
        for seconds in range(1, 19):
            work.token("x")
            pass_time(fleet, 1)
            if work.id in worker.cancels:
                turns.append(seconds)
                break
        work.fail("cancelled")
        for _ in range(MAX_ASIDE_SECONDS // 10 + 1):
            fleet.ask("urgent")
            fleet.wait(10)
            worker.take().answer()
    assert turns[-1] >= 8 and low.outcome is None
