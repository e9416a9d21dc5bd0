import json
from types import SimpleNamespace

import gevent
import pytest

from tests.support.daemon import work
from tests.support.engine import CUT, DOWN, END, FakeServer, Rig, crash, hang, swap, tiny_model
from worker.daemon import open_assistant
from worker.daemon.open_assistant import RETRY_SECONDS, to_job
from worker.engine.attempt.pipeline import JobStats
from worker.engine.dialects.dialect import Chunk
from worker.engine.failures import Kind, ServerError, SilenceError
from worker.protocol import to_worker
from worker.protocol.job import MAX_DEATHS, MAX_TRIES, JobError


def parsed(frame):
    return to_worker.parse(json.dumps({"id": "a"} | frame).encode())


def job_of(frame):
    job = to_job(parsed(frame))
    job.validate()
    return job


def test_profile_and_instructions_join_the_system_prompt():
    texts = {"system_prompt": "Rules", "user_profile": "Baker", "user_response_instructions": "Tea"}
    assert job_of(work("Hi", **texts)).messages[0].content == (
        "Rules\n\nAbout the user (use this only where it is relevant):\nBaker\n\n"
        "How the user wants to be answered:\nTea"
    )


def test_an_answer_that_never_finished_is_left_out():
    assert [m.content for m in job_of(work("One", None, "Two")).messages] == ["One", "Two"]


def test_lone_surrogates_are_replaced():
    assert job_of(work("a\ud800b 🙂")).messages[0].content == "a\ufffdb 🙂"


def test_without_do_sample_it_is_greedy():
    assert (
        job_of(work("Hi", do_sample=False, sampling={"temperature": 2})).sampling.temperature == 0
    )


@pytest.mark.parametrize(
    "name, value",
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", float("inf")),
        ("top_p", 7),
        ("top_k", -2),
        ("typical_p", 0),
        ("repetition_penalty", 0),
        ("max_new_tokens", -5),
    ],
)
def test_an_impossible_value_is_refused_by_name(name, value):
    with pytest.raises(JobError, match=f"^{name} must be"):
        job_of(work("Hi", sampling={name: value}))


def test_an_empty_thread_is_refused():
    with pytest.raises(JobError, match="messages"):
        job_of(work(system_prompt="Rules"))


class Retrier:
    """The retry loop on fake servers. Its pauses take no real time."""

    def __init__(self, model, *servers):
        self.rig, self.stats, self.sleeps = Rig(model, *servers), JobStats(), []
        self.meanwhile = lambda: None

    def sleep(self, seconds):
        self.sleeps.append(seconds)
        self.meanwhile()

    def answer(self, question="Hi", max_new_tokens=50):
        frame = parsed(work(question, sampling={"max_new_tokens": max_new_tokens}))
        *tokens, last = open_assistant.answer(frame, self.rig.pipeline, self.stats)
        assert "".join(token.text for token in tokens) == last.text
        return last.text

    def failure(self):
        with pytest.raises(JobError) as failed:
            self.answer()
        return failed.value


@pytest.fixture
def retrier(monkeypatch):
    def on(*servers):
        made = Retrier(tiny_model(monkeypatch, model_prompt_format="oasst"), *servers)
        monkeypatch.setattr(open_assistant, "gevent", SimpleNamespace(sleep=made.sleep))
        monkeypatch.setattr(open_assistant, "monotonic", lambda: sum(made.sleeps))
        return made

    return on


def test_a_failure_before_any_output_is_retried_with_the_same_request(retrier):
    loop = retrier(server := FakeServer([CUT], [CUT], [" one", END]))
    assert loop.answer() == "one"
    assert server.requests == [server.requests[0]] * 3
    assert (loop.stats.retries, loop.stats.continuations) == (2, 0)
    first, second = loop.sleeps
    assert 0.1 <= first <= 0.2 <= second <= 0.4


def test_an_interrupted_answer_goes_on_from_its_output_with_the_tokens_that_are_left(retrier):
    loop = retrier(server := FakeServer([" one", " two", CUT], [" three", END]))
    assert (loop.answer(), loop.stats.completion_tokens) == ("one two three", 3)
    first, second = server.requests
    assert (second.text, second.sampling.max_new_tokens) == (first.text + " one two", 48)
    assert second.ids[:-2] == first.ids
    assert (loop.stats.retries, loop.stats.continuations) == (0, 1)


