"""The service around the queues: models, embeddings, drains and the status."""

import itertools

import pytest

from worker.coordinator.scheduler.fleet_log import MAX_ENTRIES
from worker.coordinator.scheduler.scheduler import MAX_MODELS
from worker.coordinator.service import AffinityKey, FailedRequest, JobOptions, header_safe
from worker.coordinator.workers.connected_worker import MAX_NAME_LENGTH, readable_name
from worker.protocol.job import EmbedJob


def workers_of(fleet):
    return fleet.do(fleet.home.status).models[0].workers


def outcome_for(fleet, model):
    client = fleet.ask(model=model)
    fleet.wait(1), fleet.wait(61)
    return client.outcome


def test_a_declared_model_is_unavailable_and_never_unknown(fleet):
    fleet.do(fleet.home.declare, ["away"])
    assert [outcome_for(fleet, model) for model in ("away", "typo")] == ["unavailable"] * 2
    fleet.worker()
    assert outcome_for(fleet, "typo") == "model_not_found"
    assert outcome_for(fleet, "away") == "unavailable"
    fleet.do(fleet.home.declare, [])
    assert outcome_for(fleet, "away") == "model_not_found"


def test_workers_can_make_only_so_many_models_known(fleet):
    workers = [fleet.worker(model=str(number)) for number in range(MAX_MODELS)]
    assert fleet.host.make_room_for("0") and not fleet.host.make_room_for("more")
    workers[7].die()
    assert fleet.host.make_room_for("more") and not fleet.host.knows("7")


def test_a_long_list_of_embeddings_takes_one_place_and_outlasts_the_queue_timeout(new_fleet):
    fleet = new_fleet(coordinator_queue_size=2)
    worker, options = fleet.worker(slots=2, task="embed"), JobOptions(AffinityKey("", False))
    jobs = [EmbedJob([str(number)]) for number in range(20)]
    clients = [fleet.ask(job=job, options=options) for job in jobs]
    small = fleet.ask(job=EmbedJob(["small"]))
    order = []
    worker.die()
    worker = fleet.worker(slots=2, task="embed")
    while worker.jobs:
        fleet.wait(10)
        order += (work := worker.take()).job.inputs
        work.start().finish(embeddings=[order[-1].encode()])
    assert [client.events[-1].embeddings for client in clients] == [[b"%d" % n] for n in range(20)]
    assert small.outcome == "" and order.index("small") < 5


def test_missing_vectors_are_an_error(fleet):
    worker, client = fleet.worker(task="embed"), fleet.ask(job=EmbedJob(["a", "b"]))
    for _ in range(2):
        worker.take().start().finish(embeddings=[b"1234"])
        fleet.wait(1)
    assert client.outcome == "generation_failed"
    assert "/v1/embeddings" in str(fleet.ask().error)


def test_a_worker_is_drained_by_the_name_that_it_was_given(fleet):
    worker = fleet.worker("gpu 1")
    assert fleet.do(fleet.home.set_drained, "gpu 1", True)
    fleet.ask()
    assert not worker.jobs


def test_a_drained_worker_finishes_its_jobs_and_stays_out_when_it_reconnects(fleet):
    worker, running = fleet.worker("gpu-é", slots=2), fleet.ask()
    assert not fleet.do(fleet.home.set_drained, "typo", True)
    assert fleet.do(fleet.home.set_drained, "gpu-é", True)
    waiting = fleet.ask()
    [status] = workers_of(fleet)
    assert (status.state, status.is_drained, status.running, status.slots) == (
        "draining",
        True,
        1,
        1,
    )
    worker.take().answer().worker.die()
    back = fleet.worker("gpu-é")
    assert (running.outcome, worker.jobs, back.jobs) == ("Done", [], [])
    assert fleet.do(fleet.host.set_drained, "gpu-é", False)
    back.take().answer()
    assert waiting.outcome == "Done"


def test_the_status_says_why_a_worker_is_paused(fleet):
    fleet.worker().resize(0, reason="the safety server is down" + " " * 10**6)
    [status] = workers_of(fleet)
    assert (status.state, status.reason.strip()) == ("paused", "the safety server is down")
    assert len(status.reason) < 1000


def test_one_keys_failures_do_not_push_out_anothers(fleet):
    for time, key_name in enumerate(["quiet", *["noisy"] * 2 * MAX_ENTRIES]):
        failure = FailedRequest(time, "id", key_name, "m", None, "unavailable", "No worker.")
        fleet.do(fleet.host.report_failure, failure)
    times = [failure.time for failure in fleet.do(fleet.home.status).failures]
    assert times == [*range(2 * MAX_ENTRIES, MAX_ENTRIES, -1), 0]


def test_the_caller_hears_each_worker_and_each_wait(fleet):
    first, heard = fleet.worker("first"), []
    fleet.ask(on_placed=heard.append)
    first.die()
    fleet.worker("second")
    assert [name for name, _ in itertools.groupby(heard)] == ["first", None, "second"]


def test_the_caller_hears_that_it_waits_for_a_link(fleet):
    worker, heard = fleet.worker("gpu"), []
    fleet.ask(on_placed=heard.append)
    work = worker.take().start()
    worker.drop()
    assert heard == ["gpu", None]
    worker.reconnect(holding=[work])
    assert heard == ["gpu", None, "gpu"]


@pytest.mark.parametrize(
    "names", [("机器一", "机器二"), ("a\r\nb", "a b c"), ("x" * 500 + "1", "x" * 500 + "2")]
)
def test_names_stay_distinct_and_their_headers_safe(names):
    shown = [readable_name(name) for name in names]
    headers = {header_safe(name) for name in shown}
    assert len(headers) == 2 and all("!" <= c <= "~" for header in headers for c in header)
    assert all(name.isprintable() and len(name) <= MAX_NAME_LENGTH for name in shown)
