"""Retries, fail-over, continuation and blame, with no process, socket or real time."""

import contextlib
import dataclasses

import gevent
import pytest

from tests.support import templates
from tests.support.engine import CUT, DOWN, END, FakeServer, Rig, tiny_model
from tests.support.turns import NOW
from worker.engine import failures
from worker.engine.attempt.pipeline import JobStats
from worker.engine.dialects.dialect import Chunk, ServerInfo
from worker.engine.failures import Kind, ServerError
from worker.engine.servers import pool as replicas
from worker.engine.servers.pool import Claim
from worker.protocol.fingerprint import Fingerprint
from worker.protocol.job import MAX_DEATHS, GenerateJob, JobError, Message, Resume, Sampling
from worker.protocol.limits import Limit
from worker.protocol.to_coordinator import Retry, Token
from worker.runtime import golden


@pytest.fixture
def model(monkeypatch):
    return tiny_model(monkeypatch, model_prompt_format="oasst")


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


def test_an_answer_is_not_continued_past_the_servers_input_limit(model):
    server = FakeServer([" one", " two", " three", CUT])
    server.info = ServerInfo(limit=Limit(total=100, input=4))
    assert "input limit of 4" in str(Rig(model, server).failure())


def test_one_request_lowers_a_replicas_slots_only_once(model):
    busy = [ServerError(Kind.OVERLOAD, "busy")]
    rig = Rig(model, FakeServer(busy, busy, [" one", END]))
    with rig.pool.lease(Claim()), contextlib.ExitStack() as one_more:
        one_more.enter_context(rig.pool.lease(Claim()))
        rig.clock.sleep = lambda _: one_more.close()
        assert rig.answer().text == " one"
    assert rig.pool.capacity == 2


def test_closing_the_frames_ends_the_stream_and_frees_the_slot(model):
    server = FakeServer([" one", " two", END])
    rig = Rig(model, server)
    frames = rig.frames()
    next(frame for frame in frames if isinstance(frame, Token))
    assert (server.open_streams, len(rig.pool.replicas[0].leases)) == (1, 1)
    frames.close()
    assert (server.open_streams, len(rig.pool.replicas[0].leases)) == (0, 0)


def crash(server):
    server.health_error = DOWN
    raise CUT


def hang(server):
    """The engine is dead, though the health route still answers."""
    server.trial_script = [failures.timed_out("no first token")]
    raise failures.timed_out("no first token")


def swap(server):
    server.info = dataclasses.replace(server.info, weights="other.gguf")


def test_an_answer_that_advances_survives_any_number_of_cuts(model):
    server = FakeServer([" one", CUT])
    assert Rig(model, server).answer(max_new_tokens=200).text == " one" * 200
    assert server.trials == 0


@pytest.mark.parametrize("kind", [Kind.TRANSIENT, Kind.TIMEOUT, Kind.OVERLOAD, Kind.LOADING])
def test_the_third_failure_in_a_row_brings_a_trial(model, kind):
    fails, works = [ServerError(kind, "no")], [" one", END]
    server = FakeServer(fails, fails, works, fails, fails, works, fails, fails, fails, works)
    rig = Rig(model, server)
    assert (rig.answer().text, rig.answer().text, server.trials) == (" one", " one", 0)
    assert (rig.answer().text, server.trials, rig.stats.deaths) == (" one", 1, 0)


def test_a_refusal_is_the_servers_fault_if_it_refuses_the_trial_too(model):
    refusal = [ServerError(Kind.REFUSAL, "HTTP 400")]
    server = FakeServer(refusal)
    rig = Rig(model, server)
    assert [rig.failure().code for _ in range(3)] == ["invalid_request"] * 3
    assert server.trials == 1 and rig.pool.healthy
    server.trial_script = refusal
    assert [rig.failure().code for _ in range(3)] == ["invalid_request"] * 2 + ["unavailable"]
    assert rig.pool.problem == "it failed a one-token trial: HTTP 400" and not rig.stats.deaths


