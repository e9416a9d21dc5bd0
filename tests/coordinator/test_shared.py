"""What only several coordinators can do or suffer. The other modules run across Redis too."""

import contextlib
import signal

import openai
import pytest

from tests.support.coordinator import PATIENCE, coordinator, wait_until
from tests.support.redis_server import RedisServer
from worker.coordinator.shared.messages import key

JSON = {"response_format": {"type": "json_object"}}


@pytest.fixture
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture
def start(redis):
    hubs = []
    with contextlib.ExitStack() as cleanup:

        def start(**settings):
            hubs.append(cleanup.enter_context(coordinator(REDIS_URL=redis.url, **settings)))
            return hubs[-1]

        yield start
        assert not [hub.log for hub in hubs if "ERROR" in hub.log or "Traceback" in hub.log]


def text(pending):
    return pending.result().choices[0].message.content


def begin(hub, worker, **fields):
    """A stream whose client has received "One", and the work behind it."""
    wait_until(hub.workers)
    pending = hub.ask_later(stream=True, **fields)
    work = worker.take().start().token("One")
    stream = pending.result()
    assert [next(stream).choices[0].delta.content for _ in range(2)] == ["", "One"]
    return stream, work


def rest(stream):
    return "".join(chunk.choices[0].delta.content or "" for chunk in stream)


def queued(hub):
    return sum(model["queued"] for model in hub.get("/status").json()["models"])


def entries_added(redis):
    streams = redis.client.scan_iter(_type="stream")
    return sum(redis.client.xinfo_stream(stream)["entries-added"] for stream in streams)


def test_the_status_is_the_fleets_and_the_metrics_add_up_to_it(start):
    one, other = start(), start()
    one.worker("a", slots=0), other.worker("b", slots=0)
    clients = [one.ask_without_reading(), other.ask_without_reading()]
    for hub in (one, other):
        wait_until(lambda hub=hub: hub.workers() == ["a", "b"] and queued(hub) == 2)
        assert hub.models() == [hub.model]
        assert hub.metric("coordinator_workers") == hub.metric("coordinator_requests_queued") == 1
    for client in clients:
        client.close()


def test_one_queue_has_one_bound_and_one_order(start):
    one, other = (start(COORDINATOR_QUEUE_SIZE=2) for _ in range(2))
    worker = one.worker()
    running = one.ask_later()
    work = worker.take()
    waiting = []
    for hub, question in [(other, "First"), (one, "Second")]:
        waiting.append(hub.ask_later(question))
        wait_until(lambda: queued(one) == len(waiting))
    for hub in (one, other):
        with pytest.raises(openai.RateLimitError):
            hub.ask_later().result()
    work.answer("0")
    for question in ("First", "Second"):
        assert worker.take().answer(question).job["messages"][0]["content"] == question
    assert [text(pending) for pending in (running, *waiting)] == ["0", "First", "Second"]


def test_a_free_worker_elsewhere_needs_no_place_in_the_queue(start):
    home, host = (start(COORDINATOR_QUEUE_SIZE=0) for _ in range(2))
    worker = host.worker()
    wait_until(home.workers)
    pending = home.ask_later()
    worker.take().answer("Free")
    assert text(pending) == "Free"


def test_work_spills_to_a_far_idler_coordinator(start):
    home, host = start(), start()
    near, far = home.worker("near", slots=4), host.worker("far", slots=4)
    wait_until(lambda: home.workers() == ["far", "near"])
    held = []
    for expected in (near, near, far):
        home.ask_later()
        held.append(expected.take())
    for work in held:
        work.answer()


@pytest.mark.parametrize("shares_a_coordinator", [True, False])
def test_tokens_skip_redis_or_cross_it_in_batches(start, redis, shares_a_coordinator):
    home = start()
    stream, work = begin(home, (home if shares_a_coordinator else start()).worker())
    before = entries_added(redis)
    for _ in range(2000):
        work.token("x")
    work.finish()
    assert rest(stream) == "x" * 2000
    added = entries_added(redis) - before
    assert added == 0 if shares_a_coordinator else 0 < added < 1000


def test_every_key_expires_and_no_text_stays_behind(start, redis):
    home, host = start(), start()
    stream, work = begin(home, host.worker())
    abandoned = home.ask_without_reading()
    wait_until(lambda: redis.client.xlen(key("queue", home.model)))
    keys = redis.client.keys()
    assert len(keys) >= 6 and all(0 < redis.client.ttl(name) <= 30 for name in keys)
    abandoned.close()
    wait_until(lambda: not redis.client.xlen(key("queue", home.model)))
    work.finish()
    assert rest(stream) == ""
    wait_until(lambda: not any(map(redis.client.xlen, redis.client.scan_iter(_type="stream"))))


