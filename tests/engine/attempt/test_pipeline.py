"""One attempt at a job: the code and cause that it ends with, and what it does to its server."""

import dataclasses

import gevent
import pytest

from tests.support import templates
from tests.support.engine import CUT, DOWN, END, FakeServer, Rig, crash, hang, swap, tiny_model
from worker.engine import failures
from worker.engine.attempt.pipeline import JobStats
from worker.engine.dialects.dialect import Chunk, ServerInfo
from worker.engine.failures import Kind, ServerError
from worker.engine.servers import pool as pools
from worker.engine.servers.pool import Claim
from worker.protocol.fingerprint import Fingerprint
from worker.protocol.job import Dispatch, GenerateJob, JobError, Message, Resume, Sampling
from worker.protocol.limits import Limit
from worker.protocol.to_coordinator import Progress, Token
from worker.runtime import golden

QUOTE = "you said: private words"
RETRY = Dispatch("trace", is_retry=True)


@pytest.fixture
def model(monkeypatch):
    return tiny_model(monkeypatch, model_prompt_format="oasst")


def fails(kind, summary="HTTP 500", words=QUOTE):
    return [ServerError(kind, summary, words)]


def goes_down_with(words):
    def go_down(server):
        server.health_error = ServerError(Kind.LOADING, "HTTP 503", words)
        raise server.health_error

    return [go_down]