def test_a_server_with_a_fatal_error_is_out_until_it_passes_a_trial(model):
    server = FakeServer([ServerError(Kind.FATAL, "HTTP 404")], [" one", END])
    rig = Rig(model, server)
    server.trial_script = server.scripts[0]
    assert rig.failure().code == "unavailable" and not rig.stats.deaths
    rig.pool.check(rig.pool.replicas[0])
    assert rig.pool.capacity == 0
    server.trial_script = [END]
    rig.pool.check(rig.pool.replicas[0])
    assert rig.answer().text == " one"


@pytest.mark.parametrize("death", [crash, hang])
@pytest.mark.parametrize("earlier", range(MAX_DEATHS + 1))
@pytest.mark.parametrize("can_move, code", [(True, "unavailable"), (False, "invalid_request")])
def test_a_request_that_kills_servers_is_stopped(model, death, earlier, can_move, code):
    servers = [FakeServer([death]) for _ in range(6)]
    rig = Rig(model, *servers, can_move=can_move)
    rig.stats.deaths = earlier
    error = rig.failure()
    assert (error.code, rig.stats.deaths) == (code, MAX_DEATHS) and "died" in str(error)
    assert sum(len(server.requests) for server in servers) == MAX_DEATHS - earlier


def test_a_server_that_dies_a_moment_after_its_error_still_counts(model):
    rig = Rig(model, FakeServer([CUT], [DOWN]), can_move=True)
    assert (rig.failure().code, rig.stats.deaths) == ("unavailable", 1)


def test_a_hung_server_is_found_out_before_the_job_leaves_the_worker(model):
    server = FakeServer([lambda _: rig.clock.sleep(120), hang])
    rig = Rig(model, server, can_move=True)
    assert (rig.failure().code, rig.stats.deaths, rig.pool.capacity) == ("unavailable", 1, 0)


def test_progress_forgives_deaths(model):
    servers = [FakeServer([" one", crash]) for _ in range(5)]
    rig = Rig(model, *servers, can_move=True)
    rig.stats.deaths = MAX_DEATHS - 1
    assert (rig.failure().code, rig.stats.deaths) == ("unavailable", 0)
    assert rig.stats.completion_tokens == 5


def test_the_coordinator_hears_of_each_retry_before_the_server_does(model):
    servers = [FakeServer([" one", CUT]), FakeServer([crash]), FakeServer([" two", END])]
    heard = [
        (frame.deaths, frame.is_ready, sum(len(server.requests) for server in servers))
        for frame in Rig(model, *servers, can_move=True).frames()
        if isinstance(frame, Retry)
    ]
    assert heard == [(0, False, 1), (0, True, 1), (1, False, 2), (1, True, 2)]


def test_a_suspect_asks_before_its_first_attempt_and_another_job_does_not(model):
    rig = Rig(model, FakeServer([" one", END]), can_move=True)
    assert not any(isinstance(frame, Retry) for frame in rig.frames())
    rig.stats.deaths = 2
    retries = [frame for frame in rig.frames() if isinstance(frame, Retry)]
    assert retries == [Retry("id", 2, False), Retry("id", 2, True)]


@pytest.mark.parametrize(
    "lengths, earlier, is_stopped",
    [
        ([1, 2, 3, 4, 5, 6], 0, False),
        ([4, 4, 4], 0, False),
        ([4, 4, 4, 4], 0, True),
        ([4, 1, 2, 5, 1, 2], 0, False),
        ([1, 2, 3], 4, True),
    ],
)
def test_held_back_output_advances_only_at_a_new_height(monkeypatch, lengths, earlier, is_stopped):
    model = tiny_model(monkeypatch, {"default": templates.HERMES})
    doomed = [FakeServer([" one"] * length + [crash]) for length in lengths]
    rig = Rig(model, *doomed, FakeServer(["{}", END]), can_move=True)
    rig.stats.furthest = earlier
    rig.clock.sleep = lambda _: None
    forced = {"prompt": None, "messages": [Message("user", "Hi")], "tool_choice": "required"}
    forced |= {"tools": [{"type": "function", "function": NOW}], "tool_name": NOW["name"]}
    if is_stopped:
        assert "3 servers died" in str(rig.failure(**forced))
    else:
        assert rig.answer(**forced).finish_reason == "eos_token"
    assert [len(server.requests) for server in doomed] == [1] * len(lengths)


