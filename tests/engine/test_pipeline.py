"""Retries, fail-over and continuation, with no process, socket or real time."""

import dataclasses

import pytest

from tests.support.vocabularies import llama_like
from worker.engine import failures
from worker.engine.dialects import llamacpp
from worker.engine.dialects.dialect import Chunk, ServerInfo
from worker.engine.failures import Kind, ServerError
from worker.engine.model import files
from worker.engine.model.model import Model, ModelOptions
from worker.engine.pipeline import JobStats, Pipeline
from worker.engine.replicas import ReplicaPool
from worker.protocol.job import Job, JobError, Resume, Sampling
from worker.protocol.limits import Limit
from worker.protocol.to_coordinator import Token

END = Chunk(finish="eos_token")
CUT = failures.broken("cut")


class FakeClock:
    def __init__(self):
        self.sleeps = []

    def monotonic(self):
        return 100 + sum(self.sleeps)

    def sleep(self, seconds):
        self.sleeps.append(seconds)


class FakeServer:
    """Plays one script for each request, and the last one from then on. A string is one token."""

    url = "fake"
    dialect = dataclasses.replace(llamacpp.DIALECT, name="fake")
    info = ServerInfo()

    def __init__(self, *scripts):
        self.scripts, self.requests, self.open_streams = scripts, [], 0

    def identify(self):
        pass

    def stream(self, request, model):
        script = self.scripts[min(len(self.requests), len(self.scripts) - 1)]
        self.requests.append(request)
        self.open_streams += 1
        try:
            for step in script:
                if isinstance(step, Exception):
                    raise step
                yield Chunk(step, tokens=1) if isinstance(step, str) else step
        finally:
            self.open_streams -= 1


class Rig:
    def __init__(self, model, *servers):
        self.pool, self.clock, self.stats = ReplicaPool(servers, slots=4), FakeClock(), JobStats()
        for replica in self.pool.replicas:
            self.pool.check(replica)
        self.pipeline = Pipeline(model, self.pool, clock=self.clock)

    def frames(self, max_new_tokens=50, **fields):
        job = Job(prompt="Hello", sampling=Sampling(max_new_tokens=max_new_tokens), **fields)
        return self.pipeline.run("id", job, self.stats)

    def answer(self, **fields):
        *frames, last = self.frames(**fields)
        assert "".join(frame.text for frame in frames if isinstance(frame, Token)) == last.text
        return last

    def failure(self, **fields):
        with pytest.raises(JobError) as failed:
            self.answer(**fields)
        return failed.value


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(files, "load", lambda *_: files.ModelFiles(llama_like()))
    return Model(ModelOptions(), "tiny")


def test_a_failure_before_any_output_is_retried_with_the_same_request(model):
    server = FakeServer([CUT], [CUT], [" one", END])
    rig = Rig(model, server)
    assert rig.answer().text == " one"
    assert server.requests == [server.requests[0]] * 3
    assert (rig.stats.retries, rig.stats.continuations) == (2, 0)
    first, second = rig.clock.sleeps
    assert 0.1 <= first <= 0.2 <= second <= 0.4


def test_an_interrupted_answer_goes_on_from_its_output_with_the_tokens_that_are_left(model):
    server = FakeServer([" one", " two", CUT], [" three", END])
    rig = Rig(model, server)
    last = rig.answer()
    assert (last.text, last.usage.completion_tokens) == (" one two three", 3)
    first, second = server.requests
    assert (second.text, second.sampling.max_new_tokens) == (first.text + " one two", 48)
    assert second.ids[:-2] == first.ids
    assert (rig.stats.retries, rig.stats.continuations) == (0, 1)


def test_a_stop_may_span_the_seam(model):
    last = Rig(model, FakeServer([" one", " ST", CUT], ["OP", " two", END])).answer(stop=["STOP"])
    assert (last.text, last.finish_reason) == (" one ", "stop_sequence")


def test_an_answer_that_is_cut_after_its_last_token_is_not_asked_for_again(model):
    server = FakeServer([" one", " two", CUT])
    last = Rig(model, server).answer(max_new_tokens=2)
    assert (last.text, last.finish_reason, len(server.requests)) == (" one two", "length", 1)


def test_a_handed_over_answer_sends_and_counts_only_what_is_new(model):
    server = FakeServer([" three", END])
    rig = Rig(model, server)
    last = rig.answer(resume=Resume(" one two", 2))
    assert server.requests[0].text.endswith("Hello one two")
    assert (last.text, last.usage.completion_tokens) == (" three", 3)
    assert rig.stats.completion_tokens == 1


@pytest.mark.parametrize("kind", [Kind.TRANSIENT, Kind.FATAL, Kind.UNREACHABLE])
def test_the_next_attempt_goes_to_another_replica(model, kind):
    bad, good = FakeServer([" one", ServerError(kind, "no")]), FakeServer([" two", END])
    assert Rig(model, bad, good).answer().text == " one two"
    assert (len(bad.requests), len(good.requests)) == (1, 1)


@pytest.mark.parametrize(
    "script, code, attempts",
    [
        ([ServerError(Kind.REFUSAL, "odd")], "invalid_request", 1),
        ([ServerError(Kind.FATAL, "wrong key")], "unavailable", 1),
        ([ServerError(Kind.UNREACHABLE, "refused")], "returned", 1),
        ([CUT], "unavailable", 1 + failures.MAX_RETRIES),
        ([" one", CUT], "unavailable", 1 + failures.MAX_CONTINUATIONS),
        ([ServerError(Kind.OVERLOAD, "busy", retry_after=4)], "unavailable", 3),  # At 0, 4, 8 s.
    ],
)
def test_when_it_gives_up(model, script, code, attempts):
    server = FakeServer(script)
    assert Rig(model, server).failure().code == code
    assert len(server.requests) == attempts


def test_a_begun_answer_waits_for_its_server_to_return_but_not_for_ever(model):
    rig = Rig(model, FakeServer([" one", CUT], [ServerError(Kind.UNREACHABLE, "refused")]))
    assert rig.failure().code == "unavailable"
    assert failures.RETRY_SECONDS - 1 < sum(rig.clock.sleeps) <= failures.RETRY_SECONDS


def test_constrained_output_is_not_continued(model):
    error = Rig(model, FakeServer(["{", CUT])).failure(json_schema={"type": "object"})
    assert error.code == "failed" and "constrained" in str(error)


def test_an_answer_is_not_continued_past_the_servers_input_limit(model):
    server = FakeServer([" one", " two", " three", CUT])
    server.info = ServerInfo(limit=Limit(total=100, input=4))
    assert "input limit of 4" in str(Rig(model, server).failure())


def test_one_request_lowers_a_replicas_slots_only_once(model):
    busy = [ServerError(Kind.OVERLOAD, "busy")]
    rig = Rig(model, FakeServer(busy, busy, [" one", END]))
    rig.pool.replicas[0].busy = 2
    rig.clock.sleep = lambda _: setattr(rig.pool.replicas[0], "busy", 1)
    assert rig.answer().text == " one"
    assert rig.pool.capacity == 2


def test_closing_the_frames_ends_the_stream_and_frees_the_slot(model):
    server = FakeServer([" one", " two", END])
    rig = Rig(model, server)
    frames = rig.frames()
    next(frame for frame in frames if isinstance(frame, Token))
    assert (server.open_streams, rig.pool.replicas[0].busy) == (1, 1)
    frames.close()
    assert (server.open_streams, rig.pool.replicas[0].busy) == (0, 0)