@pytest.mark.parametrize("kind", [Kind.TRANSIENT, Kind.FATAL, Kind.UNREACHABLE])
def test_the_next_attempt_goes_to_another_server(retrier, kind):
    bad, good = FakeServer([" one", ServerError(kind, "no")]), FakeServer([" two", END])
    assert retrier(bad, good).answer() == "one two"
    assert (len(bad.requests), len(good.requests)) == (1, 1)


@pytest.mark.parametrize(
    "error, code, attempts",
    [
        (ServerError(Kind.REFUSAL, "odd"), "refused", 1),
        (SilenceError(7), "silent", 1),
        (DOWN, "returned", 1),
        (CUT, "server_error", MAX_TRIES),
        (ServerError(Kind.OVERLOAD, "busy", retry_after=4), "server_error", 3),  # At 0, 4, 8 s.
        (ServerError(Kind.OVERLOAD, "busy", retry_after=60), "server_error", 1),
    ],
)
def test_when_it_gives_up(retrier, error, code, attempts):
    failure = retrier(server := FakeServer([error])).failure()
    assert (failure.code, len(server.requests)) == (code, attempts)
    assert error.summary in failure.cause


def test_a_begun_answer_waits_for_its_server_to_return_but_not_for_ever(retrier):
    loop = retrier(FakeServer([" one", crash]))
    assert loop.failure().code == "server_error"
    assert RETRY_SECONDS - 1 < sum(loop.sleeps) <= RETRY_SECONDS


def test_an_answer_that_advances_survives_any_number_of_cuts_and_deaths(retrier):
    assert retrier(FakeServer([" one", CUT])).answer(max_new_tokens=200) == "one" + " one" * 199
    doomed = [FakeServer([" one", crash]) for _ in range(5)]
    assert retrier(*doomed, FakeServer([END])).answer() == "one" + " one" * 4


@pytest.mark.parametrize("death", [crash, hang])
def test_a_request_that_kills_servers_is_stopped(retrier, death):
    servers = [FakeServer([death]) for _ in range(6)]
    assert "3 servers died" in retrier(*servers).failure().cause
    assert sum(len(server.requests) for server in servers) == MAX_DEATHS


def test_servers_that_were_dead_before_a_request_came_do_not_stop_it(retrier):
    sick = [FakeServer([CUT]) for _ in range(4)]
    loop = retrier(*sick, FakeServer([" one", END]))
    for server in sick:
        server.trial_script = [CUT]
    assert loop.answer() == "one"
    assert sum(len(server.requests) for server in sick) == 1


def test_no_answer_comes_half_from_each_model(retrier):
    loop = retrier(server := FakeServer([" one", CUT], [" two", END]))
    loop.meanwhile = lambda: swap(server)
    assert "other.gguf" in loop.failure().cause and len(server.requests) == 1


@pytest.mark.parametrize("order", [("poison", "innocent"), ("innocent", "poison")])
def test_a_bystander_survives_a_request_that_keeps_killing_its_server(retrier, order):
    """The health route always answers. The engine restarts once it has failed a trial."""
    server, crashes, dead = FakeServer(), [], set()

    def stream(request, name):
        gevent.sleep(0.005)
        if "poison" in request.text and not dead:
            crashes.append(request)
            dead.add(server)
        gevent.sleep(0.005)
        if dead:
            if "Hello." in request.text:
                dead.clear()
            raise CUT
        yield from [Chunk(" one", tokens=1), END]

    def ask(prompt):
        try:
            return loop.answer(prompt)
        except JobError as error:
            return error.code

    server.stream = stream
    loop = retrier(server)
    loop.meanwhile = lambda: loop.rig.pool.check(loop.rig.pool.deployments[0])
    asked = {prompt: gevent.spawn(ask, prompt) for prompt in order}
    assert (asked["innocent"].get(), asked["poison"].get()) == ("one", "server_died")
    assert len(crashes) == MAX_DEATHS
