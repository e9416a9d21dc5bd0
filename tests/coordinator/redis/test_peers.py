"""What only several coordinators can do or suffer. The other modules run across Redis too."""

import contextlib
import math
import signal
import time

import openai
import pytest

from tests.support.coordinator import PATIENCE, Assignment, coordinator, wait_until
from tests.support.redis_server import RedisServer
from worker.coordinator.redis.peers import OUTAGE_SECONDS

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


def begin(hub, worker, can_always_continue=True, **fields):
    """A stream whose client has received "One", and the work behind it."""
    wait_until(hub.workers)
    pending = hub.ask_later(stream=True, **fields)
    work = worker.take().start(can_always_continue=can_always_continue).token("One")
    stream = pending.result()
    assert [next(stream).choices[0].delta.content for _ in range(2)] == ["", "One"]
    return stream, work


def rest(stream):
    return "".join(chunk.choices[0].delta.content or "" for chunk in stream)


def queued(hub):
    return sum(model["queued"] for model in hub.get("/status").json()["models"])


def inboxes(redis):
    return redis.client.keys("inference:*:inbox:*")


def entries_added(redis):
    return sum(redis.client.xinfo_stream(inbox)["entries-added"] for inbox in inboxes(redis))


def mail(redis):
    """All that is in the inboxes."""
    entries = (entry for inbox in inboxes(redis) for entry in redis.client.xrange(inbox))
    return b"".join(fields[b"json"] for _, fields in entries).decode()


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
    keys = redis.client.keys()
    assert len(keys) == 5 and all(0 < redis.client.ttl(name) <= 30 for name in keys)
    work.token(" secret").finish()
    assert rest(stream) == " secret"
    wait_until(lambda: "secret" not in mail(redis))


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


def test_a_job_that_was_sent_to_a_dead_coordinator_runs_elsewhere(start):
    home, host = start(), start()
    host.worker()
    wait_until(home.workers)
    host.process.kill()
    pending = home.ask_later()
    wait_until(lambda: queued(home))
    home.worker().take().answer("Found")
    assert text(pending) == "Found"


def test_of_two_jobs_sent_to_one_slot_the_second_waits_its_turn(start, redis):
    one, other, host = start(), start(), start()
    worker = host.worker()
    wait_until(lambda: one.workers() and other.workers())
    host.process.send_signal(signal.SIGSTOP)
    both = [hub.ask_later("Mine") for hub in (one, other)]
    wait_until(lambda: mail(redis).count("Mine") == 2)
    host.process.send_signal(signal.SIGCONT)
    work = worker.take()
    wait_until(lambda: queued(host) == 1)
    assert worker.settle() == 0
    work.answer("1")
    worker.take().answer("2")
    assert sorted(map(text, both)) == ["1", "2"]


def test_a_peers_job_holds_no_slot_that_it_cannot_use(start):
    one, other = start(), start()
    able = one.worker(slots=0)
    plain = other.worker("plain", plain=True)
    wait_until(lambda: len(one.workers()) == 2)
    first = one.ask_later(**JSON)
    wait_until(lambda: queued(other) == 1)
    second = other.ask_later()
    plain.take().answer("Second")
    assert text(second) == "Second"
    able.send(response_type="capacity", slots=1)
    able.take().answer("{}")
    assert text(first) == "{}"


def test_a_batch_that_redis_loses_leaves_no_hole(start, redis):
    home, host = start(), start()
    worker = host.worker(slots=2)
    stream, work = begin(home, worker)
    home.process.send_signal(signal.SIGSTOP)
    for word in (" read", " lost"):  # A read that is under way may still get the first.
        work.token(word)
        wait_until(lambda word=word: word in mail(redis))
    for inbox in inboxes(redis):
        redis.client.xtrim(inbox, maxlen=0, approximate=False)
    work.token(" late")
    home.process.send_signal(signal.SIGCONT)

    frames = {(f := worker.receive("cancel", "job"))["request_type"]: f for _ in range(2)}
    assert frames["cancel"]["id"] == work.id
    resumed = frames["job"]["job"]["resume"]["raw"]
    assert resumed in ("One", "One read")
    Assignment(worker, frames["job"]).answer(" again")
    assert "One" + rest(stream) == resumed + " again"


def test_a_draining_coordinator_hands_back_what_can_move_and_finishes_the_rest(start):
    home, host = start(), start()
    leaving = host.worker(slots=2)
    movable, _ = begin(home, leaving)
    constrained, work = begin(home, leaving, can_always_continue=False, **JSON)
    host.process.terminate()
    assert home.worker().take().answer(" moved").job["resume"]["raw"] == "One"
    work.token(" stayed").finish()
    assert (rest(movable), rest(constrained)) == (" moved", " stayed")
    assert host.process.wait(PATIENCE) == 0


def test_a_draining_coordinator_moves_no_job_whose_server_has_yet_to_answer(start):
    """The server may be dying of it, and a move would leave that death uncounted."""
    home, host = start(), start()
    leaving = host.worker(slots=2)
    wait_until(home.workers)
    pending = home.ask_later(stream=True)
    waiting = leaving.take().start(can_always_continue=True)
    _, advancing = begin(home, leaving)
    host.process.terminate()
    assert leaving.receive("cancel")["id"] == advancing.id
    other = home.worker()
    other.take().answer(" moved")

    waiting.token(" read")
    assert leaving.receive("cancel")["id"] == waiting.id
    other.take().answer(" moved")
    assert rest(pending.result()) == " read moved"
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


