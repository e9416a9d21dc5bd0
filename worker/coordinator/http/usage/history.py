"""The last hour by the minute and the last week by the hour, for the status page's charts."""

import asyncio
import time
from collections import Counter, defaultdict
from typing import Annotated, Literal

from msgspec import Struct

from worker.coordinator.access.keys import KeyRules
from worker.coordinator.scheduler.scheduler import Scheduler
from worker.coordinator.service import note
from worker.coordinator.store.store import Store, Tally, UsageRow
from worker.coordinator.workers.connected_worker import ConnectedWorker

MINUTE, HOUR, DAY = 60, 3600, 86_400

Span = Literal["hour", "day", "week"]
_PERIODS: dict[Span, tuple[int, int]] = {  # Their length and their number.
    "hour": (MINUTE, 60),
    "day": (HOUR, 24),
    "week": (HOUR, 168),
}
_LOADS = ("running", "queued", "slots")  # By model, as counts times milliseconds.


class HistoryView(Struct):
    """Each list has a value for each period, the oldest first. The last period is under way."""

    start: Annotated[int, note("Of the first period, in Unix time.")]
    step: Annotated[int, note("The seconds in a period.")]
    requests: Annotated[dict[str, list[int]], note("By key name. An admin gets every key's.")]
    tokens: Annotated[dict[str, list[int]], note("Of prompts and answers, by key name.")]
    running: Annotated[list[float], note("The mean number of jobs on workers.")]
    queued: Annotated[list[float], note("The mean number of jobs that waited.")]
    slots: Annotated[list[float], note("The mean number of slots of loaded models.")]


def start_of(step: int, moment: float) -> int:
    return int(moment) // step * step


class History:
    """Each coordinator adds its own share, so the store has the fleet's. Raises StoreError."""

    def __init__(self, store: Store, scheduler: Scheduler) -> None:
        self._store, self._scheduler = store, scheduler
        self._unsaved: Counter[tuple[int, int, str, str]] = Counter()
        self._sampled_at = time.monotonic()

    def note_usage(self, row: UsageRow) -> None:
        self._add("requests", row.key, row.requests)
        self._add("tokens", row.key, row.prompt_tokens + row.completion_tokens)

    def sample_load(self) -> None:
        now = time.monotonic()
        elapsed_ms, self._sampled_at = round(1000 * (now - self._sampled_at)), now
        machines: dict[str, list[tuple[str, ConnectedWorker]]] = defaultdict(list)
        for model, queue in self._scheduler.queues.items():
            self._add("queued", model, len(queue.waiting) * elapsed_ms)
            for worker in queue.local_workers.values():
                if worker.warmth == "loaded" or worker.running:
                    machines[worker.identity].append((model, worker))
        for offers in machines.values():
            # A machine's models share its slots, so each gets an even part of the free ones.
            running = sum(worker.running for _, worker in offers)
            free = max(0, max(worker.slots for _, worker in offers) - running) / len(offers)
            for model, worker in offers:
                self._add("running", model, worker.running * elapsed_ms)
                self._add("slots", model, round((worker.running + free) * elapsed_ms))

    async def save(self) -> None:
        """What the store refuses is dropped, and leaves a gap in a chart."""
        tallies = [Tally(*group, amount) for group, amount in self._unsaved.items()]
        self.forget_unsaved()
        if tallies:
            await self._store.add_tallies(tallies)

    def forget_unsaved(self) -> None:
        self._unsaved.clear()

    async def view(self, span: Span, key: KeyRules) -> HistoryView:
        self.sample_load()
        await asyncio.shield(self.save())  # The client may hang up during the write.
        (step, count), now = _PERIODS[span], time.time()
        latest = start_of(step, now)
        start = latest - step * (count - 1)
        loads = {measure: [0.0] * count for measure in _LOADS}
        uses: dict[str, dict[str, list[int]]] = defaultdict(dict)
        for tally in await self._store.tallies(step, start, latest):
            period = (tally.start - start) // step
            if tally.measure in loads:
                if key.is_admin or key.allows(tally.subject):
                    seconds = min(step, max(now - tally.start, 1))
                    loads[tally.measure][period] += round(tally.amount / 1000 / seconds, 3)
            elif key.is_admin or tally.subject == key.name:
                uses[tally.measure].setdefault(tally.subject, [0] * count)[period] = tally.amount
        return HistoryView(start, step, uses["requests"], uses["tokens"], **loads)

    def _add(self, measure: str, subject: str, amount: int) -> None:
        if amount:
            now = time.time()
            for step in (MINUTE, HOUR):
                self._unsaved[step, start_of(step, now), measure, subject] += amount
