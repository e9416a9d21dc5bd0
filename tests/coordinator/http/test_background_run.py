"""How a run of a background job ends, against a scheduler that follows a script."""

import asyncio
import gc
import json
from contextlib import AsyncExitStack, suppress
from types import SimpleNamespace

import msgspec
import pytest

from tests.support.frontends import PIXEL, token
from worker.coordinator.access.keys import ANONYMOUS, KeyRules, Keys
from worker.coordinator.frontends.responses.request import ResponseRequest
from worker.coordinator.http.responses.archive import Archive, record_of
from worker.coordinator.http.responses.background import Background
from worker.coordinator.http.responses.journal import Journal, Order
from worker.coordinator.http.responses.run import MAX_FAILED_RUNS, Run
from worker.coordinator.http.usage.ledger import Ledger
from worker.coordinator.scheduler.peers import Peers
from worker.coordinator.scheduler.scheduler import Scheduler
from worker.coordinator.service import Finished, Opening, plain_error
from worker.coordinator.settings import CoordinatorSettings
from worker.coordinator.store.sqlite import SqliteStore
from worker.coordinator.store.store import Limits
from worker.coordinator.tasks import cancel_all
from worker.coordinator.tool_images import IMAGE_NOTE
from worker.coordinator.workers.connected_worker import ConnectedWorker
from worker.protocol.features import Features
from worker.protocol.fingerprint import Fingerprint
from worker.protocol.to_coordinator import (
    Error,
    GeneratedText,
    ModelConfig,
    Started,
    WorkerConfig,
    WorkerInfo,
)
from worker.protocol.to_worker import PROTOCOL, JobFrame

ANY = Features(1000, 2000)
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


async def run_job(store, scheduler, is_new=True):
    run = Run(Journal.read(await store.journal("resp_1")), store, "me", lambda: None)
    await run.run(scheduler, lambda: ANONYMOUS, AsyncExitStack(), is_new)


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


def scheduler_with(*workers):
    """A real one. Each worker is its features, and a function from a job to its frames."""
    scheduler = Scheduler(CoordinatorSettings.model_construct(), Peers())
    for features, answer in workers:
        join(scheduler, features, answer)
    return scheduler


def join(scheduler, features, answer):
    def hear(frame):
        for each in answer(frame.job) if isinstance(frame, JobFrame) else ():
            each = msgspec.structs.replace(each, request_id=frame.id)
            asyncio.get_running_loop().call_soon(worker.receive, each)

    info = WorkerInfo(WorkerConfig(ModelConfig("m")), {}, features, protocol=PROTOCOL)
    worker = ConnectedWorker(info, scheduler.update)
    worker.link(hear)


def answer(text, end=None):
    return [Started("", 5), token(text), end or GeneratedText("", text, "eos_token")]


async def stop_once_written(store, scheduler):
    running = asyncio.create_task(run_job(store, scheduler))
    while not (written := Journal.read(await store.journal("resp_1")).written) or not written[1]:
        await asyncio.sleep(0.01)
    await cancel_all([running])


def text_after(story, folder, **fields):
    async def main():
        await put_job(store := SqliteStore(folder, Limits()), **fields)
        await asyncio.wait_for(story(store), 30)
        stored = await store.get("resp_1")
        await store.close()
        assert json.loads(stored.body)["status"] == "completed"
        return json.loads(stored.output)[0]["content"][0]["text"]

    return asyncio.run(main())


def test_a_wrong_result_that_nobody_has_seen_gets_one_more_try(tmp_path):
    tries = [answer("wrong", Error("", "it hid a part", "failed")), answer("right")]

    async def story(store):
        await run_job(store, scheduler_with((ANY, lambda job: tries.pop(0))))

    assert text_after(story, tmp_path, stream=False) == "right"


def test_the_next_coordinator_does_not_go_on_from_a_wrong_result(tmp_path):
    tries = [answer("wrong", Error("", "it hid a part", "failed")), []]

    async def story(store):
        first = asyncio.create_task(run_job(store, scheduler_with((ANY, lambda _: tries.pop(0)))))
        while tries or len(await store.journal("resp_1")) < 2:
            await asyncio.sleep(0.1)
        await cancel_all([first])
        await run_job(store, scheduler_with((ANY, lambda job: answer("right"))))

    assert text_after(story, tmp_path, stream=False) == "right"


def test_unseen_json_begins_again_after_a_restart_and_so_keeps_its_grammar(tmp_path):
    async def story(store):
        await stop_once_written(store, scheduler_with((ANY, lambda job: answer('{"a')[:2])))
        await run_job(store, scheduler_with((ANY, lambda job: answer("{}"))))

    wanted = {"format": {"type": "json_object"}}
    assert text_after(story, tmp_path, stream=False, text=wanted) == "{}"


def test_after_a_restart_the_first_worker_to_return_does_not_have_the_last_word(tmp_path):
    def refuse(job):
        larger = ANY, lambda job: answer("It fits")
        asyncio.get_running_loop().call_later(0.1, join, schedulers[0], *larger)
        return [Error("", "too long", "context_length_exceeded")]

    async def story(store):
        schedulers.append(scheduler_with((Features(10, 20), refuse)))
        await run_job(store, schedulers[0], is_new=False)

    schedulers = []
    assert text_after(story, tmp_path) == "It fits"


@pytest.mark.parametrize("can_see", [False, True])
def test_an_answer_that_began_from_a_note_for_an_image_goes_on_from_that(tmp_path, can_see):
    blind = Features(1000, 2000, {"images": "cannot be seen"})
    image = {"type": "input_image", "image_url": PIXEL}
    result = {"type": "function_call_output", "call_id": "a", "output": [image]}

    def go_on(job):
        return answer(f" {job.messages[-1].content}")

    async def story(store):
        await stop_once_written(store, scheduler_with((blind, lambda job: answer("Read")[:2])))
        await run_job(store, scheduler_with((ANY if can_see else blind, go_on)))

    assert text_after(story, tmp_path, input=[result]) == f"Read {IMAGE_NOTE}"


def background_on(store, scheduler=None, keys=None):
    policy = SimpleNamespace(clients=keys or Keys(ANONYMOUS))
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


def test_a_job_that_waits_ends_when_its_key_is_revoked(tmp_path):
    class Revoking:
        async def submit(self, *_):
            keys.replace({"digest": KeyRules("someone else")})
            return lambda: None

    async def status():
        await put_job(store := SqliteStore(tmp_path, Limits()), key_name=ANONYMOUS.name)
        await store.release("me")
        (background := background_on(store, Revoking(), keys)).start()
        while not (stored := await store.get("resp_1")).output:
            await asyncio.sleep(0.05)
        await background.stop()
        await store.close()
        return json.loads(stored.body)

    keys = Keys(ANONYMOUS)
    assert "may no longer use" in asyncio.run(asyncio.wait_for(status(), 30))["error"]["message"]


def test_a_response_that_says_it_was_not_kept_is_not_kept_late(tmp_path, monkeypatch):
    class Slow(SqliteStore):
        async def put(self, response, first=None):
            await super().put(response, first)
            await asyncio.Future()

    async def keep():
        archive = Archive(store := Slow(tmp_path, Limits()), 1)
        response = Journal(
            Order("resp_1", 0, "id", "ann", "m", ResponseRequest(model="m", input="Hi"))
        ).queued
        await archive.keep("ann", response, [])
        await asyncio.sleep(0)
        found = await store.get("resp_1")
        await store.close()
        return response.store, found

    monkeypatch.setattr("worker.coordinator.http.responses.archive.KEEP_SECONDS", 0.2)
    assert asyncio.run(keep()) == (False, None)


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
