"""The background jobs that this coordinator holds. The store says which those are.

A run that ends before its response does, for whatever reason, is started again from the journal.
So a restart, a failed write and a lost lease all have the same cure.
"""

import asyncio
import math
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from weakref import WeakValueDictionary

from worker.coordinator.access.access_policy import AccessPolicy
from worker.coordinator.access.keys import ANONYMOUS, KeyRules
from worker.coordinator.frontends.responses.request import InputItem
from worker.coordinator.http.errors import RefusalError
from worker.coordinator.http.record import RequestRecord
from worker.coordinator.http.responses.archive import Archive, record_of
from worker.coordinator.http.responses.journal import Journal, Order, key_and_model
from worker.coordinator.http.responses.run import Run
from worker.coordinator.http.usage.ledger import Ledger
from worker.coordinator.scheduler.scheduler import Scheduler
from worker.coordinator.store.store import StoredResponse, StoreError
from worker.coordinator.tasks import cancel_all
from worker.runtime.logs import log_bug

MAX_QUEUED = 16  # Of one key's jobs for one model, so that the queue keeps room for its chats.
_CLAIM_SECONDS = 0.5
_POLL_SECONDS = 0.1  # For the events that another coordinator writes.
_FAILURE_PAUSE_SECONDS = 2
_RELEASE_SECONDS = 1
_LAST_READ_SECONDS = 120  # After a stop. A job may wait for days, and readers can resume elsewhere.
_CANCELLER = "cancel"  # One runner for all, or two cancels could keep taking it from each other.
_LAST_EVENT = re.compile(rb"event: response\.(completed|incomplete|failed)\n")


class Background:
    def __init__(
        self,
        archive: Archive,
        scheduler: Scheduler,
        policy: AccessPolicy,
        ledger: Ledger,
        queue_size: int,
        account: Callable[[RequestRecord, str], None],
    ) -> None:
        self._archive, self._store = archive, archive.store
        self._scheduler, self._keys, self._account = scheduler, policy.clients, account
        self._ledger = ledger
        self._most_queued = max(1, min(MAX_QUEUED, queue_size // 4))
        self._runner = secrets.token_hex(8)
        self._is_on = False
        self._readers_leave_at = math.inf
        self._chores: list[asyncio.Task[None]] = []
        self._runs: dict[str, asyncio.Task[None]] = {}  # By response id.
        self._news = WeakValueDictionary[str, asyncio.Event]()  # By response id.
        self._lines = WeakValueDictionary[tuple[str, str], asyncio.Semaphore]()  # By key and model.

    def start(self) -> None:
        self._is_on = self._archive.is_on
        self._chores = [asyncio.create_task(self._archive.expire_forever())]
        if self._is_on:
            self._chores.append(asyncio.create_task(self._claim_forever()))

    async def stop(self) -> None:
        """Leave the jobs to the next coordinator. Their events can still be read here."""
        self._is_on = False
        self._readers_leave_at = time.monotonic() + _LAST_READ_SECONDS
        await cancel_all([*self._chores, *self._runs.values()])
        with suppress(StoreError, TimeoutError):  # The leases then run out.
            await asyncio.wait_for(self._store.release(self._runner), _RELEASE_SECONDS)

    async def accept(self, order: Order, given: list[InputItem]) -> StoredResponse:
        """Returns once the job is stored. Raises StoreError."""
        journal = Journal(order)
        stored = record_of(order.key_name, journal.queued, given)
        await self._store.put(stored, journal.step(self._runner))
        self._start(stored.id, is_new=True)
        return stored

    async def cancel(self, response_id: str) -> None:
        """Whoever runs it can write no more, and stops at its next step or claim."""
        while True:
            await self._store.seize(response_id, _CANCELLER)
            self._interrupt(response_id)
            if not (run := await self._load(response_id, _CANCELLER)):
                return
            await run.cancel()
            self._note_end(run, response_id)

    async def follow(self, response_id: str, start: int) -> AsyncIterator[list[bytes]]:
        """Its events from that number on, and now and then none. Raises StoreError."""
        while time.monotonic() < self._readers_leave_at:
            news = self._news.setdefault(response_id, asyncio.Event())
            if (events := await self._store.events(response_id, start)) is None:
                if not await self._store.get(response_id):
                    raise StoreError("The response was deleted, or has expired")
                return
            start += len(events)
            yield events
            if events and _LAST_EVENT.match(events[-1]):
                return
            if not events:
                is_here = response_id in self._runs
                with suppress(TimeoutError):
                    await asyncio.wait_for(news.wait(), 1 if is_here else _POLL_SECONDS)
        raise StoreError("This coordinator has stopped")

    async def _claim_forever(self) -> None:
        while True:
            earlier = dict(self._runs)  # The reply may not know of those accepted meanwhile.
            try:
                held = await self._store.claim(self._runner)
            except StoreError as error:
                self._archive.warn(error)
            else:
                for response_id in earlier.keys() - held:
                    self._interrupt(response_id)
                for response_id in held:
                    self._start(response_id, is_new=False)
            await asyncio.sleep(_CLAIM_SECONDS)

    def _start(self, response_id: str, is_new: bool) -> None:
        if self._is_on and response_id not in self._runs:
            task = self._runs[response_id] = asyncio.create_task(self._run(response_id, is_new))
            task.add_done_callback(lambda _: self._runs.pop(response_id))

    def _interrupt(self, response_id: str) -> None:
        if task := self._runs.get(response_id):
            task.cancel()

    async def _run(self, response_id: str, is_new: bool) -> None:
        try:
            if not (line := await self._line_of(response_id)):
                return
            async with AsyncExitStack() as turn:
                await turn.enter_async_context(line)  # Until then, its input stays in the store.
                if not (run := await self._load(response_id, self._runner)):
                    return
                await run.run(self._scheduler, partial(self._admit, run), turn, is_new)
            self._note_end(run, response_id)
        except Exception as error:
            if isinstance(error, StoreError):
                self._archive.warn(error)
            else:
                log_bug(f"The background response {response_id} failed", error)
            await asyncio.sleep(_FAILURE_PAUSE_SECONDS)

    async def _line_of(self, response_id: str) -> asyncio.Semaphore | None:
        """Where it waits for its turn in the queue. None if it has ended."""
        if not (entries := await self._store.journal(response_id)):
            return None
        line = asyncio.Semaphore(self._most_queued)
        return self._lines.setdefault(key_and_model(entries), line)

    async def _load(self, response_id: str, runner: str) -> Run | None:
        if not (entries := await self._store.journal(response_id)):
            return None
        journal = await asyncio.to_thread(Journal.read, entries)  # It may be a long answer.
        return Run(journal, self._store, runner, partial(self._tell_readers, response_id))

    def _admit(self, run: Run) -> KeyRules:
        """While a job waits, its key may be revoked or use up its quota. Raises RefusalError."""
        keys = [ANONYMOUS] if self._keys.is_open else self._keys.by_digest.values()
        key = next((key for key in keys if key.name == run.record.key_name), None)
        if not (key and key.allows(run.record.stats.model)):
            message = "The key that asked for this response may no longer use its model."
            raise RefusalError(403, "model_not_allowed", message)
        if not run.has_begun:
            self._ledger.require_quota(key)
        return key

    def _note_end(self, run: Run, response_id: str) -> None:
        if run.has_ended:
            self._account(run.record, f"Background {response_id}")

    def _tell_readers(self, response_id: str) -> None:
        if news := self._news.pop(response_id, None):
            news.set()
