"""A server's process, a model on it, and the state machine that both have for their health."""

import math
from collections import deque
from enum import Enum
from typing import Literal, Protocol

from cachetools import LRUCache
from loguru import logger

from worker.engine.servers.server import Server
from worker.protocol.limits import Limit

_SUCCESSES_PER_STEP = 4


class State(Enum):
    OUT = "out"
    SERVING = "serving"
    IN_DOUBT = "in doubt"  # It may have restarted, so it gets no new work until it is checked.


Event = Literal["passed", "doubted", "failed"]


class Health:
    def __init__(self) -> None:
        self.state = State.OUT
        self.problem: str | None = "not checked yet"  # Why it is out.
        self.outages = 0

    def meet(self, event: Event, problem: str | None = None) -> bool:
        """Returns whether that changed anything."""
        before = self.state, self.problem
        if event == "passed":
            self.state, self.problem = State.SERVING, None
        elif event == "failed":
            self.outages += self.state is not State.OUT
            self.state, self.problem = State.OUT, problem
        elif self.state is State.SERVING:
            self.state = State.IN_DOUBT
        return before != (self.state, self.problem)


class Program(Protocol):
    """A server that the worker runs itself, and may stop while it is idle."""

    @property
    def is_resting(self) -> bool:
        """From before it is stopped until it is up again. Its models stay on offer, cold."""

    def wake(self) -> None:
        """Start it if it rests, and return once it is up. Raises ServerError."""


class ServerProcess:
    """It is serving while its health route answers. Its deployments share its slots."""

    def __init__(self, url: str, slots: int | None) -> None:
        self.url = url
        self.health = Health()
        self.deployments: list[Deployment] = []
        self.program: Program | None = None
        self.has_stopped_working = False  # It answers, but a model that worked fails its trial.
        self.doubted_at = -math.inf  # Only a check that began later can lift the doubt.
        self.slots = slots  # From the settings or the probe. None: the server decides.
        self.leased = 0
        self.attempts = 0  # Loads, and the leases whose request has been sent.
        self.leased_at = -math.inf
        self._throttle = math.inf
        self._successes = 0

    @property
    def is_resting(self) -> bool:
        return self.program is not None and self.program.is_resting

    @property
    def max_slots(self) -> int:
        servers = [deployment.server for deployment in self.deployments]
        # A router's models each report their own, and each queues what it cannot take.
        if reported := max((server.info.slots or 0 for server in servers), default=0):
            return min(reported, self.slots or reported)
        return self.slots or max((server.dialect.usual_slots for server in servers), default=1)

    @property
    def usable_slots(self) -> int:
        return int(min(self.max_slots, self._throttle))

    @property
    def has_room(self) -> bool:
        is_up = self.health.state is State.SERVING or self.is_resting
        return is_up and self.leased < self.usable_slots

    def back_off(self) -> None:
        """Carry fewer requests at once. A request that fails alone says nothing about that."""
        lower = max(self.leased - 1, self.usable_slots // 2)
        if self.leased > 1 and lower < self.usable_slots:
            self._throttle, self._successes = lower, 0
            logger.warning("{} is overloaded; lowering its slots to {}", self.url, lower)

    def note_success(self) -> None:
        self.has_stopped_working = False
        self._successes += 1
        if self._successes >= max(self._throttle, _SUCCESSES_PER_STEP):
            higher = self._throttle + max(1, self._throttle // 4)
            self._throttle = higher if higher < self.max_slots else math.inf
            self._successes = 0


class Deployment:
    """One model on one server. It is serving once it has shown that it is right and that it works.

    It goes out with its process.
    """

    def __init__(self, server: Server, process: ServerProcess) -> None:
        self.server = server  # Speaks to the process about this model.
        self.process = process
        self.health = Health()
        self.has_served = False
        self.is_on_demand = False  # Only a job may load its model, so it comes in without a trial.
        self.is_proven = False  # It has passed a trial since it last came in.
        self.jobs = 0  # Those that are in their turn, and so keep its model loaded.
        self.is_trial_due = False
        self.failures = 0  # In a row, with no output between them.
        self.failed_requests: deque[str | None] = deque(maxlen=1024)  # Their ids.
        # Of those that got no first token: why, by their id and the process's outages until then.
        self.silences = LRUCache[tuple[str | None, int], str](1024)
        self.reported_limit: Limit | None = None  # When it last passed a check.
        self.probed_limit: Limit | None = None
        process.deployments.append(self)

    @property
    def problem(self) -> str | None:
        return self.health.problem

    @property
    def is_healthy(self) -> bool:
        return self.health.state is not State.OUT
