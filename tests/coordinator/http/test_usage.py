"""Usage, quotas and drains, and how they outlast a coordinator."""

import asyncio
import contextlib
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from tests.support.coordinator import CLIENT_KEY, MODEL, coordinator, wait_until
from tests.support.redis_server import RedisServer
from worker.coordinator.http.responses.background import MAX_QUEUED
from worker.coordinator.http.usage.history import DAY, HOUR, MINUTE, History, start_of
from worker.coordinator.store.sqlite import SqliteStore
from worker.coordinator.store.store import Limits, UsageRow

TEAM = """
keys.ops = { key = "key-ops", admin = true }
keys."@guest" = { key = "key-guest", tokens_per_day = 100 }
"""


@pytest.fixture
def start(request, tmp_path):
    """Each call is another coordinator on the same store."""
    (config := tmp_path / "team.toml").write_text(TEAM)
    settings = {"COORDINATOR_CONFIG_FILE": config, "COORDINATOR_DATA_DIR": tmp_path / "data"}
    with contextlib.ExitStack() as cleanup:
        if getattr(request, "param", None) == "Redis":
            settings["REDIS_URL"] = cleanup.enter_context(RedisServer()).url
        yield lambda: cleanup.enter_context(coordinator(**settings))


def call(hub, key, route, body=None):
    method, headers = "GET" if body is None else "POST", {"Authorization": f"Bearer {key}"}
    return hub.http.request(method, hub.url + route, json=body, headers=headers, timeout=30)


def ask(hub, key, question="Hi"):
    body = {"model": hub.model, "messages": [{"role": "user", "content": question}]}
    return hub.later(call, hub, key, "/v1/chat/completions", body)


def answer(hub, worker, key, prompt_tokens):
    pending, usage = ask(hub, key), {"prompt_tokens": prompt_tokens, "completion_tokens": 2}
    worker.take().start().token("Hello").finish(usage=usage)
    assert pending.result().status_code == 200


def counts(hub, key, query=""):
    """Requests, prompt tokens and completion tokens, by key. The hour may turn meanwhile."""
    totals = {}
    for row in call(hub, key, f"/usage{query}").json()["data"]:
        more = row["requests"], row["prompt_tokens"], row["completion_tokens"]
        totals[row["key"]] = tuple(
            map(sum, zip(totals.get(row["key"], (0, 0, 0)), more, strict=True))
        )
    return totals


def is_drained(hub):
    return hub.get("/status").json()["models"][0]["workers"][0]["is_drained"]


@pytest.mark.parametrize("start", ["SQLite", "Redis"], indirect=True)
def test_usage_quotas_and_drains_outlast_a_stop(start):
    hub = start()
    worker = hub.worker("gpu")
    answer(hub, worker, "key-ops", 7)
    assert call(hub, "key-ops", "/admin/workers/gpu/drain", {}).ok
    assert call(hub, "key-ops", "/admin/workers/gpu/resume", {}).ok
    answer(hub, worker, "key-guest", 97)
    answer(hub, worker, "key-guest", 1)
    assert ask(hub, "key-guest").result().status_code == 429
    assert call(hub, "key-ops", "/admin/workers/gpu/drain", {}).ok
    worker.leave()
    hub.process.terminate()
    assert hub.process.wait(30) == 0

    hub = start()
    refusal = ask(hub, "key-guest").result()
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (429, "quota_exceeded")
    assert int(refusal.headers["Retry-After"]) == pytest.approx(-time.time() % 86_400, abs=30)
    assert counts(hub, "key-ops") == {"ops": (1, 7, 2), "@guest": (2, 98, 4)}
    assert counts(hub, "key-guest") == {"@guest": (2, 98, 4)}
    for span, periods in {"hour": 60, "day": 24, "week": 168}.items():
        [(name, tokens)] = call(hub, "key-guest", f"/history?span={span}").json()["tokens"].items()
        assert (name, len(tokens), sum(tokens)) == ("@guest", periods, 102)
    hub.worker("gpu")
    assert is_drained(hub)


def test_a_second_coordinator_sees_running_answers_and_orders_in_the_store(start):
    """So a kill loses neither, and a successor knows of both."""
    hub, other = start(), start()
    other.worker("gpu")
    worker = hub.worker("gpu")
    ask(hub, "key-guest")
    worker.take().start(prompt_tokens=60).token("Many", tokens=50)
    wait_until(lambda: counts(other, "key-guest") == {"@guest": (1, 60, 50)})
    assert call(hub, "key-ops", "/admin/workers/gpu/drain", {}).ok
    wait_until(lambda: is_drained(other))
    assert call(hub, "key-ops", "/admin/workers/gpu/resume", {}).ok
    wait_until(lambda: not is_drained(other))
    assert ask(other, "key-guest").result().status_code == 429
    assert max(call(hub, "key-ops", "/history").json()["running"]) > 0
    hub.process.kill()


