"""What both stores promise."""

import asyncio
import contextlib
import time

import pytest

from tests.support.coordinator import wait_until
from tests.support.redis_server import RedisServer
from worker.coordinator.redis.mailbox import redis_client
from worker.coordinator.store import redis, sqlite
from worker.coordinator.store.store import (
    EVENTS_PER_READ,
    TALLY_PERIODS,
    Limits,
    Step,
    StoredResponse,
    StoreFullError,
    Tally,
    Turn,
    UsageRow,
)


class Blocking:
    """A store whose methods need no `await`."""

    def __init__(self, store, run):
        self._store, self._run = store, run

    def __getattr__(self, name):
        return lambda *args: self._run(getattr(self._store, name)(*args))


@pytest.fixture(scope="module")
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture(params=["SQLite", "Redis"])
def connect(request, tmp_path):
    """Each call is another coordinator on the same store."""
    if server := request.param == "Redis" and request.getfixturevalue("server"):
        server.client.flushall()
    stores = []

    def connect(**limits):
        if server:
            store = redis.RedisStore(redis_client(server.url), Limits(**limits))
        else:
            store = sqlite.SqliteStore(tmp_path, Limits(**limits))
        stores.append(Blocking(store, runner.run))
        return stores[-1]

    with asyncio.Runner() as runner:
        yield connect
        for store in stores:
            store.close()


def response(name, owner="ann", previous="", at=1.5, size=3, output=b"o"):
    return StoredResponse(name, owner, at, previous, b"i" * (size - 2), output, b"b")


def start_job(store, name, owner="ann", runner="one"):
    store.put(response(name, owner, output=b""), Step(runner, 0, b"request", [b"created"]))


def test_another_coordinator_gets_what_was_put_until_it_is_deleted(connect):
    kept = StoredResponse("a", "änn", 1767225600.123456, "before", b"\0\xff", b"out", b"body")
    connect().put(kept)
    store = connect()
    assert (store.get("a"), store.get("b")) == (kept, None)
    store.delete("a")
    store.delete("a")
    assert store.get("a") is None


def test_a_chain_is_whole_or_missing(connect):
    store = connect()
    for number, (name, previous) in enumerate([("a", ""), ("b", "a"), ("c", "b")]):
        store.put(response(name, previous=previous, at=number))
    assert store.chain("c") == [Turn(number, b"i", b"o") for number in range(3)]
    store.delete("a")
    assert store.chain("c") is None


def test_only_older_responses_expire_and_their_jobs_with_them(connect):
    store = connect()
    start_job(store, "old")
    store.put(response("new", at=2))
    assert store.expire(2) == 1
    assert store.get("new")
    assert (store.get("old"), store.events("old", 0)) == (None, None)
    assert store.claim("one") == store.journal("old") == []


def test_a_job_keeps_its_events_and_loses_its_journal_when_it_ends(connect):
    store = connect()
    start_job(store, "a")
    assert store.append("a", Step("one", 1, b"tokens", ["é".encode(), b"2"], b"running"))
    assert (store.journal("a"), store.get("a").body) == ([b"request", b"tokens"], b"running")
    assert (store.events("a", 1), store.events("a", 3)) == (["é".encode(), b"2"], [])
    assert store.append("a", Step("one", 2, b"", [b"3"] * 10_000, b"done", b"answer"))
    assert store.get("a")[-2:] == (b"answer", b"done")
    assert (len(store.events("a", 0)), store.events("a", 10_003)) == (EVENTS_PER_READ, None)
    assert store.journal("a") == store.claim("one") == []
    assert not store.append("a", Step("one", 3, b"late"))


def test_only_the_holder_of_a_job_writes_and_only_at_its_end(connect):
    one, two = connect(), connect()
    start_job(one, "a")
    assert (two.claim("two"), one.claim("one")) == ([], ["a"])
    assert not two.append("a", Step("two", 1, b"x", [b"x"]))
    assert not one.append("a", Step("one", 0, b"x", [b"x"]))
    two.seize("a", "two")
    assert not one.append("a", Step("one", 1, b"x", [b"x"]))
    assert (one.claim("one"), one.events("a", 0)) == ([], [b"created"])
    two.release("two")
    assert one.claim("one") == ["a"]


