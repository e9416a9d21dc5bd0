"""What can go wrong, and a seeded schedule of it.

A fault's `ready` waits until its target is at work. `strike` lasts as long as the fault can still
interrupt an answer, and `mend` then brings the target back. `severity` is from 0 to 1.
"""

import asyncio
import random
import signal
from dataclasses import dataclass

from tests.load.chaos.fleet import TIMEOUT
from worker.servers.failures import RETRY_SECONDS


@dataclass
class Fault:
    target: object
    severity: float

    async def mend(self):
        pass


class WorkerFault(Fault):
    @staticmethod
    def targets(fleet):
        return fleet.mortals

    async def ready(self):
        await self.target.link.carries_answers()

    async def mend(self):
        await self.target.process.start()


class KillWorker(WorkerFault):
    async def strike(self):
        self.target.process.kill()


class TerminateWorker(WorkerFault):
    async def strike(self):
        self.target.process.signal(signal.SIGTERM)
        if code := await self.target.process.exit_code():
            raise RuntimeError(f"{self.target.name} exited with {code} after SIGTERM")


class LinkFault(Fault):
    @staticmethod
    def targets(fleet):
        return [fleet.veteran, *fleet.workers]  # Twice as often where leaks would show.

    async def ready(self):
        await self.target.link.carries_answers()


class CutLink(LinkFault):
    async def strike(self):
        self.target.link.cut(self.severity)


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
        outlasts_retries = self.severity > 0.9
        await asyncio.sleep(RETRY_SECONDS + 1 if outlasts_retries else self.severity)
        await self.target.start()


class StallServer(ServerFault):
    async def strike(self):
        self.target.signal(signal.SIGSTOP)
        await asyncio.sleep(TIMEOUT * (0.75 + self.severity))  # Mostly past the timeout.
        self.target.signal(signal.SIGCONT)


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


KINDS = (
    KillWorker,
    TerminateWorker,
    CutLink,
    SilenceLink,
    KillServer,
    StallServer,
    CutServerWire,
    SilenceServerWire,
)


def schedule(seed, fleet):
    """Endless rounds, each with every kind once."""
    rng = random.Random(seed)
    while True:
        for kind in rng.sample(KINDS, len(KINDS)):
            yield kind(rng.choice(kind.targets(fleet)), rng.random())
