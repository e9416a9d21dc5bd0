"""The choices of one prompt get the deaths of one job between them."""

import pytest

from worker.protocol.to_coordinator import Progress


def questions(*workers):
    return [[work.question for work in worker.jobs] for worker in workers]


@pytest.mark.parametrize("released", [False, True], ids=["features", "released"])
@pytest.mark.parametrize("slots", [1, 2, 8])
def test_a_prompt_that_kills_is_stopped_after_three_deaths_in_all(fleet, slots, released):
    workers = [fleet.worker(slots=slots, released=released) for _ in range(8)]
    first, *_ = fleet.ask_for_choices(8)
    deaths = 0
    while doomed := [worker for worker in workers if worker.jobs]:
        for worker in doomed:
            workers.remove(worker)
            for work in worker.jobs:
                work.start()
                if not released and work.job.dispatch.deaths:
                    work.retry(work.job.dispatch.deaths, is_ready=True)
            worker.die()
            deaths += 1
    assert (first.outcome, deaths) == ("crashes_servers", 3)


@pytest.mark.parametrize(
    "answer",
    [
        lambda work: work.token("x"),
        lambda work: work.worker.send(Progress(work.id)),
        lambda work: work.finish(),
    ],
    ids=["a token", "output held back", "an empty answer"],
)
def test_they_start_at_once_on_one_worker_and_spread_when_any_is_answered(fleet, answer):
    one, other = fleet.worker(slots=2), fleet.worker(slots=2)
    fleet.ask_for_choices(4)
    assert questions(one, other) == [["0", "1"], []]
    answer(one.jobs[1].start())
    assert questions(one, other) == [["0", "1"], ["2", "3"]]


def test_on_a_worker_with_several_servers_the_first_starts_alone(fleet):
    worker = fleet.worker(slots=4, replicas=2)
    fleet.ask_for_choices(3)
    assert questions(worker) == [["0"]]
    worker.take().start().token("x")
    assert questions(worker) == [["1", "2"]]


def test_those_that_wait_keep_no_slot_from_other_requests(fleet):
    one, other = fleet.worker(), fleet.worker()
    fleet.ask_for_choices(3)
    fleet.ask("unrelated", at=fleet.host)
    assert questions(one, other) == [["0"], ["unrelated"]]


def test_a_long_prefill_does_not_run_out_the_others_time(new_fleet):
    fleet = new_fleet(coordinator_queue_timeout=10)
    one, other = fleet.worker(), fleet.worker()
    clients = fleet.ask_for_choices(2)
    for _ in range(5):
        fleet.wait(7)
    one.take().answer("a")
    (other.jobs or one.jobs)[0].answer("b")
    assert [client.outcome for client in clients] == ["a", "b"]


def test_one_that_is_returned_late_in_that_prefill_waits_on(new_fleet):
    fleet = new_fleet(coordinator_queue_timeout=10)
    worker = fleet.worker()
    clients = fleet.ask_for_choices(2)
    first = worker.take()
    fleet.wait(11)
    worker.resize(2)
    worker.take().fail("returned")
    first.answer("a")
    fleet.wait(1)
    worker.take().answer("b")
    assert [client.outcome for client in clients] == ["a", "b"]


def test_they_time_out_as_usual_once_the_prompt_is_answered(new_fleet):
    fleet = new_fleet(coordinator_queue_timeout=10)
    worker = fleet.worker()
    _, second = fleet.ask_for_choices(2)
    fleet.wait(9)
    worker.take().start().token("x")
    fleet.wait(9)
    assert second.outcome is None
    fleet.wait(2)
    assert second.outcome == "unavailable"


def test_an_idle_fleet_does_not_call_their_wait_a_full_queue(new_fleet):
    fleet = new_fleet(coordinator_queue_size=0)
    worker = fleet.worker(slots=2, replicas=2)
    clients = fleet.ask_for_choices(2)
    worker.take().answer("a"), worker.take().answer("b")
    assert [client.outcome for client in clients] == ["a", "b"]


def test_they_count_against_their_keys_cap_at_every_coordinator(fleet):
    worker = fleet.worker(slots=8)
    fleet.ask_for_choices(3, key_name="a", max_running=3)
    for _ in range(2):
        fleet.ask("later", at=fleet.host, key_name="a", max_running=3)
    fleet.wait(1)
    assert questions(worker) == [["0", "1", "2"]]


@pytest.mark.parametrize("has_moved_on", [False, True])
def test_a_death_under_a_later_choice_counts_for_the_first(fleet, has_moved_on):
    doomed = fleet.worker(slots=2)
    client, _ = fleet.ask_for_choices(2)
    first, second = doomed.take(), doomed.take()
    next_worker = fleet.worker()
    if has_moved_on:
        first.fail("returned"), second.start().fail(deaths=1)
    else:
        second.start().fail(deaths=1), first.fail("returned")
    doomed.die()
    for worker in (next_worker, fleet.worker()):
        assert client.outcome is None
        work = worker.take().start()
        work.fail(deaths=work.job.dispatch.deaths + 1)
    assert client.outcome == "crashes_servers"


def test_only_the_first_may_retry_after_a_death_and_all_survive_it(fleet):
    worker = fleet.worker(slots=3)
    clients = fleet.ask_for_choices(2)
    first, second = worker.take().start(), worker.take().start()
    second.retry(0, is_ready=True)
    assert worker.proceeds == [second.id]  # A failure that is no death holds nothing up.

    first.retry(1, is_ready=True), second.retry(1, is_ready=True)
    assert (worker.proceeds, worker.cancels) == ([second.id, first.id], [second.id])
    second.fail("cancelled")
    fleet.wait(1)
    assert not worker.jobs

    first.token("a").finish()
    again = worker.take()
    assert again.job.dispatch.deaths == 1
    again.answer("b")
    assert [client.outcome for client in clients] == ["a", "b"]


def test_they_follow_the_first_to_a_worker_with_room_for_the_prompt(fleet):
    small = fleet.worker(slots=2, length=10)
    clients = fleet.ask_for_choices(2)
    large = fleet.worker(slots=2)
    for _ in clients:
        small.take().fail("context_length_exceeded")
    assert questions(large) == [["0", "1"]]
    large.take().answer("a"), large.take().answer("b")
    assert [client.outcome for client in clients] == ["a", "b"]
