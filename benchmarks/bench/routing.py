"""How much of their prompts servers must prefill, when chats share long system prompts."""

import asyncio
import random
import re
import statistics

from benchmarks.bench import chats
from benchmarks.load_client import LoadClient
from benchmarks.orders import Order
from benchmarks.rig import Rig, joined

_SERVERS, _CLIENTS, _CHATS, _TURNS = 4, 24, 96, 6
_SYSTEM_PROMPTS = [chats.filler(29_000, f"system {n}") for n in range(12)]  # 6,000 tokens each.
_ORDER = Order(interval=0.02, uses_cache=True)


async def measure(rig, options):
    rows = [
        {"fleet": "a worker for each server"} | await _fleet(1, options.redis),
        {"fleet": "one worker for all"} | await _fleet(_SERVERS, options.redis),
    ]
    return {f"{_CHATS} chats under {len(_SYSTEM_PROMPTS)} system prompts, {_SERVERS} servers": rows}


async def _fleet(servers_per_worker, with_redis):
    async with Rig() as rig, LoadClient() as client:  # Each fleet starts with empty caches.
        coordinators = await rig.service(await rig.redis() if with_redis else None)
        servers = [await rig.server(f"server-{n}", "vllm") for n in range(_SERVERS)]
        firsts = range(0, _SERVERS, servers_per_worker)
        for first in firsts:
            await rig.worker(
                [coordinators[first % len(coordinators)]],
                servers[first : first + servers_per_worker],
                f"worker-{first}",
                MAX_PARALLEL_REQUESTS=_CLIENTS * servers_per_worker,
            )
        await joined(coordinators, len(firsts))
        seeds = iter(range(_CHATS))
        urls = [coordinator.url for coordinator in coordinators]
        await asyncio.gather(*(_keep_chatting(client, urls, seeds) for _ in range(_CLIENTS)))
        counts = [re.findall(r"prefilled (\d+) of (\d+)", server.log()) for server in servers]
    prefilled = sum(int(missed) for pairs in counts for missed, _ in pairs)
    loads = [sum(int(total) for _, total in pairs) for pairs in counts]
    return {
        "prefilled share": prefilled / sum(loads),
        "busiest server, times the mean": max(loads) / statistics.mean(loads),
    }


async def _keep_chatting(client, urls, seeds):
    for seed in seeds:
        rng = random.Random(seed)
        messages = [{"role": "system", "content": rng.choice(_SYSTEM_PROMPTS)}]
        for _ in range(_TURNS):
            question = f"{chats.filler(700, rng.random())} {_ORDER.question}"
            messages.append({"role": "user", "content": question})
            reply = await client.chat(rng.choice(urls), messages, max_tokens=rng.randint(5, 30))
            reply.checked()
            messages.append({"role": "assistant", "content": chats.filler(80, rng.random())})
            await asyncio.sleep(rng.random() / 2)