def test_sent_output_advances_below_the_height_of_an_earlier_try(model):
    servers = [FakeServer([" one", crash]) for _ in range(5)]
    rig = Rig(model, *servers, FakeServer([END]), can_move=True)
    rig.stats.furthest = 40
    assert rig.answer().text == " one" * 5


def test_no_answer_comes_half_from_each_model(model):
    server = FakeServer([" one", CUT], [" two", END])
    rig = Rig(model, server)
    rig.clock.sleep = lambda seconds: (swap(server), rig.clock.sleeps.append(seconds))
    assert rig.failure().code == "unavailable" and len(server.requests) == 1
    assert "tiny.gguf" in rig.pool.problem and "other.gguf" in rig.pool.problem


def test_nor_when_the_model_is_swapped_while_the_coordinator_is_asked(model):
    server = FakeServer([" one", CUT], [" two", END])
    rig = Rig(model, server, can_move=True)
    with pytest.raises(JobError):
        for frame in rig.frames():
            if isinstance(frame, Retry) and frame.is_ready:
                swap(server)
                rig.pool._note_hang_up(rig.pool.replicas[0])
    assert len(server.requests) == 1


def test_a_death_while_the_coordinator_is_asked_is_not_the_jobs(model):
    first = FakeServer([CUT])
    rig = Rig(model, first, FakeServer([" one", END]), can_move=True)
    rig.stats.deaths = 2
    for frame in rig.frames():
        if isinstance(frame, Retry) and frame.is_ready:
            first.health_error = DOWN
            rig.pool.check(rig.pool.replicas[0])
    assert (frame.text, first.requests) == (" one", [])


def test_nor_does_a_handed_over_one(model):
    server = FakeServer([" two", END])
    rig = Rig(model, server, can_move=True)
    swap(server)
    assert rig.failure(resume=Resume(" one", 1)).code == "unavailable" and not server.requests


def test_a_job_does_not_move_to_a_late_replica_that_lacks_what_it_needs(model):
    def come_up(_):
        late.health_error = None
        rig.pool.check(rig.pool.replicas[1])

    able, late = FakeServer([" one", come_up, CUT], [END]), FakeServer([END])
    late.dialect = dataclasses.replace(late.dialect, lacks=frozenset({"min_p"}))
    late.health_error = DOWN
    rig = Rig(model, able, late)
    assert rig.answer(sampling=Sampling(min_p=0.1)).text == " one" and not late.requests
    error = rig.failure(sampling=Sampling(min_p=0.1))
    assert (error.param, error.declined) == ("min_p", True)
    assert rig.answer(sampling=Sampling(min_p=0.1), best_effort=True)


def test_a_server_that_says_it_is_loading_did_not_die_under_the_job(model):
    def restart(server):
        server.health_error = DOWN
        raise ServerError(Kind.LOADING, "HTTP 503", "Loading model")

    rig = Rig(model, FakeServer([restart], [DOWN]), can_move=True)
    assert (rig.failure().code, rig.stats.deaths) == ("returned", 0)


def test_a_death_behind_a_gateways_503_is_reported_and_not_returned_as_untouched(model):
    def crash_behind_a_gateway(server):
        server.health_error = ServerError(Kind.LOADING, "HTTP 503", "no healthy upstream")
        raise server.health_error

    rig = Rig(model, FakeServer([crash_behind_a_gateway]), can_move=True)
    assert (rig.failure().code, rig.stats.deaths) == ("unavailable", 1)


