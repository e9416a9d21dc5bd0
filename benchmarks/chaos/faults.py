"""What can go wrong, and a seeded schedule of it.

A fault's `ready` waits until its target is at work. `strike` lasts as long as the fault can still
interrupt an answer, and `mend` then brings the target back. `severity` is from 0 to 1.
"""

import asyncio
import contextlib
import functools
import itertools
import math
import random
import re
import signal
import time
from dataclasses import dataclass

import psutil

from benchmarks.chaos.fleet import IMMORTALS_CONTEXT, TIMEOUT, Fleet
from benchmarks.load_client import LoadClient
from benchmarks.orders import Order
from benchmarks.process import PATIENCE, until
from worker.coordinator.redis.mailbox import LEASE_SECONDS, REDIS_TIMEOUT
from worker.protocol.job import MAX_DEATHS
from worker.runtime import tether

# A wire that is silent hides a restart until a check is overdue. Real models take longer to load.
_LOADING_SECONDS = 4
_LONG_OUTAGE_SECONDS = 11


@dataclass
class Fault:
    fleet: Fleet
    target: object
    severity: float
    problem: str | None = None  # What `strike` saw the product do wrong.
    hidden_deaths = 0  # That a poison caused beyond its three, each behind a lost link.
    every = 1  # Rounds. Faults that keep much of the fleet away for long come less often.
    may_be_skipped = True  # While a victim is under another fault. Otherwise it waits its turn.

    @property
    def victims(self):
        """What no other fault may have meanwhile."""
        return [self.target]

    async def mend(self):
        pass

    def excuse(self, coordinator, reply):
        """One of `verdict.EXCUSED`, if this fault is allowed to have failed that request."""


class WorkerFault(Fault):
    every = 6

    @staticmethod
    def targets(fleet):
        return fleet.mortals

    async def ready(self):
        await self.target.link.carries_answers()

    async def mend(self):
        async with self.fleet.models_are_right:
            await self.target.process.start()


class KillWorker(WorkerFault):
    async def strike(self):
        self.target.process.kill()


class TerminateWorker(WorkerFault):
    async def strike(self):
        await self.target.process.terminate()


class LinkFault(Fault):
    @staticmethod
    def targets(fleet):
        return [fleet.veteran, *fleet.workers]  # Twice as often where leaks would show.

    async def ready(self):
        await self.target.link.carries_answers()


class CutLink(LinkFault):
    async def strike(self):
        self.target.link.cut(self.severity)


class FlapLink(LinkFault):
    """Some links last for a few answers, and some end before the worker has caught up."""

    every = 2

    async def strike(self):
        ends_at = time.monotonic() + 4 + 4 * self.severity
        while time.monotonic() < ends_at:
            self.target.link.cut(random.random())
            await asyncio.sleep(random.choice([0.01, 0.1, 1]) * random.random())


class SilenceLink(LinkFault):
    async def strike(self):
        self.target.link.silence()
        await asyncio.sleep(TIMEOUT + 1)


class ServerFault(Fault):
    @staticmethod
    def targets(fleet):
        return fleet.servers

    async def ready(self):
        await self.target.logs("began", since=self.target.log_size)


class KillServer(ServerFault):
    async def strike(self):
        self.target.kill()
        await asyncio.sleep(_LONG_OUTAGE_SECONDS if self.severity > 0.9 else self.severity)
        await self.target.start()


class KillMachinesServer(KillServer):
    every = 4

    @staticmethod
    def targets(fleet):
        return fleet.machine_servers

    async def ready(self):
        """At any moment: the other machine may have all the work."""


class KillMachine(Fault):
    every = 6

    @staticmethod
    def targets(fleet):
        return fleet.machines

    async def ready(self):
        """At any moment: the other machine may have all the work."""

    async def strike(self):
        self.target.kill()

    async def mend(self):
        await self.target.start()


class StallServer(ServerFault):
    async def strike(self):
        self.target.signal(signal.SIGSTOP)
        await asyncio.sleep(TIMEOUT * (0.75 + self.severity))  # Mostly past the timeout.
        self.target.signal(signal.SIGCONT)


class SickenServer(ServerFault):
    async def strike(self):
        with self.target.flagged("sick"):
            await asyncio.sleep(0.5 + TIMEOUT * self.severity)


class HalfSickenServer(ServerFault):
    """It passes every check and trial, so only real work shows it."""

    every = 2

    async def strike(self):
        with self.target.flagged("half-sick"):
            await asyncio.sleep(2 + 6 * self.severity)


class SwapModel(ServerFault):
    async def strike(self):
        async with self.fleet.models_are_right:
            self.target.kill()
            if any(self.target in wire.peers for wire in self.fleet.server_wires):
                await asyncio.sleep(_LOADING_SECONDS)
            with self.target.flagged("swapped"):
                await self.target.start()
                await asyncio.sleep(0.5 + TIMEOUT * self.severity)
                self.target.kill()
        await self.target.start()


