"""Stands for the load balancer between clients and coordinators."""

import asyncio
import itertools

_PRE_STOP_SECONDS = 0.3  # As in Kubernetes: for requests that were routed just before.


class Balancer:
    def __init__(self, coordinators):
        self._ready = list(coordinators)
        self._turns = itertools.count()

    def pick(self):
        return self._ready[next(self._turns) % len(self._ready)]

    def kill(self, coordinator):
        self._ready.remove(coordinator)
        coordinator.kill()

    async def terminate(self, coordinator):
        self._ready.remove(coordinator)
        await asyncio.sleep(_PRE_STOP_SECONDS)
        await coordinator.terminate()

    async def start(self, coordinator):
        await coordinator.start()
        self._ready.append(coordinator)
