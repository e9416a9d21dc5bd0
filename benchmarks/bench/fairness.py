"""How long a chat waits while another key keeps every slot busy and the queue long."""

import asyncio
import re

from benchmarks.bench.figures import INTERVAL, percentile_ms
from benchmarks.load_client import LoadClient
from benchmarks.orders import Order, read_stamps
from benchmarks.rig import joined

_SLOTS, _FLOOD, _FLOOD_TOKENS = 4, 100, 50
_KEYS = '[keys.chat]\nkey = "c-key"\n\n[keys.nightly]\nkey = "n-key"\n'
_ORDER = Order(interval=INTERVAL)


async def measure(rig, options):
    server = await rig.server()
    (config := rig.folder / "keys.toml").write_text(_KEYS)
    redis = await rig.redis() if options.redis else None
    coordinators = await rig.service(redis, COORDINATOR_CONFIG_FILE=config)
    await rig.worker(coordinators[-1:], [server], MAX_PARALLEL_REQUESTS=_SLOTS)
    await joined(coordinators)
    chat = await rig.enter_async_context(LoadClient(key="c-key"))
    nightly = await rig.enter_async_context(LoadClient(key="n-key"))

    async def flood(tokens):
        while True:
            (await nightly.chat(coordinators[-1].url, _ORDER.messages, max_tokens=tokens)).checked()

    async with asyncio.TaskGroup() as tasks:
        # Unequal lengths, so that the slots do not all come free at once.
        floods = [tasks.create_task(flood(_FLOOD_TOKENS + n % 20)) for n in range(_FLOOD)]
        replies = []
        for _ in range(4 * options.repeats):
            await asyncio.sleep(0.7)
            reply = await chat.chat(coordinators[0].url, _ORDER.messages, max_tokens=2)
            replies.append(reply.checked())
        for task in floods:
            task.cancel()

    starts = read_stamps(" ".join(re.findall(r"began (\S+)", server.log())))
    # The chat's own start is among those between its arrival and its first token.
    overtaken = [
        sum(reply.asked_at < at <= read_stamps(reply.answer.content)[0] for at in starts) - 1
        for reply in replies
    ]
    waits = [reply.first_token_seconds for reply in replies]
    row = {
        "chats": f"{len(replies)}",
        "first token p50 ms": percentile_ms(waits, 50),
        "longest ms": 1000 * max(waits),
        "got the next free slot": overtaken.count(0),
        "most jobs that went first": max(overtaken),
    }
    return {f"A chat beside {_FLOOD} requests of another key, on {_SLOTS} slots": [row]}
