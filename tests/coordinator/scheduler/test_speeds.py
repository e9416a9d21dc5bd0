"""What a worker's measured speed and its model's warmth do, with one scheduler and with two."""

import pytest


def measure(fleet, worker, step, loading=0):
    """It is the only one with room."""
    fleet.ask()
    work = worker.take().start()
    fleet.wait(loading)
    for _ in range(10):
        work.token("x")
        fleet.wait(step)
    work.token("x").finish()


def rates(fleet):
    [model] = fleet.do(fleet.home.status).models
    return [(worker.prompt_rate, worker.answer_rate) for worker in model.workers]


def fast_and_slow(fleet):
    fast, slow = fleet.worker(), fleet.worker(slots=0)
    measure(fleet, fast, 0.02)
    fast.resize(0), slow.resize(1)
    measure(fleet, slow, 0.11)
    fast.resize(1)
    return fast, slow


def test_the_first_jobs_wait_for_the_fast_worker_and_a_long_queue_uses_the_slow(fleet):
    fast, slow = fast_and_slow(fleet)
    assert [answer for _, answer in rates(fleet)] == pytest.approx([50, 9.1], rel=0.11)
    for number in range(6):
        fleet.ask(str(number), at=[fleet.home, fleet.host][number % 2])
    assert [work.question for work in fast.jobs + slow.jobs] == ["0", "5"]
    for question in "1234":
        fast.take().answer()
        assert [work.question for work in fast.jobs] == [question]


def test_no_job_is_refused_for_waiting_beside_a_free_slot(new_fleet):
    fleet = new_fleet(coordinator_queue_size=1)
    fast, slow = fast_and_slow(fleet)
    clients = [fleet.ask() for _ in range(3)]
    fleet.wait(0.5)
    assert fast.jobs and slow.jobs and not any(client.error for client in clients)


def test_a_loaded_model_comes_before_a_cold_one_and_that_before_one_that_evicts(fleet):
    workers = {warmth: fleet.worker() for warmth in ("evicts", "cold", "loaded")}
    for warmth, worker in workers.items():
        worker.resize(1, warmth=warmth)
    for warmth in ("loaded", "cold", "evicts"):
        fleet.ask(warmth)
        fleet.wait(31)
    assert all(worker.take().question == warmth for warmth, worker in workers.items())


def test_loading_is_no_part_of_the_rates(fleet):
    worker = fleet.worker()
    worker.resize(1, warmth="cold")
    measure(fleet, worker, 0.02, loading=30)
    assert rates(fleet) == [(None, pytest.approx(50, rel=0.11))]
    worker.resize(1)
    measure(fleet, worker, 0.02, loading=0.1)
    assert rates(fleet)[0][0] == pytest.approx(640)
