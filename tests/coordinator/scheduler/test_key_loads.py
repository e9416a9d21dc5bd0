"""The totals behind `max_running`. Its cost is counted in calls."""

from worker.coordinator.scheduler.model_queue import ModelQueue

CAPPED = {"key_name": "a", "max_running": 1}


def test_a_capped_key_touches_only_the_queues_where_it_waits(fleet, monkeypatch):
    def spy_on(name):
        method = getattr(ModelQueue, name)

        def spy(queue, *arguments):
            touched.add(queue.model)
            return method(queue, *arguments)

        monkeypatch.setattr(ModelQueue, name, spy)

    touched = set()
    fleet.do(fleet.home.declare, ["idle"])
    worker = fleet.worker(slots=9)
    spy_on("_share_of")
    if fleet.home is fleet.host:  # A peer's news may concern any queue.
        spy_on("_dispatch")
    clients = [fleet.ask(**CAPPED) for _ in range(3)]
    fleet.wait(1)
    for _ in clients:
        assert len(worker.jobs) == 1
        worker.take().answer("Done")
    assert [client.outcome for client in clients] == ["Done"] * 3
    assert touched == {"m"}


def test_a_lost_peers_jobs_stop_counting(fleet):
    worker = fleet.worker(slots=9)
    first = fleet.ask("first", **CAPPED)
    fleet.wait(1)
    fleet.ask("second", at=fleet.host, **CAPPED)
    fleet.wait(1)
    assert [work.question for work in worker.jobs] == ["first"]
    if fleet.home is fleet.host:
        fleet.do(first.task.cancel)
    fleet.part()
    assert [work.question for work in worker.jobs] == ["first", "second"]
