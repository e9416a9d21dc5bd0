"""One name is one model, and so is one response."""

import pytest
from msgspec.structs import replace

from worker.coordinator.service import AffinityKey, JobOptions
from worker.protocol.fingerprint import Fingerprint
from worker.protocol.job import EmbedJob

A, B = Fingerprint(hub_name="org/model-a"), Fingerprint(hub_name="org/model-b")


def states(fleet, at=None):
    [model] = fleet.do((at or fleet.home).status).models
    return {worker.name: (worker.state, worker.reason) for worker in model.workers}


def test_a_later_worker_with_other_weights_is_kept_out_until_the_first_is_gone(fleet):
    first = fleet.worker("first", fingerprint=A)
    stranger = fleet.worker("stranger", fingerprint=B, at=fleet.home)
    quantized = fleet.worker("quantized", fingerprint=Fingerprint(hub_name="else/model-a-AWQ"))
    clients = [fleet.ask() for _ in range(3)]
    assert [len(each.jobs) for each in (first, stranger, quantized)] == [1, 0, 1]
    for coordinator in (fleet.home, fleet.host):
        state, reason = states(fleet, coordinator)["stranger"]
        assert state == "paused" and "/model-a" in reason and "org/model-b" in reason

    for worker in (first, quantized, first):
        worker.take().answer()
    assert [client.outcome for client in clients] == ["Done"] * 3
    first.die()
    assert states(fleet)["stranger"][0] == "paused"
    quantized.die()
    assert states(fleet)["stranger"] == ("serving", None)
    client = fleet.ask()
    stranger.take().answer("Hola")
    assert client.outcome == "Hola"


def test_a_worker_without_evidence_lets_no_stranger_in(fleet):
    for name, fingerprint in [("silent", Fingerprint()), ("a", A), ("b", B)]:
        fleet.worker(name, fingerprint=fingerprint)
    assert [name for name, (state, _) in states(fleet).items() if state == "paused"] == ["b"]


def test_a_broken_link_does_not_give_the_name_away(fleet):
    first = fleet.worker("first", fingerprint=A)
    fleet.worker("stranger", fingerprint=B)
    first.die()
    fleet.worker("first", fingerprint=A)
    assert (states(fleet)["first"][0], states(fleet)["stranger"][0]) == ("serving", "paused")


def test_an_answer_waits_for_its_own_model_when_its_worker_is_gone(fleet):
    first, stranger = fleet.worker("first", fingerprint=A), fleet.worker("b", fingerprint=B)
    client = fleet.ask()
    first.take().start().token("one")
    first.die()
    fleet.wait(6)
    assert not stranger.jobs
    stranger.die()
    fleet.worker("second", fingerprint=A).take().answer(" two")
    assert client.outcome == "one two"


def load(work, fingerprint):
    """A cold model shows what it is, and then starts its job."""
    work.worker.resize(1, features=replace(work.worker.info.features, fingerprint=fingerprint))
    return work.start()


@pytest.mark.parametrize("is_first_cold", [False, True])
def test_an_answer_does_not_go_on_with_a_cold_model_that_proves_another(fleet, is_first_cold):
    first = fleet.worker("first", fingerprint=Fingerprint() if is_first_cold else A)
    client, cold = fleet.ask(), fleet.worker("cold")
    load(first.take(), A).token("one").worker.die()
    load(cold.take(), B).token(" dos").finish()
    assert (client.text, client.outcome) == ("one", None)


def test_a_cold_model_that_proves_a_stranger_answers_nothing_though_it_joined_first(fleet):
    (cold := fleet.worker("cold")).resize(0)
    first, _ = fleet.worker("first", fingerprint=A), fleet.ask()
    cold.resize(1)
    client = fleet.ask()
    load(cold.take(), B).token("uno").finish()
    first.take().answer(), first.take().answer("one")
    assert client.outcome == "one"


def test_a_job_without_output_may_move_to_the_new_model(fleet):
    first, stranger = fleet.worker("first", fingerprint=A), fleet.worker("b", fingerprint=B)
    client = fleet.ask()
    first.die()
    fleet.wait(6)
    stranger.take().answer("uno")
    assert client.outcome == "uno"


@pytest.mark.parametrize("task", ["generate", "embed"])
def test_the_jobs_of_one_request_get_one_model(fleet, task):
    first = fleet.worker("first", fingerprint=A, task=task)
    stranger = fleet.worker("stranger", fingerprint=B, task=task)
    if task == "embed":
        options, job = JobOptions(AffinityKey("", False)), EmbedJob(["a"])
        clients = [fleet.ask(job=job, options=options) for _ in range(2)]
        first.take().start().finish(embeddings=[b"1234"])
    else:
        clients = fleet.ask_for_choices(2)
        first.take().answer()
    first.die()
    fleet.wait(600)
    assert not stranger.jobs and clients[1].outcome == "unavailable"


def test_a_worker_that_is_out_claims_no_features(fleet):
    fleet.worker("out", is_out=True)
    assert fleet.do(fleet.home.models) == []
    fleet.worker("embedder", task="embed")
    assert fleet.ask().outcome == "invalid_request"