def test_a_killed_coordinator_costs_only_its_own_clients(start):
    doomed, survivor = start(), start()
    stream, _ = begin(survivor, doomed.worker())
    worker = survivor.worker()
    _, orphan = begin(doomed, worker)
    never_started = doomed.ask_without_reading()
    wait_until(lambda: queued(survivor) == 1)
    doomed.process.kill()

    assert worker.receive("cancel")["id"] == orphan.id
    orphan.fail("cancelled")
    assert worker.take().answer(" two").job["resume"]["raw"] == "One"
    assert rest(stream) == " two"
    pending = survivor.ask_later("Next")
    assert worker.take().answer().job["messages"][0]["content"] == "Next"
    assert text(pending) == ""
    never_started.close()


def test_a_frozen_coordinator_that_wakes_up_repeats_nothing(start):
    home, host = start(), start()
    sleeper = host.worker()
    stream, stale = begin(home, sleeper)
    host.process.send_signal(signal.SIGSTOP)
    stale.token(" stale")
    work = home.worker().take().start().token(" two")
    host.process.send_signal(signal.SIGCONT)
    assert sleeper.receive("cancel")["id"] == stale.id
    work.finish()
    assert rest(stream) == " two"


def test_an_offer_whose_claimer_died_is_claimed_again(start, redis):
    hub = start()
    hub.worker(slots=0)
    pending = hub.ask_later()
    queue = {key("queue", hub.model): ">"}
    wait_until(lambda: redis.client.xreadgroup("coordinators", "dying", queue))
    hub.worker().take().answer("Found")
    assert text(pending) == "Found"


def test_a_batch_that_redis_loses_leaves_no_hole(start, redis):
    home, host = start(), start()
    worker = host.worker(slots=2)
    stream, work = begin(home, worker)
    [inbox] = redis.client.keys(key("inbox") + ":*")
    home.process.send_signal(signal.SIGSTOP)
    for word in (" read", " lost"):  # A read that is under way still gets the first.
        before = entries_added(redis)
        work.token(word)
        wait_until(lambda before=before: entries_added(redis) > before)
    redis.client.xtrim(inbox, maxlen=0, approximate=False)
    work.token(" late")
    home.process.send_signal(signal.SIGCONT)

    frames = {(f := worker.receive("cancel", "job"))["request_type"]: f for _ in range(2)}
    assert frames["cancel"]["id"] == work.id
    resumed = frames["job"]["job"]["resume"]["raw"]
    assert resumed in ("One", "One read")
    type(work)(worker, frames["job"]).answer(" again")
    assert "One" + rest(stream) == resumed + " again"


def test_a_draining_coordinator_hands_back_what_can_move_and_finishes_the_rest(start):
    home, host = start(), start()
    leaving = host.worker(slots=2)
    movable, _ = begin(home, leaving)
    constrained, work = begin(home, leaving, **JSON)
    host.process.terminate()
    assert home.worker().take().answer(" moved").job["resume"]["raw"] == "One"
    work.token(" stayed").finish()
    assert (rest(movable), rest(constrained)) == (" moved", " stayed")
    assert host.process.wait(PATIENCE) == 0


def test_answers_carry_on_through_a_restart_of_redis(start, redis):
    home, host = start(), start()
    local, local_work = begin(home, home.worker())
    worker = host.worker()
    remote, remote_work = begin(home, worker)
    redis.kill()
    assert worker.receive("cancel")["id"] == remote_work.id
    remote_work.fail("cancelled")
    redis.start()
    assert worker.take().answer(" two").job["resume"]["raw"] == "One"
    local_work.token(" three").finish()
    assert (rest(remote), rest(local)) == (" two", " three")


@pytest.mark.parametrize("fault", ["dead", "frozen"])
def test_without_redis_requests_get_503_until_it_is_back(start, redis, fault):
    home, host = start(), start()
    worker = host.worker()
    stream, work = begin(home, worker)
    redis.kill() if fault == "dead" else redis.process.send_signal(signal.SIGSTOP)
    with pytest.raises(openai.InternalServerError, match="cannot reach Redis") as refusal:
        home.ask_later().result()
    assert refusal.value.status_code == 503
    with pytest.raises(openai.APIError, match="cannot reach Redis"):
        rest(stream)
    statuses = [home.get(route).status_code for route in ("/readyz", "/v1/models", "/healthz")]
    assert statuses == [503, 503, 200] and home.get("/metrics").ok

    assert worker.receive("cancel")["id"] == work.id
    work.fail("cancelled")
    redis.start() if fault == "dead" else redis.process.send_signal(signal.SIGCONT)
    wait_until(lambda: home.get("/readyz").ok and home.workers())
    pending = home.ask_later("Next")
    assert worker.take().answer("Back").job["messages"][0]["content"] == "Next"
    assert text(pending) == "Back"


def test_it_starts_with_a_wrong_password_and_says_so_without_showing_it(redis):
    redis.client.config_set("requirepass", "right")
    with coordinator(REDIS_URL=redis.url.replace("//", "//:hunter2@")) as hub:
        wait_until(lambda: "invalid username-password pair" in hub.log)
        with pytest.raises(openai.InternalServerError, match="cannot reach Redis"):
            hub.ask_later().result()
        assert "hunter2" not in hub.log
