"""How a run of a background job ends, against a scheduler that follows a script."""

import asyncio
import json

import pytest

from tests.support.frontends import token
from worker.coordinator.access.keys import ANONYMOUS
from worker.coordinator.frontends.responses.request import ResponseRequest
from worker.coordinator.http.responses.archive import record_of
from worker.coordinator.http.responses.journal import Journal, Order
from worker.coordinator.http.responses.run import MAX_SETBACKS, Run
from worker.coordinator.service import Opening, plain_error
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


def events_after(runs, folder, **limits):
    async def run_all():
        store = SqliteStore(folder, Limits(**limits))
        request = ResponseRequest(model="m", input="Hi", background=True, stream=True)
        journal = Journal(Order("resp_1", 0, "id", "ann", "m", request))
        await store.put(record_of("ann", journal.queued, []), journal.step("me"))
        for events in runs:
            run = Run(Journal.read(await store.journal("resp_1")), store, "me", lambda: None)
            await run.run(ScriptedScheduler(events), ANONYMOUS, asyncio.Semaphore(), is_new=True)
        stored = await store.events("resp_1", 0)
        await store.close()
        return [json.loads(event.partition(b"data:")[2]) for event in stored]

    return asyncio.run(run_all())


@pytest.mark.parametrize(
    ("events", "has_failed"),
    [([GAVE_UP], True), ([token("more"), GAVE_UP], False), ([NOBODY_CAME], False)],
    ids=["it gets nowhere", "it advances", "it only waits"],
)
def test_only_setbacks_without_progress_end_it(tmp_path, events, has_failed):
    last = events_after([events] * MAX_SETBACKS, tmp_path)[-1]
    assert (last["type"] == "response.failed") == has_failed


def test_an_answer_that_outgrows_the_store_fails_after_what_was_kept(tmp_path):
    runs = [[token("kept"), GAVE_UP], [token("x" * 10_000), GAVE_UP]]
    *_, delta, failed = events = events_after(runs, tmp_path, bytes_per_key=10_000)
    assert (delta["delta"], failed["error"]["code"]) == ("kept", "store_full")
    assert [event["sequence_number"] for event in events] == [*range(len(events))]
