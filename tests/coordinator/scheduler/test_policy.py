"""Which job may wait, which goes next, and to which worker."""

import pytest

from worker.coordinator.scheduler.restrictions import PATIENCE_SECONDS
from worker.coordinator.scheduler.router import SHORTLIST
from worker.protocol.features import Features
from worker.protocol.job import Dispatch, GenerateJob, Message, Sampling
from worker.protocol.replay import GRACE_SECONDS

HI = [Message("user", "Hi")]
MIN_P = GenerateJob(HI, sampling=Sampling(min_p=0.1))
TOO_LONG = "context_length_exceeded"


def serve_all(worker):
    """The questions, in the order in which they come."""
    questions = []
    while worker.jobs:
        questions.append(worker.take().answer().question)
    return questions


def under(system, question="Hi"):
    return GenerateJob([Message("system", system * 20_000), Message("user", question)])


def test_a_job_is_refused_only_if_no_worker_can_do_it(fleet):
    plain = fleet.worker(plain=True)
    assert "only plain" in str(fleet.ask(job=MIN_P).error)
    lacking = fleet.worker(lacks={"min_p": "is not supported by TGI"})
    error = fleet.ask(job=MIN_P).error
    assert (error.param, str(error)) == ("min_p", "min_p is not supported by TGI")
    paused, client = fleet.worker(slots=0), fleet.ask(job=MIN_P)
    assert (client.outcome, plain.jobs, lacking.jobs) == (None, [], [])
    paused.resize(1)
    paused.take().answer()
    assert client.outcome == "Done"


@pytest.mark.parametrize("returns", ["at once", "busy", "never"])
@pytest.mark.parametrize("refusal", [TOO_LONG, "invalid_request"])
def test_what_only_a_worker_that_just_left_can_do_waits_for_it(fleet, refusal, returns):
    small = fleet.worker(length=100, lacks={"min_p": "is missing"})
    fleet.worker().die()

    def ask():
        client = fleet.ask(job=None if refusal == TOO_LONG else MIN_P)
        if refusal == TOO_LONG:
            small.take().fail(TOO_LONG)
            fleet.wait(0.1)
        return client

    client = ask()
    fleet.wait(GRACE_SECONDS - 1)
    assert client.outcome is None
    if returns == "never":
        fleet.wait(2)
        assert (client.outcome, ask().outcome) == (refusal, refusal)
        return
    back = fleet.worker(slots=int(returns == "at once"))
    fleet.wait(10)
    back.resize(1)
    back.take().answer()
    assert client.outcome == "Done"


def test_the_wait_for_a_worker_that_left_is_part_of_the_queue_timeout(fleet):
    fleet.worker(lacks={"min_p": "is missing"})
    fleet.worker().die()
    client = fleet.ask(job=MIN_P)
    fleet.worker(slots=0)
    fleet.wait(59)
    assert client.outcome is None
    fleet.wait(2)
    assert client.outcome == "unavailable"


def test_features_follow_the_workers_reports(fleet):
    worker = fleet.worker(lacks={"min_p": "is missing"})
    worker.resize(1, features=Features(50, 60))
    fleet.ask(job=MIN_P)
    [model] = fleet.do(fleet.home.models)
    assert worker.jobs and "min_p" in model.features and model.context_length == 60


def test_a_job_carries_its_requests_id(fleet):
    worker = fleet.worker()
    fleet.ask(request_id="r-1")
    assert worker.take().job.dispatch == Dispatch(trace_id="r-1")


def test_a_long_prompt_moves_to_a_larger_worker_and_skips_the_small(fleet):
    small, twin = (fleet.worker(length=100) for _ in range(2))
    large = fleet.worker(length=1000)
    client = fleet.ask()
    assert small.take().fail(TOO_LONG, "over 100").job.dispatch.may_decline
    assert not large.take().fail(TOO_LONG, "over 1000").job.dispatch.may_decline
    fleet.wait(0.1)
    assert (client.outcome, str(client.error), twin.jobs) == (TOO_LONG, "over 1000", [])


def test_a_prompt_is_cut_after_all_if_the_larger_worker_pauses(fleet):
    large = fleet.worker(length=1000)
    fleet.ask()
    small, client = fleet.worker(length=100), fleet.ask()
    small.take().fail(TOO_LONG)
    assert not small.jobs
    large.resize(0)
    assert not small.take().start(truncated=True).token("Cut").finish().job.dispatch.may_decline
    assert client.outcome == "Cut"


