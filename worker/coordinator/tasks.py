"""Ends tasks that talk to Redis."""

import asyncio


async def cancel_all(tasks: list[asyncio.Task[None]]) -> None:
    """Repeats until they have ended: under Python 3.11, redis-py can swallow a cancellation."""
    while running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running, timeout=0.1)
