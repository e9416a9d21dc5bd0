"""The worker's peak memory, with its child processes, under the costliest requests."""

import asyncio
import collections
import contextlib
import json
import random
import time

import psutil

from benchmarks.load_client import LoadClient
from benchmarks.orders import Order
from benchmarks.rig import MODEL, joined

_CONTEXT = 2**17  # The scripted server reports as much.
_SAMPLE_SECONDS = 0.02
_CHAT, _COUNT = "/v1/chat/completions", "/v1/messages/count_tokens"


def _chinese(characters, seed):
    return "".join(map(chr, random.Random(seed).choices(range(0x4E00, 0x9FFF), k=characters)))


def _words(characters, seed):
    words = ["alpha ", "beta, ", "gamma ", "of ", "the ", "12 ", "sea. "]
    return "".join(random.Random(seed).choices(words, k=characters // 5))[:characters]


def _chat(text, **fields):
    messages = [{"role": "user", "content": f"{text} {Order().question}"}]
    return _CHAT, {"messages": messages, "max_tokens": 1} | fields


def _count(text):
    return _COUNT, {"messages": [{"role": "user", "content": text}]}


def _costly_schema(seed):
    patterns = [{"pattern": f"^[a-z]{{1,{2000 + n}}}{seed}$"} for n in range(2000)]
    function = {"name": "f", "strict": True, "parameters": {"allOf": patterns}}
    return _chat("", tools=[{"type": "function", "function": function}])


def _long_with_emoji(seed):
    """One emoji makes Python keep four bytes for each character."""
    return _chat(f"{seed} 🙂 {_words(10**6, seed) * 15} 🙂", truncate=True)


def _mix():
    sizes = [10_000, 80_000, 330_000] * 4
    return [
        *(_chat(_chinese(size, seed)) for seed, size in enumerate(sizes)),
        *map(_costly_schema, range(4)),
        *map(_long_with_emoji, range(5)),
        _chat(_chinese(5_000_000, 0), truncate=True),
    ]


_LOADS = {
    "counting 6 MB of Chinese": lambda: [_count(_chinese(2_000_000, 0))],
    "cutting 15 MB of Chinese": lambda: [_chat(_chinese(5_000_000, 0), truncate=True)],
    "4 MB of spaces": lambda: [_chat(" " * 4_000_000)],
    "8 schemas that are too costly": lambda: [*map(_costly_schema, range(8))],
    "6 chats of 15 MB with emoji": lambda: [*map(_long_with_emoji, range(6))],
    "22 large requests of all these kinds": _mix,
}


async def measure(rig, options):
    coordinator = await rig.coordinator(COORDINATOR_QUEUE_TIMEOUT=600)
    worker = await rig.worker(
        [coordinator], [await rig.server()], MAX_PARALLEL_REQUESTS=32, MAX_TOTAL_LENGTH=_CONTEXT
    )
    await joined([coordinator])
    rows = [{"load": "none", "statuses": "", "seconds": 0.0, "peak MiB": _mebibytes(worker)}]
    async with LoadClient() as client:
        for name, compose in _LOADS.items():
            posts = [_post(client, coordinator.url + path, body) for path, body in compose()]
            began_at, peak, statuses = time.monotonic(), 0, asyncio.gather(*posts)
            while not statuses.done():
                peak = max(peak, _mebibytes(worker))
                await asyncio.sleep(_SAMPLE_SECONDS)
            counts = sorted(collections.Counter(statuses.result()).items())
            rows.append(
                {
                    "load": name,
                    "statuses": ", ".join(f"{count} x {status}" for status, count in counts),
                    "seconds": time.monotonic() - began_at,
                    "peak MiB": peak,
                }
            )
    return {f"One worker with a context of {_CONTEXT:,} tokens, one load after another": rows}


async def _post(client, url, body):
    data = json.dumps({"model": MODEL} | body, ensure_ascii=False).encode()
    async with client.http.post(url, data=data, timeout=None) as response:
        await response.read()
        return response.status


def _mebibytes(worker):
    total = 0
    for process in (worker.stats, *worker.stats.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total // 2**20
