"""While a model has no worker that can serve, others answer for it."""

import pytest

from worker.coordinator.service import AffinityKey, JobOptions
from worker.protocol.job import EmbedJob, GenerateJob, Message, Sampling

HI = [Message("user", "Hi")]
MODELS = ("large", "missing", "medium", "small")


@pytest.fixture
def workers(fleet):
    fleet.do(fleet.home.declare, ["large"], {"large": MODELS[1:]})
    return {model: fleet.worker(model=model) for model in ("small", "medium", "large")}


def ask(fleet, job=None):
    return fleet.ask(job=job, model="large", models=MODELS)


def test_the_first_model_that_serves_answers_and_is_named(fleet, workers):
    for model, named in [("large", None), ("medium", "medium"), ("small", "small")]:
        client = ask(fleet)
        workers[model].take().answer()
        assert (client.outcome, client.events[0].fallback) == ("Done", named)
        workers[model].resize(0)


def test_a_busy_model_is_waited_for_until_it_loses_its_worker(fleet, workers):
    begun = ask(fleet)
    workers["large"].take().start().token("One")
    waiting = ask(fleet)
    fleet.wait(5)
    assert not workers["medium"].jobs
    workers["large"].die()
    fleet.wait(0.1)
    workers["medium"].take().answer()
    assert waiting.outcome == "Done"
    fleet.wait(5)
    assert not workers["medium"].jobs and not workers["small"].jobs
    fleet.worker(model="large").take().answer(" two")
    assert begun.outcome == "One two"


def test_a_waiting_request_moves_with_all_its_choices(fleet, workers):
    for worker in workers.values():
        worker.resize(0)
    options = JobOptions(AffinityKey("", False), models=MODELS)
    choices = [fleet.ask(model="large", options=options, is_repeat=n > 0) for n in range(2)]
    workers["small"].resize(1)
    fleet.wait(0.1)
    workers["large"].resize(1)
    workers["small"].take().answer(), workers["small"].take().answer()
    assert [client.events[0].fallback for client in choices] == ["small", "small"]
    assert not any(queue.requests or queue.waiting for queue in fleet.home.queues.values())


def test_a_fallback_that_cannot_do_the_job_is_passed_over(fleet, workers):
    workers["large"].die(), workers["medium"].die()
    fleet.worker(model="medium", lacks={"stop": "is missing"})
    ask(fleet, GenerateJob(HI, stop=["."]))
    assert workers["small"].jobs


@pytest.mark.parametrize("has_started", [False, True])
@pytest.mark.parametrize("code", ["context_length_exceeded", "declined", "cannot_load"])
def test_a_job_that_fallbacks_decline_goes_on_and_in_the_end_waits_for_its_own(
    fleet, workers, code, has_started
):
    workers["large"].resize(0)
    client = ask(fleet)
    for model in ("medium", "small"):
        work = workers[model].take()
        (work.start() if has_started else work).fail(code)
        fleet.wait(0.1)
    fleet.wait(1), fleet.wait(1)
    assert not (client.outcome or workers["medium"].jobs or workers["small"].jobs)
    workers["large"].resize(1)
    workers["large"].take().answer()
    assert (client.outcome, client.events[0].fallback) == ("Done", None)


@pytest.mark.parametrize("how", ["die", "drop"])
def test_a_model_whose_worker_goes_before_any_output_is_left_for_another(fleet, workers, how):
    client = ask(fleet)
    for model in ("large", "medium"):
        getattr(workers[model].take().start().worker, how)()
        fleet.wait(0.1)
    workers["small"].take().start().finish()
    assert (client.outcome, client.events[0].fallback, len(client.events)) == ("", "small", 2)


def test_a_job_waits_for_its_link_if_no_other_model_can_take_it_at_once(fleet, workers):
    workers["large"].die(), workers["medium"].die()
    client, small = ask(fleet), workers["small"]
    work = small.take().start()
    small.drop(), fleet.wait(1), small.reconnect(holding=[work]), fleet.wait(1)
    work.finish()
    assert (client.outcome, small.cancels, small.jobs) == ("", [], [])


@pytest.mark.parametrize("has_fallback", [True, False])
def test_a_model_that_cannot_load_is_one_that_cannot_serve(fleet, workers, has_fallback):
    workers["medium"].die(), workers["small"].resize(int(has_fallback))
    client = ask(fleet)
    workers["large"].take().fail("cannot_load", "out of memory")
    fleet.wait(0.1)
    if has_fallback:
        workers["small"].take().answer()
    assert client.outcome == ("Done" if has_fallback else "unavailable")


@pytest.mark.parametrize(
    "job",
    [
        EmbedJob(["Hi"]),
        GenerateJob(prompt_ids=[1]),
        GenerateJob(HI, render_only=True),
        GenerateJob(HI, sampling=Sampling(logit_bias={1: 1})),
    ],
)
def test_what_depends_on_the_model_itself_never_falls_back(fleet, workers, job):
    assert fleet.home.models_for("large", [GenerateJob(HI)], lambda _: True) == MODELS
    assert fleet.home.models_for("large", [job], lambda _: True) == ()
