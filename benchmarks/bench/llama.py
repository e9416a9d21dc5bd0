"""A real llama-server's chat endpoint, against the same chat through coordinator and worker."""

import statistics

from benchmarks.bench.setups import behind_coordinator
from benchmarks.load_client import LoadClient
from tests.support.real_servers import llama_server
from tests.support.vocabularies import smol_folder

_MESSAGES = [{"role": "user", "content": "Write a very long story about a river."}]
_TOKENS = 32  # Many short pairs, so that a change in the machine's speed hits both alike.


async def measure(rig, options):
    server = rig.enter_context(llama_server("--ctx-size", "1024", "--parallel", "1"))
    _, url = await behind_coordinator(rig, server, TOKENIZER_ID=smol_folder())
    # llama-server closes a connection after a stream, without saying so.
    client = await rig.enter_async_context(LoadClient(reuses_connections=False))

    async def rate(url):
        reply = (await client.chat(url, _MESSAGES, temperature=0, max_tokens=_TOKENS)).checked()
        return reply.answer.completion_tokens / (reply.arrivals[-1][0] - reply.asked_at)

    await rate(url)  # Warms up, and puts the prompt in the server's cache for both.
    direct, relayed = [], []
    for repeat in range(10 * options.repeats):
        pair = [(direct, server.url), (relayed, url)]
        for rates, target in reversed(pair) if repeat % 2 else pair:
            rates.append(await rate(target))
    ratios = [ours / theirs for ours, theirs in zip(relayed, direct, strict=True)]
    series = {"direct tokens/s": direct, "relayed tokens/s": relayed, "relayed / direct": ratios}
    return {
        f"llama-server, greedy answers of up to {_TOKENS} tokens": [
            {
                "figure": name,
                "median": statistics.median(values),
                "lowest": min(values),
                "highest": max(values),
            }
            for name, values in series.items()
        ]
    }