def test_a_declined_job_is_offered_once_to_each_kind(fleet):
    first, twin, unlike = fleet.worker(), fleet.worker(), fleet.worker(lacks={"echo": "is missing"})
    client = fleet.ask()
    for worker in (first, unlike):
        worker.take().fail("declined", "no such token", param="logit_bias")
    fleet.wait(0.1)
    assert (client.outcome, client.error.param, twin.jobs) == ("invalid_request", "logit_bias", [])


def test_a_job_waits_for_a_worker_that_has_not_failed_it_but_not_for_ever(fleet):
    good = fleet.worker()
    fleet.ask()
    bad, first = fleet.worker(), fleet.ask()
    bad.take().fail()
    fleet.wait(PATIENCE_SECONDS - 1)
    good.take().answer()
    assert not bad.jobs and good.jobs
    second = fleet.ask()
    bad.take().fail()
    fleet.wait(PATIENCE_SECONDS + 1)
    bad.take().answer(), good.take().answer()
    assert (first.outcome, second.outcome) == ("Done", "Done")


def test_the_order_is_by_priority_then_in_turn_among_keys(fleet):
    worker = fleet.worker(slots=0)
    fleet.ask("low", key_name="c", priority="low")
    for number in range(3):
        fleet.ask(f"a{number}", key_name="a")
    for number in range(2):
        fleet.ask(f"b{number}", key_name="b", at=fleet.host)
    fleet.ask("high", key_name="d", priority="high")
    worker.resize(1)
    assert serve_all(worker) == ["high", "a0", "b0", "a1", "b1", "a2", "low"]


def test_beside_a_saturating_key_a_chat_gets_the_next_free_slot(fleet):
    worker = fleet.worker(slots=4)
    for _ in range(30):
        fleet.ask("flood", key_name="batch")
    for _ in range(3):
        fleet.ask("chat", key_name="chat", at=fleet.host)
        worker.take().answer()
        assert worker.jobs.pop().answer().question == "chat"


def test_an_interrupted_answer_goes_before_every_priority(fleet):
    first = fleet.worker()
    fleet.ask("begun", priority="low")
    first.take().start().token("x")
    fleet.ask("high", priority="high")
    first.die()
    assert serve_all(fleet.worker()) == ["begun", "high"]


@pytest.mark.parametrize("other", [{"key_name": "b"}, {"key_name": "a", "priority": "high"}])
def test_one_key_cannot_fill_the_queue_for_the_others(new_fleet, other):
    fleet = new_fleet(coordinator_queue_size=4)
    fleet.worker(slots=0)
    flood = [fleet.ask(key_name="a") for _ in range(5)]
    fleet.wait(1)
    others = [fleet.ask(**other, at=fleet.host) for _ in range(3)]
    fleet.wait(1)
    assert [client.outcome for client in flood] == [None] * 4 + ["queue_full"]
    assert [client.outcome for client in others] == [None, None, "queue_full"]


def test_max_running_spans_models_and_coordinators(fleet):
    worker, second = fleet.worker(slots=9), fleet.worker(slots=9, model="second")
    capped = {"key_name": "a", "max_running": 2}
    for at in (fleet.home, fleet.host, fleet.home):
        fleet.ask("capped", at=at, **capped)
    fleet.wait(1)
    fleet.ask("free", key_name="b")
    assert [work.question for work in worker.jobs] == ["capped", "capped", "free"]
    worker.take().answer()
    fleet.ask(model="second", at=fleet.host, **capped)
    fleet.wait(1)
    assert (len(worker.jobs), second.jobs) == (3, [])
    worker.take().answer()
    fleet.wait(0.1)
    assert second.jobs


def test_a_prompt_goes_where_its_start_is_cached_until_that_is_crowded(fleet):
    workers = [fleet.worker(slots=10) for _ in range(3)]
    fleet.ask(job=under("a")), fleet.ask(job=under("b"))
    for number in range(3):
        fleet.ask(job=under("b", str(number)))
    assert [len(worker.jobs) for worker in workers] == [1, 4, 0]
    fleet.ask(job=under("b"))
    assert workers[2].jobs


def test_coordinators_share_what_they_know_of_prefixes(fleet):
    workers = [fleet.worker(slots=10) for _ in range(3)]
    fleet.ask(job=under("a"))
    fleet.ask(job=under("a", "Another question"), at=fleet.host)
    assert [len(worker.jobs) for worker in workers] == [2, 0, 0]


def test_a_large_fleet_is_filled_evenly_and_still_finds_a_cache(fleet):
    workers = [fleet.worker(slots=10) for _ in range(3 * SHORTLIST)]
    for _ in workers[1:]:
        fleet.ask()
    fleet.ask(job=under("a")), fleet.ask(job=under("a"))
    assert [len(worker.jobs) for worker in workers] == [1] * len(workers[1:]) + [2]
