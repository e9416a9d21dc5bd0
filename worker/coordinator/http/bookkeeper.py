"""Keeps usage, history and drains in step with the store, which may fail at any time."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from loguru import logger

from worker.coordinator.access.access_policy import AccessPolicy
from worker.coordinator.http.usage.history import History
from worker.coordinator.http.usage.ledger import Ledger
from worker.coordinator.scheduler.scheduler import Scheduler
from worker.coordinator.store.store import Store, StoreError
from worker.coordinator.workers.connected_worker import readable_name
from worker.runtime.logs import log_bug

_ROUND_SECONDS = 1
_HISTORY_SECONDS = 15  # Even an idle fleet has slots to note, and should leave its disk in peace.


class Bookkeeper:
    def __init__(
        self, store: Store, scheduler: Scheduler, policy: AccessPolicy, has_peers: bool
    ) -> None:
        self.history = History(store, scheduler)
        self.ledger = Ledger(store, self.history)
        self._store, self._scheduler, self._keys = store, scheduler, policy.clients
        self._has_peers = has_peers
        self._drained: set[str] | None = None  # As the store last had them.
        self._unsaved_drains: dict[str, bool] = {}
        self._is_saving_drains = asyncio.Lock()
        self._history_due_at = 0.0
        self._problem: str | None = None  # So that it is logged once.

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Serve inside this, so that drains and quotas hold from the first request."""
        await self._do_round()
        rounds = asyncio.create_task(self._do_rounds(is_over := asyncio.Event()))
        try:
            yield
        finally:
            is_over.set()  # Cancelling a write would leave open whether it was done.
            await rounds
            self._history_due_at = 0
            await self._do_round()

    async def keep_drain(self, worker_name: str, is_drained: bool) -> None:
        """If the store fails, the order holds in memory and is saved later."""
        self._unsaved_drains[readable_name(worker_name)] = is_drained
        with suppress(StoreError):
            await self._save_drains()

    async def _do_rounds(self, is_over: asyncio.Event) -> None:
        while not is_over.is_set():
            try:
                await asyncio.wait_for(is_over.wait(), _ROUND_SECONDS)
            except TimeoutError:
                await self._do_round()

    async def _do_round(self) -> None:
        try:
            self.history.sample_load()
            await self._save_drains()
            await self._read_drains()
            await self.ledger.save()
            if any(key.tokens_per_day for key in self._keys.by_digest.values()):
                await self.ledger.read_today()
            if time.monotonic() >= self._history_due_at:
                self._history_due_at = time.monotonic() + _HISTORY_SECONDS
                await self.history.save()
            self._problem = None
        except StoreError as error:
            self.history.forget_unsaved()
            if self._problem != str(error):
                logger.warning("Usage and drains are kept only in memory for now. {}", error)
            self._problem = str(error)
        except Exception as error:
            log_bug("Keeping usage and drains failed", error)

    async def _save_drains(self) -> None:
        async with self._is_saving_drains:
            for name, is_drained in list(self._unsaved_drains.items()):
                await self._store.set_drained(name, is_drained)
                if self._unsaved_drains[name] == is_drained:
                    del self._unsaved_drains[name]

    async def _read_drains(self) -> None:
        """Peers tell each other of orders. Without Redis, a successor has only the store."""
        if self._has_peers and self._drained is not None:
            return
        drained = await self._store.drained()
        for name in (drained ^ (self._drained or set())) - self._unsaved_drains.keys():
            self._scheduler.restore_drain(name, name in drained)
        self._drained = drained
