"""Requests and tokens by hour, key and model, and the daily quotas that rest on them."""

import asyncio
import math
import time
from collections import Counter

from worker.coordinator.access.keys import KeyRules
from worker.coordinator.http.errors import RefusalError
from worker.coordinator.http.record import RequestRecord
from worker.coordinator.http.usage.history import DAY, HOUR, History, start_of
from worker.coordinator.store.store import Store, UsageRow

_Sums = dict[tuple[int, str, str], UsageRow]  # By hour, key and model.


class Ledger:
    """Counts in memory, so that no request waits for the store. Its coroutines raise StoreError.

    A request is counted while it runs, or a kill would lose all of a long answer.
    """

    def __init__(self, store: Store, history: History) -> None:
        self._store, self._history = store, history
        self._running: dict[RequestRecord, UsageRow | None] = {}  # With what is counted so far.
        self._unsaved: _Sums = {}
        self._daily_tokens: Counter[tuple[int, str]] = Counter()  # By day and key name.
        self._has_store = asyncio.Lock()  # A row on its way there would count twice, or not at all.

    def admit(self, record: RequestRecord, key: KeyRules) -> None:
        """The caller owes a `settle`. Raises RefusalError."""
        self.require_quota(key)
        self._running[record] = None

    def require_quota(self, key: KeyRules) -> None:
        """Raises RefusalError."""
        now = time.time()
        today = start_of(DAY, now)
        if key.tokens_per_day and self._daily_tokens[today, key.name] >= key.tokens_per_day:
            seconds = math.ceil(today + DAY - now)
            hours, minutes = divmod(math.ceil(seconds / 60), 60)
            message = (
                f"The key {key.name!r} has used its {key.tokens_per_day:,} tokens for today. "
                f"They reset at 00:00 UTC, in {hours} h {minutes} min."
            )
            raise RefusalError(429, "quota_exceeded", message, retry_after=seconds)

    def settle(self, record: RequestRecord) -> None:
        """Of a request that has ended. It counts if a worker had it."""
        counted = self._running.pop(record, None)
        if record.runs_jobs and record.workers:
            self._count(record, counted)

    async def save(self) -> None:
        for record, counted in self._running.items():
            if record.prompt_tokens or record.completion_tokens:  # So its model is settled.
                self._running[record] = self._count(record, counted)
        async with self._has_store:
            rows, self._unsaved = list(self._unsaved.values()), {}
            try:
                if rows:
                    await self._store.add_usage(rows)
            except Exception:
                for row in rows:
                    _add(self._unsaved, row)
                raise

    async def read_today(self) -> None:
        """What earlier coordinators, and those beside this one, have counted too."""
        async with self._has_store:
            stored = await self._store.usage(start_of(DAY, time.time()), math.inf)
            self._daily_tokens.clear()
            for row in [*stored, *self._unsaved.values()]:
                self._add_to_its_day(row)

    async def rows(self, since: float, until: float, step: int) -> list[UsageRow]:
        """Sorted, and summed over periods of `step` seconds."""
        await asyncio.shield(self.save())  # The client may hang up during the write.
        sums: _Sums = {}
        for row in await self._store.usage(since, until):
            _add(sums, row._replace(hour=start_of(step, row.hour)))
        return sorted(sums.values())

    def _count(self, record: RequestRecord, counted: UsageRow | None) -> UsageRow:
        """All of a request goes to one hour, as its last count may correct the earlier ones."""
        hour = start_of(HOUR, time.time())
        counted = counted or UsageRow(hour, record.key_name, record.stats.model, 0, 0, 0)
        prompt, completion = max(record.prompt_tokens, 0), max(record.completion_tokens, 0)
        if record.outcome == "refused" and not completion:
            prompt = 0  # No model has read it.
        total = UsageRow(counted.hour, counted.key, counted.model, 1, prompt, completion)
        if total != counted:
            more = _sum(total, counted, sign=-1)
            _add(self._unsaved, more)
            self._add_to_its_day(more)
            self._history.note_usage(more)
        return total

    def _add_to_its_day(self, row: UsageRow) -> None:
        tokens = row.prompt_tokens + row.completion_tokens
        self._daily_tokens[start_of(DAY, row.hour), row.key] += tokens


def _add(sums: _Sums, row: UsageRow) -> None:
    group = row.hour, row.key, row.model
    sums[group] = _sum(sums[group], row) if group in sums else row


def _sum(row: UsageRow, other: UsageRow, sign: int = 1) -> UsageRow:
    return row._replace(
        requests=row.requests + sign * other.requests,
        prompt_tokens=row.prompt_tokens + sign * other.prompt_tokens,
        completion_tokens=row.completion_tokens + sign * other.completion_tokens,
    )