def test_a_job_goes_to_another_runner_when_its_lease_runs_out(connect, monkeypatch):
    one, two = connect(), connect()
    with monkeypatch.context() as patch:
        for module in (redis, sqlite):
            patch.setattr(module, "LEASE_SECONDS", 0.01)
        start_job(one, "a")
    time.sleep(0.02)
    assert (two.claim("two"), one.claim("one")) == (["a"], [])


def test_space_is_limited_by_key_and_in_all_and_deleting_frees_it(connect):
    store = connect(bytes_per_key=100, bytes_in_all=150)
    store.put(response("a", size=100))
    with pytest.raises(StoreFullError, match="This key"):
        store.put(response("b"))
    with pytest.raises(StoreFullError, match="All keys"):
        store.put(response("b", "bob", size=51))
    assert store.get("b") is None
    store.delete("a")
    store.put(response("b", size=100))


def test_a_job_cannot_outgrow_the_limit_but_can_always_end(connect):
    store = connect(bytes_per_key=100)
    start_job(store, "a")
    with pytest.raises(StoreFullError):
        store.append("a", Step("one", 1, b"x" * 100, [b"lost"]))
    assert store.append("a", Step("one", 1, b"entry", [b"e" * 200], b"failed", b"[]"))
    assert store.events("a", 1) == [b"e" * 200]
    store.delete("a")
    store.put(response("b", size=100))
    with pytest.raises(StoreFullError):
        store.put(response("c"))


def test_unfinished_jobs_are_limited_by_key_and_in_all(connect):
    store = connect(jobs_per_key=1, jobs_in_all=2)
    start_job(store, "a")
    with pytest.raises(StoreFullError, match="This key has 1 unfinished"):
        start_job(store, "b")
    start_job(store, "b", "bob")
    with pytest.raises(StoreFullError, match="together have 2"):
        start_job(store, "c", "cy")
    store.put(response("no job"))


def test_usage_adds_up_by_hour_key_and_model(connect):
    row = UsageRow(1767225600, "ann", 'a "model"', 1, 2**40, 0)
    others = [row._replace(key="bob"), row._replace(hour=row.hour + 3600)]
    connect().add_usage([*others, row])
    store = connect()
    store.add_usage([row])
    doubled = row._replace(requests=2, prompt_tokens=2**41)
    assert store.usage(0, float("inf")) == [doubled, *others]
    assert store.usage(row.hour, row.hour + 3600) == [doubled, others[0]]


def test_tallies_add_up_and_old_ones_go(connect):
    now = int(time.time()) // 3600 * 3600
    tally = Tally(3600, now, "tokens", 'a "key"', 2**40)
    earlier, old = (tally._replace(start=now - 3600 * n) for n in (167, TALLY_PERIODS + 1))
    connect().add_tallies([tally, earlier, old, tally._replace(step=60)])
    store = connect()
    store.add_tallies([tally._replace(amount=-1)])
    assert store.tallies(3600, old.start, now) == [earlier, tally._replace(amount=2**40 - 1)]


def test_drains_are_kept(connect):
    store = connect()
    for name, is_drained in [("a", True), ("a", True), ("b", True), ("b", False), ("c", False)]:
        store.set_drained(name, is_drained)
    assert connect().drained() == {"a"}


def test_responses_leave_redis_half_of_its_memory():
    with RedisServer() as server, asyncio.Runner() as runner:
        server.client.config_set("maxmemory", "16mb")
        store = Blocking(redis.RedisStore(redis_client(server.url), Limits()), runner.run)
        with pytest.raises(StoreFullError, match="maxmemory"):
            for number in range(80):
                store.put(response(str(number), size=100_000))
        assert store.get("0")
        store.close()


def test_deleted_text_leaves_the_append_only_file_of_redis(tmp_path, monkeypatch):
    def on_disk():
        with contextlib.suppress(FileNotFoundError):  # A rewrite is replacing the files.
            return b"".join(path.read_bytes() for path in tmp_path.glob("*/*.aof"))
        return b"private"

    monkeypatch.chdir(tmp_path)  # Where the server writes.
    with RedisServer() as server, asyncio.Runner() as runner:
        server.client.config_set("appendonly", "yes")
        wait_until(lambda: not server.client.info()["aof_rewrite_in_progress"])
        store = Blocking(redis.RedisStore(redis_client(server.url), Limits()), runner.run)
        store.put(response("a", output=b"private"))
        store.delete("a")
        assert b"private" in on_disk()
        store.expire(0)
        wait_until(lambda: b"private" not in on_disk())
        store.close()
