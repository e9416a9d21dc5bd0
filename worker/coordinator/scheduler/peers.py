"""The other coordinators, as a scheduler sees them."""

import time
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import TYPE_CHECKING

from worker.coordinator.scheduler.fleet_log import FleetLog
from worker.coordinator.scheduler.router import Placement
from worker.coordinator.workers.connected_worker import ConnectedWorker

if TYPE_CHECKING:
    from worker.coordinator.scheduler.model_queue import ModelQueue
    from worker.coordinator.scheduler.scheduler import Scheduler


class Peers:
    """As it stands, there are none. Real ones put their workers and backlogs into the queues."""

    outage: str | None = None  # Why they cannot be reached.

    def joined(self, scheduler: "Scheduler") -> AbstractAsyncContextManager[None]:
        """Serve, and close the workers' links, inside this."""
        return nullcontext()

    def now(self) -> float:
        """By a clock that all of them share."""
        return time.monotonic()

    def news_delay(self) -> float:
        """The time in which they usually hear of a change."""
        return 0

    def notice(self, queue: "ModelQueue", worker: ConnectedWorker | None) -> None:
        """The queue's backlog, and the worker if one is given, may have changed."""

    def notice_placement(self, model: str, placement: Placement) -> None:
        """So that all of them route by the same prefixes."""

    def announce(self, news: FleetLog) -> None:
        """For their status pages."""

    def count_in_transit(self, model: str) -> int:
        """Jobs on their way to a peer, which may yet return them."""
        return 0

    async def catch_up(self) -> None:
        """Let news that is on its way arrive, before a request is refused."""

    async def stop_hosting(self) -> None:
        """Return once none of their jobs runs here."""