def test_a_used_up_quota_ends_the_background_responses_that_have_not_begun(start):
    def ask_in_background():
        body = {"model": hub.model, "input": "Hi", "background": True}
        return call(hub, "key-guest", "/v1/responses", body).json()["id"]

    def stored(response_id):
        return call(hub, "key-guest", f"/v1/responses/{response_id}").json()

    hub = start()
    worker, begun = hub.worker(slots=2), ask_in_background()
    worker.take().start().token("one")
    ask_in_background()
    costly = worker.take().start().token("Many")
    waiting = [ask_in_background() for _ in range(MAX_QUEUED + 2)]  # In the queue, and before it.
    worker.send(response_type="capacity", slots=1)
    costly.finish(usage={"prompt_tokens": 1, "completion_tokens": 99})
    wait_until(lambda: {stored(each)["status"] for each in waiting} == {"failed"})
    assert "has used its 100 tokens" in stored(waiting[0])["error"]["message"]
    wait_until(lambda: hub.log.count("code=quota_exceeded") == len(waiting))
    assert counts(hub, "key-guest") == {"@guest": (1, 1, 99)}
    hub.process.terminate()
    assert hub.process.wait(30) == 0

    hub = start()
    hub.worker().take().start().token(" two").finish()
    wait_until(lambda: stored(begun)["status"] == "completed")


def test_the_charts_count_the_slots_of_a_machine_once(monkeypatch):
    def queue(*offers):
        workers = [
            SimpleNamespace(identity=machine, slots=slots, running=running, warmth=warmth)
            for machine, slots, running, warmth in offers
        ]
        return SimpleNamespace(waiting=[], local_workers=dict(enumerate(workers)))

    async def add_tallies(tallies):
        for tally in tallies:
            if (tally.step, tally.measure) == (MINUTE, "slots"):
                slots[tally.subject] += tally.amount / 1000

    queues = {
        "busy": queue(("desk", 4, 2, "loaded"), ("rack", 8, 0, "loaded")),
        "idle": queue(("desk", 2, 0, "loaded")),
        "cold": queue(("desk", 2, 0, "cold")),
    }
    clock, slots = SimpleNamespace(time=time.time, monotonic=iter([0, 1]).__next__), Counter()
    monkeypatch.setattr("worker.coordinator.http.usage.history.time", clock)
    history = History(SimpleNamespace(add_tallies=add_tallies), SimpleNamespace(queues=queues))
    history.sample_load()
    asyncio.run(history.save())
    assert slots == {"busy": 3 + 8, "idle": 1}


def test_what_counts_and_how_it_is_given(start):
    hub = start()
    worker = hub.worker()
    client = hub.ask_without_reading(stream=True, messages=[{"role": "user", "content": "x" * 400}])
    work = worker.take().start(prompt_tokens=0).token("Half", tokens=3)  # It has no tokenizer.
    worker.settle()
    client.close()
    worker.receive("cancel")
    work.fail("cancelled")
    assert list(counts(hub, CLIENT_KEY).values()) == [(1, 100, 3)]

    refused = ask(hub, "key-guest")
    worker.take().start(prompt_tokens=5000).fail("context_length_exceeded")
    assert refused.result().status_code == 400
    assert counts(hub, "key-guest") == {"@guest": (1, 0, 0)}

    heading, line = call(hub, "key-guest", "/usage?format=csv").text.splitlines()
    assert heading == "start,key,model,requests,prompt_tokens,completion_tokens"
    assert line.endswith(f":00:00Z,'@guest,{MODEL},1,0,0")
    assert len(counts(hub, "key-ops", "?since=2001-01-01")) == 2
    assert counts(hub, "key-ops", f"?since={time.time() + 3600}") == {}
    assert counts(hub, "key-ops", "?until=2001-01-01T08:00Z") == {}
    for query in (
        "usage?since=yesterday",
        "usage?format=xml",
        "usage?by=week",
        "history?span=year",
    ):
        assert call(hub, "key-ops", f"/{query}").status_code == 400


def test_usage_is_of_the_last_week_by_the_hour_unless_asked_otherwise(start, tmp_path):
    today = start_of(DAY, time.time())
    old, recent = today - 30 * DAY, today - 2 * DAY
    hours = [old, recent + HOUR, recent + 5 * HOUR, recent + DAY]

    async def fill():
        store = SqliteStore(tmp_path / "data", Limits())
        await store.add_usage([UsageRow(hour, "ops", MODEL, 1, 10, 2) for hour in hours])
        await store.close()

    asyncio.run(fill())
    hub = start()

    def requests(query):
        rows = call(hub, "key-ops", f"/usage?{query}").json()["data"]
        return [(row["start"], row["requests"]) for row in rows]

    assert requests("") == [(hour, 1) for hour in hours[1:]]
    assert requests("since=0&by=day") == [(old, 1), (recent, 2), (recent + DAY, 1)]
    assert requests(f"since={hours[1] + 60}&until={hours[2]}") == [(hours[1], 1)]
    assert requests(f"since={hours[2]}&until={hours[2] + 1}&by=day") == [(recent, 2)]
    assert requests(f"until={old + DAY}") == [(old, 1)]
    assert requests(f"since={'9' * 400}") == requests("until=0001-01-01") == []
    assert call(hub, "key-ops", "/usage?by=day").json()["data"][0] == {
        "start": recent,
        "key": "ops",
        "model": MODEL,
        "requests": 2,
        "prompt_tokens": 20,
        "completion_tokens": 4,
    }
