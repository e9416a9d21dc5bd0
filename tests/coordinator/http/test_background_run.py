"""How a run of a background job ends, against a scheduler that follows a script."""

import asyncio
import gc
import json
from contextlib import AsyncExitStack, suppress
from types import SimpleNamespace

import msgspec
import pytest

from tests.support.frontends import token
from worker.coordinator.access.keys import ANONYMOUS, Keys
from worker.coordinator.frontends.responses.request import ResponseRequest
from worker.coordinator.http.responses.archive import Archive, record_of
from worker.coordinator.http.responses.background import Background
from worker.coordinator.http.responses.journal import Journal, Order
from worker.coordinator.http.responses.run import MAX_FAILED_RUNS, Run
from worker.coordinator.http.usage.ledger import Ledger
from worker.coordinator.service import Finished, Opening, plain_error
from worker.coordinator.store.sqlite import SqliteStore
from worker.coordinator.store.store import Limits
from worker.protocol.fingerprint import Fingerprint
from worker.protocol.to_coordinator import Started

GAVE_UP = plain_error("unavailable", "It was tried 6 times.", "a worker")
NOBODY_CAME = plain_error("unavailable", "No worker took it.")


class ScriptedScheduler:
    def __init__(self, events):
        self._events = events

    async def submit(self, model, job, options, listener, is_repeat):
        if not options.written:
            options.on_opening(Opening(Started("", 5), "a worker", Fingerprint()))
        for event in self._events:
            listener(event)
        return lambda: None


async def put_job(store, response_id="resp_1", key_name="ann", stream=True, **fields):
    asked = {"model": "m", "input": "Hi", "background": True, "stream": stream} | fields
    request = msgspec.convert(asked, ResponseRequest)
    journal = Journal(Order(response_id, 0, "id", key_name, "m", request))
    await store.put(record_of(key_name, journal.queued, []), journal.step("me"))


async def run_job(store, scheduler):
    run = Run(Journal.read(await store.journal("resp_1")), store, "me", lambda: None)
    await run.run(scheduler, ANONYMOUS, AsyncExitStack(), is_new=True, require_quota=lambda: None)


def events_after(runs, folder, **limits):
    async def run_all():
        store = SqliteStore(folder, Limits(**limits))
        await put_job(store)
        for events in runs:
            await run_job(store, ScriptedScheduler(events))
        stored = await store.events("resp_1", 0)
        await store.close()
        return [json.loads(event.partition(b"data:")[2]) for event in stored]

    return asyncio.run(run_all())


@pytest.mark.parametrize(
    ("events", "has_failed"),
    [([GAVE_UP], True), ([token("more"), GAVE_UP], False), ([NOBODY_CAME], False)],
    ids=["it gets nowhere", "it advances", "it only waits"],
)
def test_only_failed_runs_without_progress_end_it(tmp_path, events, has_failed):
    last = events_after([events] * MAX_FAILED_RUNS, tmp_path)[-1]
    assert (last["type"] == "response.failed") == has_failed


def test_an_answer_that_outgrows_the_store_fails_after_what_was_kept(tmp_path):
    runs = [[token("kept"), GAVE_UP], [token("x" * 10_000), GAVE_UP]]
    *_, delta, failed = events = events_after(runs, tmp_path, bytes_per_key=10_000)
    assert (delta["delta"], failed["error"]["code"]) == ("kept", "store_full")
    assert [event["sequence_number"] for event in events] == [*range(len(events))]


def test_an_unseen_answer_that_no_worker_can_continue_begins_again(tmp_path):
    class OtherWeights(ScriptedScheduler):
        async def submit(self, model, job, options, *rest):
            if options.written:
                raise plain_error("invalid_request", "The model now has other weights.")
            return await super().submit(model, job, options, *rest)

    async def run_both():
        await put_job(store := SqliteStore(tmp_path, Limits()), stream=False)
        for events in [token("old"), GAVE_UP], [token("new"), Finished("eos_token", None)]:
            await run_job(store, OtherWeights(events))
        stored = await store.get("resp_1")
        await store.close()
        return json.loads(stored.output)

    assert [item["content"][0]["text"] for item in asyncio.run(run_both())] == ["new"]


@pytest.mark.parametrize("is_strict", [True, False])
def test_a_strict_call_that_nobody_watches_is_held_back_for_another_try(tmp_path, is_strict):
    tools = [{"type": "function", "name": "clock", "strict": is_strict}]
    streamed = []

    class Noting(ScriptedScheduler):
        async def submit(self, model, job, options, *rest):
            streamed.append(options.is_streamed)
            return await super().submit(model, job, options, *rest)

    async def run_once():
        await put_job(store := SqliteStore(tmp_path, Limits()), stream=False, tools=tools)
        await run_job(store, Noting([NOBODY_CAME]))
        await store.close()

    asyncio.run(run_once())
    assert streamed == [not is_strict]


def background_on(store, scheduler=None):
    policy = SimpleNamespace(clients=Keys(ANONYMOUS))
    return Background(Archive(store, 1), scheduler, policy, Ledger(store, None), 4, lambda *_: None)


def test_stopping_outlasts_a_store_that_swallows_a_cancellation(tmp_path):
    async def main():
        store, claims = SqliteStore(tmp_path, Limits()), asyncio.Queue()

        async def claim(runner):
            claims.put_nowait(runner)
            with suppress(asyncio.CancelledError):
                await asyncio.Future()
            return []

        store.claim = claim
        background = background_on(store)
        background.start()
        await claims.get()
        await asyncio.wait_for(background.stop(), 10)
        assert claims.empty()
        await store.close()

    asyncio.run(main())


def test_a_cancel_is_not_undone_by_another_that_has_just_begun(tmp_path):
    class Contested(SqliteStore):
        async def append(self, response_id, step):
            rival = asyncio.create_task(background_on(self).cancel(response_id))
            await asyncio.sleep(0)  # Its seizure is now on its way.
            await self.get(response_id)
            rival.cancel()
            return await super().append(response_id, step)

    async def cancel():
        await put_job(store := Contested(tmp_path, Limits()))
        await asyncio.wait_for(background_on(store).cancel("resp_1"), 5)
        stored = await store.get("resp_1")
        await store.close()
        return json.loads(stored.body)["status"]

    assert asyncio.run(cancel()) == "cancelled"


def test_jobs_that_wait_for_their_turn_are_not_in_memory(tmp_path):
    class BusyScheduler:
        submitted = asyncio.Event()

        async def submit(self, *_):
            self.submitted.set()
            return lambda: None

    async def count_loaded():
        store, scheduler = SqliteStore(tmp_path, Limits()), BusyScheduler()
        for number in range(5):
            await put_job(store, f"resp_waiting{number}", ANONYMOUS.name)
        await store.release("me")
        (background := background_on(store, scheduler)).start()
        await scheduler.submitted.wait()
        await asyncio.sleep(0.1)
        gc.collect()
        orders = [
            it for it in gc.get_objects() if type(it) is Order and "waiting" in it.response_id
        ]
        await background.stop()
        await store.close()
        return len(orders)

    assert asyncio.run(count_loaded()) == 1