class StartBesideWrongModel(Fault):
    """With another tokenizer the worker can tell. With the same one, only a coordinator can."""

    every = 4

    @staticmethod
    def targets(fleet):
        return [fleet.spare_server]

    async def ready(self):
        await self.fleet.veteran.link.carries_answers()

    async def strike(self):
        server, is_foreign = self.target, self.severity > 0.5
        server.kill()
        tokenizer = server.flagged("foreign") if is_foreign else contextlib.nullcontext()
        with server.flagged("swapped"), tokenizer:
            await server.start()
            newcomer = await self.fleet.start_newcomer(ready=" is serving |Set MODEL_ID")
            await asyncio.sleep(TIMEOUT)
            server.kill()
        since = newcomer.log_size
        await server.start()
        if is_foreign:  # It has only stood by, and needs no restart.
            await newcomer.logs(" is serving ", since)
        await asyncio.sleep(1)
        await newcomer.terminate()


class KillSafetyServer(Fault):
    @staticmethod
    def targets(fleet):
        return [fleet.safety_server]

    async def ready(self):
        await self.fleet.veteran.link.carries_answers()

    async def strike(self):
        self.target.kill()
        await asyncio.sleep(0.5 + TIMEOUT * self.severity)

    async def mend(self):
        await self.target.start()


class SupervisorFault(Fault):
    """Only the worker brings its own server back."""

    every = 4

    @staticmethod
    def targets(fleet):
        return [fleet.supervisor]

    async def ready(self):
        await self.target.link.carries_answers()

    async def _family(self):
        """The tether, then the server. The worker's other children check schemas."""

        def found():
            with contextlib.suppress(psutil.Error):
                for child in self.target.process.stats.children():
                    if tether.__file__ in child.cmdline() and child.children():
                        return [child, *child.children()]
            return None

        return await until(found, "its server")

    async def _signal_server(self, number):
        worker, (*_, server) = self.target.process, await self._family()
        since = worker.log_size
        with contextlib.suppress(psutil.NoSuchProcess):
            server.send_signal(number)
        await worker.logs(r"(?s)Starting it again.* is healthy", since)


class KillOwnServer(SupervisorFault):
    async def strike(self):
        await self._signal_server(signal.SIGKILL)


class FreezeOwnServer(SupervisorFault):
    async def strike(self):
        await self._signal_server(signal.SIGSTOP)


class KillSupervisor(SupervisorFault):
    async def strike(self):
        family = await self._family()
        self.target.process.kill()
        await until(lambda: all(map(_has_ended, family)), "a killed worker's server to end")

    async def mend(self):
        await self.target.process.start()


def _has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


class Poison(Fault):
    """A request that kills whatever reads it. It alone may fail."""

    async def ready(self):
        await self.fleet.veteran.link.carries_answers()

    async def _send(self, order, preface=()):
        fields = {"n": 4 if self.severity > 0.5 else 1, "stream": False, "stream_options": None}
        async with LoadClient(patience=MAX_DEATHS * PATIENCE) as client:  # It waits for restarts.
            url, messages = self.fleet.coordinators[0].url, [*preface, *order.messages]
            return await client.chat(url, messages, order.story, **fields)

    def _judge(self, order, reply, deaths, lost_links=0):
        """A lost link is forgiven when its worker returns, and so may hide a death."""
        self.hidden_deaths = min(max(0, deaths - MAX_DEATHS), lost_links)
        has_hung = reply.error == repr(TimeoutError())
        is_unstopped = deaths - lost_links >= MAX_DEATHS and reply.may_retry
        if has_hung or is_unstopped or deaths - lost_links > MAX_DEATHS:
            self.problem = f"{order.story} caused {deaths} deaths, and ended as: {reply.error}"


class PoisonServers(Poison):
    every = 4

    @staticmethod
    def targets(fleet):
        return [fleet.safe_server]  # No other fault has it, so one poison is about at a time.

    async def strike(self):
        order = Order(f"poison-{self.severity}", is_poison=True)
        reply = await self._send(order)
        servers = [self.fleet.safe_server, self.fleet.spare_server, *self.fleet.servers]
        servers.append(self.fleet.supervisor.process)  # Its log holds its server's.
        deaths = sum(server.log().count(f"crashed of {order.story} ") for server in servers)
        lost_link = rf"\(request {order.story}\): (its link|.* coordinator|.* Redis) was lost"
        lost_links = len(re.findall(lost_link, self.fleet.coordinators[0].log()))
        self._judge(order, reply, deaths, lost_links)