@pytest.mark.parametrize("order", [("poison", "innocent"), ("innocent", "poison")])
def test_a_bystander_survives_a_request_that_keeps_killing_its_server(model, order):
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
            *_, last = rig.pipeline.run(prompt, GenerateJob(prompt=prompt), JobStats())
        except JobError as error:
            return error.code
        return last.text

    server.stream = stream
    rig = Rig(model, server)
    rig.clock.sleep = lambda _: rig.pool.check(rig.pool.replicas[0])
    asked = {prompt: gevent.spawn(ask, prompt) for prompt in order}
    assert (asked["innocent"].get(), asked["poison"].get()) == (" one", "invalid_request")
    assert len(crashes) == MAX_DEATHS


def test_a_crash_that_only_the_server_itself_reports_is_a_death(model):
    words = "llama runner process has terminated: exit status 2"
    server = FakeServer([ServerError(Kind.TRANSIENT, "HTTP 500", words)])
    rig = Rig(model, server)
    assert "died" in str(rig.failure()) and len(server.requests) == MAX_DEATHS


@pytest.mark.parametrize("cuts_all, deaths", [(True, MAX_DEATHS), (False, 0)])
def test_a_restart_that_no_check_sees_is_a_death_if_it_cuts_every_answer(model, cuts_all, deaths):
    server, crashes, is_over = FakeServer(), [], gevent.event.Event()

    def stream(request, name):
        if "poison" in request.text:
            crashes.append(request)
            raise CUT
        seen = len(crashes)
        yield Chunk(" one", tokens=1)
        while "long" in request.text and not is_over.wait(0.001):
            if cuts_all and len(crashes) > seen:
                raise CUT
        yield END

    server.stream = stream
    rig = Rig(model, server)
    rig.clock.sleep = lambda _: gevent.sleep(0.05 if gevent.getcurrent() is not bystander else 0)
    bystander = gevent.spawn(list, rig.pipeline.run("long", GenerateJob(prompt="long"), JobStats()))
    gevent.sleep(0.01)
    rig.failure(prompt="poison")
    is_over.set()
    assert (rig.stats.deaths, len(crashes)) == (deaths, deaths or 1 + failures.MAX_RETRIES)
    assert bystander.get()[-1].text == " one" * (1 + deaths)


@pytest.mark.parametrize("earlier", range(MAX_DEATHS - 1))
def test_servers_that_were_dead_before_a_request_came_do_not_stop_it(model, earlier):
    sick = [FakeServer([CUT]) for _ in range(4)]
    rig = Rig(model, *sick, FakeServer([" one", END]))
    rig.stats.deaths = earlier
    for server in sick:
        server.trial_script = [CUT]
    assert rig.answer().text == " one"
    assert sum(len(server.requests) for server in sick) == (0 if earlier else 1)


def test_a_server_that_dies_long_after_its_error_does_not_count(model, monkeypatch):
    def meanwhile(_):
        monkeypatch.setattr(replicas, "DYING_SECONDS", 0)
        rig.pool.check(rig.pool.replicas[0])
        first.health_error = DOWN
        rig.pool.check(rig.pool.replicas[0])

    first = FakeServer([CUT])
    rig = Rig(model, first, FakeServer([meanwhile, ServerError(Kind.REFUSAL, "odd")]))
    assert (rig.failure().code, rig.stats.deaths) == ("invalid_request", 0)


@pytest.mark.parametrize("second_score, requests", [(" right", 4), (" wrong", 3)])
def test_the_golden_file_is_run_again_after_a_cut_that_may_be_a_restart(
    model, second_score, requests
):
    server = FakeServer([" right", END], [" one", CUT], [second_score, END], [" two", END])
    rig = Rig(model, server, can_move=True)
    rig.admission.require_golden_answers([golden.Case("Hi", " right", 5)])
    if second_score == " right":
        assert rig.answer().text == " one two"
    else:
        assert rig.failure().code == "unavailable" and "GOLDEN_FILE" in rig.pool.problem
    assert len(server.requests) == requests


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
def test_a_replica_of_another_model_than_its_sibling_stays_out(model, first, second, healthy):
    servers = FakeServer(), FakeServer()
    for server, facts in zip(servers, (first, second), strict=True):
        server.info = ServerInfo(fingerprint=Fingerprint(**facts))
    assert [replica.is_healthy for replica in Rig(model, *servers).pool.replicas] == healthy
