"""What counts against the queue's bound, its timeout, and a job's moves."""

import pytest


def test_further_choices_fill_the_queue_before_the_first_has_output(new_fleet):
    fleet = new_fleet(coordinator_queue_size=3)
    fleet.worker()
    choices = fleet.ask_for_choices(5)
    fleet.wait(1)
    other = fleet.ask(at=fleet.host)
    fleet.wait(1)
    assert [each.outcome for each in [*choices, other]] == [None] * 4 + ["queue_full"] * 2


def test_further_choices_for_which_slots_are_free_are_not_refused(new_fleet):
    fleet = new_fleet(coordinator_queue_size=1)
    fleet.worker(slots=8)
    choices = fleet.ask_for_choices(8)
    fleet.wait(1)
    assert not any(each.error for each in choices)


def test_a_job_waits_behind_a_long_silent_prompt(fleet):
    worker = fleet.worker()
    fleet.ask()
    reading, behind = worker.take().start(), fleet.ask()
    for _ in range(30):
        fleet.wait(20)
    reading.token("x").finish()
    worker.take().answer()
    assert behind.outcome == "Done"


@pytest.mark.parametrize(("failure", "moves"), [("server_error", True), ("server_died", False)])
def test_earlier_failures_stop_a_move_only_if_it_could_kill_a_fourth_server(fleet, failure, moves):
    worker, client = fleet.worker(), fleet.ask()
    for _ in range(2):
        worker.take().fail(failure)
        fleet.wait(2)
    worker.take().start()
    other = fleet.worker()
    worker.drop()
    fleet.wait(1)
    assert bool(other.jobs) == moves and client.outcome is None