class PoisonWorkers(Poison):
    """A mortal is killed as the request reaches it, and started again. Others find it too long."""

    every = 20
    may_be_skipped = False
    _deaths = 0

    @staticmethod
    def targets(fleet):
        return fleet.mortals

    @property
    def victims(self):
        return self.fleet.mortals

    async def strike(self):
        order = Order(f"worker-poison-{self.severity}")
        preface = [{"role": "system", "content": "rain " * IMMORTALS_CONTEXT}]
        async with asyncio.TaskGroup() as restarts:
            with contextlib.ExitStack() as watches:
                for mortal in self.victims:
                    kill = functools.partial(self._kill, mortal, restarts)
                    watches.enter_context(mortal.link.watching(order.story.encode(), kill))
                reply = await self._send(order, preface)
        self._judge(order, reply, self._deaths)

    def _kill(self, mortal, restarts):
        mortal.process.kill()
        self._deaths += 1
        restarts.create_task(self._restart(mortal))

    async def _restart(self, mortal):
        async with self.fleet.models_are_right:
            await mortal.process.start()


class ServerWireFault(Fault):
    @staticmethod
    def targets(fleet):
        return fleet.server_wires

    async def ready(self):
        await self.target.carries_answers()


class CutServerWire(ServerWireFault):
    async def strike(self):
        self.target.cut(self.severity)


class SilenceServerWire(ServerWireFault):
    async def strike(self):
        self.target.silence()
        await asyncio.sleep(TIMEOUT)


class CoordinatorFault(Fault):
    every = 6

    @staticmethod
    def targets(fleet):
        return fleet.coordinators[1:]

    async def ready(self):
        await self.fleet.veteran.link.carries_answers()

    async def mend(self):
        await self.fleet.balancer.start(self.target)


class KillCoordinator(CoordinatorFault):
    _killed_at = -math.inf

    async def strike(self):
        self.fleet.balancer.kill(self.target)
        self._killed_at = time.monotonic()
        await asyncio.sleep(LEASE_SECONDS + 1)

    def excuse(self, coordinator, reply):
        was_open = coordinator is self.target and reply.asked_at < self._killed_at
        return "cut off" if was_open and reply.is_cut_off else None


class TerminateCoordinator(CoordinatorFault):
    async def strike(self):
        await self.fleet.balancer.terminate(self.target)


class KillTwin(Fault):
    """Its background jobs go on at whichever coordinator claims them first."""

    every = 2

    @staticmethod
    def targets(fleet):
        return fleet.twins

    async def ready(self):
        await self.fleet.veteran.link.carries_answers()

    async def strike(self):
        self.target.kill()
        await asyncio.sleep(self.severity * LEASE_SECONDS)

    async def mend(self):
        await self.target.start()


class RedisFault(Fault):
    every = 6

    @staticmethod
    def targets(fleet):
        return [fleet.redis]

    async def ready(self):
        await self.fleet.veteran.link.carries_answers()


class RestartRedis(RedisFault):
    _began_at = _ended_at = math.inf

    async def strike(self):
        self._began_at = time.monotonic()
        self.target.kill()
        await asyncio.sleep(self.severity)
        await self.target.start()
        await asyncio.sleep(2)  # Coordinators try at least once a second.
        self._ended_at = time.monotonic()

    def excuse(self, coordinator, reply):
        is_new = self._began_at - 1 < reply.asked_at < self._ended_at
        is_clear = reply.error.startswith("HTTP 503") and "Redis" in reply.error
        return "refused" if is_new and is_clear else None


class StallRedis(RedisFault):
    async def strike(self):
        self.target.signal(signal.SIGSTOP)
        await asyncio.sleep(self.severity * REDIS_TIMEOUT / 2)
        self.target.signal(signal.SIGCONT)


_COMMON_KINDS = (
    KillWorker,
    TerminateWorker,
    CutLink,
    FlapLink,
    SilenceLink,
    KillServer,
    KillMachinesServer,
    KillMachine,
    StallServer,
    SickenServer,
    HalfSickenServer,
    SwapModel,
    StartBesideWrongModel,
    KillSafetyServer,
    KillOwnServer,
    FreezeOwnServer,
    KillSupervisor,
    PoisonServers,
    PoisonWorkers,
    CutServerWire,
    SilenceServerWire,
)
KINDS = (*_COMMON_KINDS, KillTwin)
REDIS_KINDS = (*_COMMON_KINDS, KillCoordinator, TerminateCoordinator, RestartRedis, StallRedis)


def kinds_for(fleet):
    return REDIS_KINDS if fleet.redis else KINDS


def schedule(seed, fleet):
    """Endless rounds. The first has every kind once, and later ones those that are due."""
    rng = random.Random(seed)
    for number in itertools.count():
        due = [kind for kind in kinds_for(fleet) if number % kind.every == 0]
        for kind in rng.sample(due, len(due)):
            yield kind(fleet, rng.choice(kind.targets(fleet)), rng.random())


def tour(seed, fleet, kinds):
    rng = random.Random(seed)
    return [kind(fleet, rng.choice(kind.targets(fleet)), rng.random()) for kind in kinds]
