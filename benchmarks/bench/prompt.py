"""Preparing large prompts, and what other streams notice of it."""

import asyncio

from benchmarks.bench import chats
from benchmarks.bench.figures import INTERVAL, percentile_ms, token_times
from benchmarks.bench.setups import behind_hub
from benchmarks.orders import Order
from benchmarks.process import until

_CONTEXT = 4096
_BYSTANDERS = 8
_BYSTANDER = Order(interval=INTERVAL / 4)  # A stall can hide between two tokens.


async def measure(rig, options):
    hub, _ = await behind_hub(
        rig, await rig.server(), MAX_PARALLEL_REQUESTS=_BYSTANDERS + 1, MAX_TOTAL_LENGTH=_CONTEXT
    )
    conversations = {  # Each sample has a text of its own, or the worker's caches would answer.
        "one short message": lambda seed: _one_message(20, seed),
        "100 turns": lambda seed: chats.turns(100, 200, seed) + Order().messages,
        "1,000 turns": lambda seed: chats.turns(1000, 200, seed) + Order().messages,
        "200 kB in one message": lambda seed: _one_message(200_000, seed),
        "2 MB in one message": lambda seed: _one_message(2_000_000, seed),
    }
    rows = []
    for name, compose in conversations.items():
        samples = [await _prepare(hub, compose(f"{name} {n}")) for n in range(options.repeats)]
        seconds, stalls = zip(*samples, strict=True)
        rows.append(
            {
                "conversation": name,
                "p50 ms": percentile_ms(seconds, 50),
                "others' longest delay ms": 1000 * max(stalls),
            }
        )
    return {f"From sending a job to its prompt, cut to a context of {_CONTEXT:,} tokens": rows}


def _one_message(characters, seed):
    return [{"role": "user", "content": f"{chats.filler(characters, seed)} {Order().question}"}]


async def _prepare(hub, messages):
    others = [await hub.send(_BYSTANDER.messages, _CONTEXT) for _ in range(_BYSTANDERS)]
    await until(lambda: all(other.reply.arrivals for other in others), "the other streams")
    pending = await hub.send(messages, 1)
    reply = (await pending.result()).checked()
    await asyncio.sleep(0.1)  # For the tokens that were held up.
    for other in others:
        await hub.cancel(other)
    times = token_times([await other.result() for other in others])
    stall = max(arrived - sent for sent, arrived in times if arrived > reply.asked_at)
    return pending.started_at - reply.asked_at, stall