@pytest.mark.parametrize(
    "script, code, cause, stays_in",
    [
        (fails(Kind.REFUSAL, "HTTP 400"), "refused", "refused the request: HTTP 400", True),
        (
            fails(Kind.REFUSAL, "HTTP 400", f"{QUOTE}, over the context length"),
            "context_length_exceeded",
            "refused the request as too long: HTTP 400",
            True,
        ),
        (fails(Kind.TRANSIENT), "server_error", "failed: HTTP 500", True),
        (fails(Kind.FATAL, "HTTP 401"), "server_error", "failed: HTTP 401", True),
        (fails(Kind.OVERLOAD, "HTTP 429"), "server_error", "failed: HTTP 429", True),
        (fails(Kind.OUT_OF_MEMORY), "server_error", "failed: HTTP 500", True),
        ([CUT], "server_error", "failed: cut", True),
        ([" one", CUT], "server_error", "failed: cut", True),
        ([failures.SilenceError(7)], "silent", "in 7 s (FIRST_TOKEN_TIMEOUT)", True),
        ([crash], "server_died", "failed: cut", False),
        ([" one", crash], "server_died", "failed: cut", False),
        ([hang], "server_died", "in 1 s (FIRST_TOKEN_TIMEOUT)", False),
        (goes_down_with("no healthy upstream"), "server_died", "failed: HTTP 503", False),
        (goes_down_with("Loading model"), "returned", "failed: HTTP 503", False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failure_ends_the_one_attempt_with_its_code_and_cause(
    model, script, code, cause, stays_in
):
    server = FakeServer(script)
    rig = Rig(model, server)
    error = rig.failure()
    assert (error.code, len(server.requests), bool(rig.pool.healthy)) == (code, 1, stays_in)
    assert error.cause.startswith("the generation server") and error.cause.endswith(cause)
    assert "private" not in error.cause + rig.pool.problem


def test_only_the_client_gets_the_servers_words_and_the_coordinator_gets_its_delay(model):
    error = Rig(model, FakeServer([ServerError(Kind.OVERLOAD, "HTTP 429", QUOTE, 4)])).failure()
    assert QUOTE in str(error) and error.retry_after == 4


def test_a_job_that_reached_no_server_is_returned_with_the_reason(model):
    server = FakeServer([DOWN])
    rig = Rig(model, server)
    server.health_error = DOWN
    first, second = rig.failure(), rig.failure()
    assert (first.code, second.code, len(server.requests)) == ("returned", "returned", 1)
    assert "no server is available: refused" in second.cause


def test_an_answer_that_has_begun_is_never_returned_as_untouched(model):
    """Some take several requests, and the server may be gone between two."""
    assert Rig(model, FakeServer([" one", DOWN])).failure().code == "server_error"


def test_a_crash_that_only_the_server_itself_reports_is_a_death(model):
    words = "llama runner process has terminated: exit status 2"
    assert (
        Rig(model, FakeServer(fails(Kind.TRANSIENT, words=words))).failure().code == "server_died"
    )


def test_silence_stands_only_once_every_server_has_had_the_job(model):
    servers = [FakeServer([failures.SilenceError(7)]) for _ in range(2)]
    rig = Rig(model, *servers)
    codes = [rig.failure(dispatch=each).code for each in (Dispatch("trace"), RETRY)]
    assert codes == ["server_error", "silent"]
    assert [len(server.requests) for server in servers] == [1, 1]


@pytest.mark.parametrize("has_restarted", [False, True])
def test_a_prompt_that_silenced_a_server_is_read_again_only_after_a_restart(model, has_restarted):
    """Its trial may only have waited behind that prompt."""
    server = FakeServer([hang], [" fine", END])
    rig = Rig(model, server)
    assert rig.failure(dispatch=Dispatch("trace")).code == "server_died"
    for server.health_error in (DOWN if has_restarted else None, None):
        server.trial_script = [" hi", END]
        rig.pool.check(*rig.pool.deployments)
    if has_restarted:
        assert rig.answer(dispatch=RETRY).text == " fine"
    else:
        error = rig.failure(dispatch=RETRY)
        assert (error.code, len(server.requests)) == ("silent", 1)
        assert "FIRST_TOKEN_TIMEOUT" in error.cause


@pytest.mark.parametrize(("trial", "has_stopped"), [(hang, True), (CUT, False)])
def test_only_silence_shows_that_a_server_of_many_models_has_stopped(model, trial, has_stopped):
    server = FakeServer([CUT], [" fine", END])
    rig = Rig(model, server)
    [deployment] = rig.pool.deployments
    deployment.is_on_demand, deployment.jobs, server.trial_script = True, 1, [trial]
    rig.failure()
    rig.pool.check(deployment)
    assert deployment.is_healthy and deployment.process.has_stopped_working == has_stopped
    rig.answer()
    assert not deployment.process.has_stopped_working


def test_a_handed_over_answer_sends_and_counts_only_what_is_new(model):
    server = FakeServer([" three", END])
    rig = Rig(model, server)
    last = rig.answer(resume=Resume(" one two", 2))
    assert server.requests[0].text.endswith("Hello one two")
    assert (last.text, last.usage.completion_tokens) == (" three", 3)
    assert rig.stats.completion_tokens == 1


def test_an_answer_that_is_cut_after_its_last_token_is_not_asked_for_again(model):
    server = FakeServer([" one", " two", CUT])
    rig = Rig(model, server)
    rig.failure(max_new_tokens=2)
    last = rig.answer(max_new_tokens=2, resume=Resume(" one two", 2), dispatch=RETRY)
    assert (last.finish_reason, len(server.requests)) == ("length", 1)


def test_an_answer_is_not_continued_past_the_servers_input_limit(model):
    server = FakeServer([END])
    server.info = ServerInfo(limit=Limit(total=100, input=4))
    error = Rig(model, server).failure(resume=Resume(" one two three", 3))
    assert (error.code, server.requests) == ("cannot_continue", [])
    assert "input limit of 4" in error.cause


def test_an_answer_that_could_pass_the_input_limit_may_not_be_interrupted(model):
    server = FakeServer([END])
    server.info = ServerInfo(limit=Limit(total=100, input=20))
    rig = Rig(model, server)
    starts = [next(rig.frames(max_new_tokens=tokens)) for tokens in (5, 50)]
    assert [started.can_always_continue for started in starts] == [True, False]


@pytest.mark.parametrize("kind", [Kind.TRANSIENT, Kind.FATAL, Kind.OVERLOAD])
def test_a_retry_goes_to_a_server_that_has_not_failed_it_even_if_that_is_busier(model, kind):
    bad, good = FakeServer(fails(kind)), FakeServer([" one", END])
    rig = Rig(model, bad, good)
    with rig.pool.lease(Claim(lambda server: server is good)):
        rig.failure(dispatch=Dispatch("trace"))
        assert rig.answer(dispatch=RETRY).text == " one"
    assert (len(bad.requests), len(good.requests), rig.stats.retries) == (1, 1, 1)


def test_one_request_lowers_a_servers_slots_only_once(model):
    rig = Rig(model, FakeServer(fails(Kind.OVERLOAD)))
    with rig.pool.lease(Claim()):
        with rig.pool.lease(Claim()), rig.pool.lease(Claim()):
            rig.failure(dispatch=Dispatch("trace"))
        rig.failure(dispatch=RETRY)
        assert rig.pool.capacity == 3
        rig.failure(dispatch=Dispatch("another"))
        assert rig.pool.capacity == 1


def test_closing_the_frames_ends_the_stream_and_frees_the_slot(model):
    server = FakeServer([" one", " two", END])
    rig = Rig(model, server)
    frames = rig.frames()
    next(frame for frame in frames if isinstance(frame, Token))
    assert (server.open_streams, rig.pool.deployments[0].process.leased) == (1, 1)
    frames.close()
    assert (server.open_streams, rig.pool.deployments[0].process.leased) == (0, 0)


def test_a_cut_brings_a_trial_only_if_the_answer_had_not_advanced(model):
    server = FakeServer(*[[" one", CUT]] * 5, [CUT])
    rig = Rig(model, server)
    assert ({rig.failure().code for _ in range(5)}, server.trials) == ({"server_error"}, 0)
    assert (rig.failure().code, server.trials) == ("server_error", 1)


@pytest.mark.parametrize("kind", [Kind.OVERLOAD, Kind.REFUSAL])
def test_the_third_failure_in_a_row_brings_a_trial(model, kind):
    server = FakeServer(fails(kind), fails(kind), [" one", END], fails(kind))
    rig = Rig(model, server)
    rig.failure(), rig.failure(), rig.answer(), rig.failure(), rig.failure()
    assert server.trials == 0
    rig.failure()
    assert server.trials == 1 and rig.pool.healthy


def test_a_refusal_is_the_servers_fault_if_it_refuses_the_trial_too(model):
    server = FakeServer(fails(Kind.REFUSAL, "HTTP 400"))
    rig = Rig(model, server)
    server.trial_script = server.scripts[0]
    assert [rig.failure().code for _ in range(3)] == ["refused", "refused", "server_error"]
    assert rig.pool.problem == "it failed a one-token trial: HTTP 400"


def test_a_server_with_a_fatal_error_is_out_until_it_passes_a_trial(model):
    server = FakeServer([ServerError(Kind.FATAL, "HTTP 404")], [" one", END])
    rig = Rig(model, server)
    server.trial_script = server.scripts[0]
    assert rig.failure().code == "server_error"
    rig.pool.check(rig.pool.deployments[0])
    assert rig.pool.capacity == 0
    server.trial_script = [END]
    rig.pool.check(rig.pool.deployments[0])
    assert rig.answer().text == " one"


@pytest.mark.parametrize(
    "trial",
    [[lambda _: gevent.sleep(60)], fails(Kind.OVERLOAD), fails(Kind.TIMEOUT)],
    ids=["queued", "no room", "timed out"],
)
def test_a_trial_behind_a_long_answer_does_not_condemn_the_server(model, monkeypatch, trial):
    monkeypatch.setattr(pools, "SLOW_TRIAL_SECONDS", 0.05)
    server = FakeServer([" one", " two", END], fails(Kind.TRANSIENT))
    rig = Rig(model, server)
    long = rig.pipeline.run("long", GenerateJob(prompt="Hello"), JobStats())
    next(frame for frame in long if isinstance(frame, Token))
    server.trial_script = trial
    assert (rig.failure().code, server.trials) == ("server_error", 1)
    assert rig.pool.healthy and list(long)[-1].text == " one two"
    assert rig.failure().code == "server_died", "with the server to itself, the trial counts"


def test_a_suspect_does_not_inherit_an_engine_that_was_dead_before_it_came(model):
    server = FakeServer([CUT])
    rig = Rig(model, server)
    server.trial_script = [CUT]
    error = rig.failure(dispatch=Dispatch(is_retry=True, deaths=1))
    assert (error.code, server.requests) == ("returned", [])


def test_no_answer_comes_half_from_each_model(model):
    server = FakeServer([" two", END])
    rig = Rig(model, server)
    swap(server)
    error = rig.failure(resume=Resume(" one", 1), dispatch=RETRY)
    assert (error.code, server.requests) == ("returned", [])
    assert "tiny.gguf" in error.cause and "other.gguf" in error.cause


def test_a_job_does_not_move_to_a_late_server_that_lacks_what_it_needs(model):
    def come_up(_):
        late.health_error = None
        rig.pool.check(rig.pool.deployments[1])

    able, late = FakeServer([come_up, CUT]), FakeServer([END])
    late.dialect = dataclasses.replace(late.dialect, lacks=frozenset({"min_p"}))
    late.health_error = DOWN
    rig = Rig(model, able, late)
    assert rig.failure(sampling=Sampling(min_p=0.1)).code == "server_error"
    error = rig.failure(sampling=Sampling(min_p=0.1), dispatch=RETRY)
    assert (error.param, error.code, late.requests) == ("min_p", "declined", [])
    assert rig.answer(sampling=Sampling(min_p=0.1), best_effort=True)


def test_the_golden_file_is_run_again_after_an_outage_and_not_after_a_mere_cut(model):
    server = FakeServer([" right", END], [CUT], [crash], [" wrong", END])
    rig = Rig(model, server)
    rig.admission.require_golden_answers([golden.Case("Hi", " right", 5)])
    assert [rig.failure().code for _ in range(2)] == ["server_error", "server_died"]
    server.health_error = None
    rig.pool.check(rig.pool.deployments[0])
    assert "GOLDEN_FILE" in rig.pool.problem and len(server.requests) == 4


def test_reading_a_prompt_is_reported_but_is_no_advance(model):
    server = FakeServer([Chunk(is_reading=True), CUT])
    frames = Rig(model, server).frames()
    assert [next(frames), next(frames)][1] == Progress("id", is_reading=True)
    with pytest.raises(JobError):
        next(frames)
    assert server.trials == 1


@pytest.mark.parametrize(
    "first, second, healthy",
    [
        ({"hub_name": "org/a"}, {"hub_name": "org/b"}, [True, False]),
        ({"hub_name": "org/a"}, {"hub_name": "else/a-AWQ"}, [True, True]),
        ({"hub_name": "/data/weights"}, {"hub_name": "org/a"}, [True, True]),
        ({"width": 896}, {"width": 8192}, [True, False]),
        ({"width": 896}, {}, [True, True]),
    ],
)
def test_a_server_of_another_model_than_its_sibling_stays_out(model, first, second, healthy):
    servers = FakeServer(), FakeServer()
    for server, facts in zip(servers, (first, second), strict=True):
        server.info = ServerInfo(fingerprint=Fingerprint(**facts))
    assert [each.is_healthy for each in Rig(model, *servers).pool.deployments] == healthy


def test_a_bad_call_is_counted_though_it_fails_the_job(monkeypatch):
    model = tiny_model(monkeypatch, {"default": templates.HERMES})
    rig = Rig(model, FakeServer(["<tool_call>{?", END]))
    tools = [{"type": "function", "function": {"name": "now"}}]
    job = GenerateJob([Message("user", "Hi")], tools=tools)
    with pytest.raises(JobError, match="a call that cannot be read"):
        list(rig.pipeline.run("id", job, rig.stats))
    assert rig.stats.broken_calls == 1
