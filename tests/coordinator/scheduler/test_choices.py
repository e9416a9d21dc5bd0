"""The choices of one prompt get the deaths of one job between them."""

import pytest

from worker.protocol.replay import GRACE_SECONDS


def questions(*workers):
    return [[work.question for work in worker.jobs] for worker in workers]


@pytest.mark.parametrize("slots", [1, 2, 8])
def test_a_prompt_that_kills_is_stopped_after_three_deaths_in_all(fleet, slots):
    workers = [fleet.worker(slots=slots) for _ in range(8)]
    first, *_ = fleet.ask_for_choices(8)
    deaths = 0
    while doomed := [worker for worker in workers if worker.jobs]:
        for worker in doomed:
            worker.take().start().worker.die()
            deaths += 1
    fleet.wait(GRACE_SECONDS)
    assert (first.outcome, deaths) == ("crashes_servers", 3)


@pytest.mark.parametrize(
    "answer",
    [lambda work: work.token("x"), lambda work: work.progress(), lambda work: work.finish()],
    ids=["a token", "output held back", "an empty answer"],
)
def test_the_first_runs_alone_until_its_prompt_is_answered(fleet, answer):
    one, other = fleet.worker(slots=2), fleet.worker(slots=2)
    fleet.ask_for_choices(4)
    first = one.take().start().progress(is_reading=True)
    assert questions(one, other) == [[], []]
    answer(first)
    assert sorted(work.question for work in one.jobs + other.jobs) == ["1", "2", "3"]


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


def test_they_never_time_out_behind_each_other(new_fleet):
    fleet = new_fleet(coordinator_queue_timeout=10)
    worker, clients = fleet.worker(), fleet.ask_for_choices(4)
    for _ in clients:
        work = worker.take().start().token("x")
        fleet.wait(25)
        work.finish()
    assert [client.outcome for client in clients] == ["x"] * 4


def test_they_time_out_as_usual_once_none_of_them_runs(new_fleet):
    fleet = new_fleet(coordinator_queue_timeout=10)
    worker = fleet.worker()
    _, second = fleet.ask_for_choices(2)
    worker.resize(0)
    fleet.wait(30)
    worker.take().answer()
    fleet.wait(9)
    assert second.outcome is None
    fleet.wait(2)
    assert second.outcome == "unavailable"


def test_an_idle_fleet_does_not_call_their_wait_a_full_queue(new_fleet):
    fleet = new_fleet(coordinator_queue_size=0)
    worker = fleet.worker(slots=2)
    clients = fleet.ask_for_choices(2)
    worker.take().answer("a"), worker.take().answer("b")
    assert [client.outcome for client in clients] == ["a", "b"]


def test_they_count_against_their_keys_cap_at_every_coordinator(fleet):
    worker = fleet.worker(slots=8)
    fleet.ask_for_choices(3, key_name="a", max_running=3)
    fleet.wait(1)
    worker.jobs[0].start().token("x")
    for _ in range(2):
        fleet.ask("later", at=fleet.host, key_name="a", max_running=3)
    fleet.wait(1)
    assert questions(worker) == [["0", "1", "2"]]


def test_all_survive_a_death_under_the_first(fleet):
    doomed, clients = fleet.worker(slots=2), fleet.ask_for_choices(2)
    doomed.take().start().fail("server_died")
    other = fleet.worker(slots=2)
    doomed.resize(0)
    other.take().answer("a"), other.take().answer("b")
    assert [client.outcome for client in clients] == ["a", "b"]