def test_each_restart_of_redis_is_waited_for_anew(start, redis):
    hub = start()
    worker = hub.worker(slots=0)
    pending = hub.ask_later()
    wait_until(lambda: queued(hub))
    until = time.monotonic() + OUTAGE_SECONDS + 2
    while time.monotonic() < until:
        redis.kill()
        wait_until(lambda: "Connection refused" in hub.log.rpartition("Reached Redis")[2])
        redis.start()
        wait_until(lambda: hub.get("/readyz").ok)
    worker.send(response_type="capacity", slots=1)
    worker.take().answer("Back")
    assert text(pending) == "Back"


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


def test_a_full_redis_is_logged_once_and_without_the_command(start, redis):
    hub = start()
    worker = hub.worker(slots=0)
    pending = hub.ask_later()
    wait_until(lambda: queued(hub))
    redis.client.config_set("maxmemory", 1)
    with pytest.raises(openai.InternalServerError, match="cannot reach Redis"):
        pending.result()
    assert hub.log.count("maxmemory") == 1 and "inference:" not in hub.log

    redis.client.config_set("maxmemory", 0)
    worker.send(response_type="capacity", slots=1)
    wait_until(lambda: hub.get("/readyz").ok)
    pending = hub.ask_later()
    worker.take().answer("Back")
    assert text(pending) == "Back"


def test_waiting_jobs_take_no_room_in_redis(start, redis):
    home, host = start(), start()
    worker = host.worker(slots=0)
    wait_until(home.workers)
    redis.client.config_set("maxmemory", redis.client.info("memory")["used_memory"] + 3_000_000)
    messages = [{"role": "user", "content": "x" * 10**6}]
    clients = [home.ask_without_reading(messages=messages) for _ in range(5)]
    wait_until(lambda: queued(host) == 5)
    for client in clients:
        client.close()
    wait_until(lambda: queued(host) == 0)
    assert worker.settle() == 0 and "No contact" not in home.log + host.log


def test_jobs_that_redis_cannot_carry_fail_and_leave_it_usable(start, redis):
    home, host = start(COORDINATOR_QUEUE_TIMEOUT=600), start()
    host.worker(slots=5)
    wait_until(home.workers)
    redis.client.config_set("proto-max-bulk-len", 2**20)
    with pytest.raises(openai.InternalServerError, match="cannot reach Redis"):
        home.ask_later("x" * 2_000_000).result()
    wait_until(lambda: home.get("/readyz").ok and home.workers())


@pytest.mark.parametrize("lost", ["*", "*:coordinators", "*:coordinator:*", "*:inbox:*"])
def test_an_answer_carries_on_when_redis_evicts_keys(start, redis, lost):
    home, host = start(), start()
    worker = host.worker(slots=2)
    stream, work = begin(home, worker)
    redis.client.delete(*redis.client.keys(lost))
    work.token(" two").finish()
    pending = home.later(rest, stream)
    while not pending.done():  # Each coordinator rejoins in its own time, so it may move again.
        if worker.settle() and (frame := worker.receive("cancel", "job")).get("job"):
            Assignment(worker, frame).answer("One two".removeprefix(frame["job"]["resume"]["raw"]))
    assert pending.result() == " two"
    wait_until(lambda: all("No contact" in hub.log for hub in (home, host)))


def test_a_waiting_job_outlasts_a_flush(start, redis):
    home, host = start(), start()
    worker = host.worker(slots=0)
    wait_until(home.workers)
    pending = home.ask_later()
    wait_until(lambda: queued(host))
    redis.client.flushall()
    wait_until(lambda: all(hub.log.count("Reached Redis") == 2 for hub in (home, host)))
    worker.send(response_type="capacity", slots=1)
    worker.take().answer("Found")
    assert text(pending) == "Found"


def test_numbers_that_json_lacks_cross_redis(start):
    home, host = start(), start()
    stream, work = begin(home, host.worker(), logprobs=True)
    work.token(" two", logprobs=[{"token": " two", "logprob": math.nan, "top": [["x", -math.inf]]}])
    work.finish(timings={"wait_ms": math.nan, "first_token_ms": None, "total_ms": math.inf})
    assert rest(stream) == " two"


def test_work_does_not_spill_to_workers_that_cannot_honour_it(start):
    home, host = start(), start()
    near = home.worker(slots=8)
    plain = host.worker(slots=8, plain=True)
    wait_until(lambda: len(home.workers()) == 2)
    held = []
    for _ in range(5):
        home.ask_later(**JSON)
        held.append(near.take())
    assert plain.settle() == 0
    for work in held:
        work.answer()


def test_a_coordinator_can_start_before_redis_and_its_peers(start, redis):
    redis.kill()
    home = start(COORDINATOR_STARTUP_GRACE=PATIENCE)
    assert home.get("/readyz").status_code == 503
    redis.start()
    wait_until(lambda: home.get("/readyz").ok)
    pending = home.ask_later()
    start().worker().take().answer("Found")
    assert text(pending) == "Found"


def test_a_request_that_leaves_as_redis_fails_frees_its_place(start, redis):
    home, host = start(), start()
    host.worker(slots=0)
    wait_until(home.workers)
    client = home.ask_without_reading()
    wait_until(lambda: queued(host))
    redis.client.execute_command("ACL", "SETUSER", "default", "-xadd")
    client.close()
    wait_until(lambda: "No contact" in home.log)
    redis.client.execute_command("ACL", "SETUSER", "default", "+xadd")
    wait_until(lambda: home.get("/readyz").ok and home.workers() and not queued(host))
