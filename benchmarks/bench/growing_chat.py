"""The first token of an agent's chat, which is sent again with each new turn."""

from benchmarks.bench import chats
from benchmarks.bench.figures import percentile_ms
from benchmarks.bench.setups import behind_coordinator
from benchmarks.orders import Order

_TURNS, _MESSAGE_CHARACTERS = 40, 2000  # About 32,000 words.


async def measure(rig, options):
    server = await rig.server(dialect="vllm")
    redis = await rig.redis() if options.redis else None
    client, url = await behind_coordinator(rig, server, redis)
    history = chats.turns(_TURNS + 3 * options.repeats, _MESSAGE_CHARACTERS)
    replies = [
        (await client.chat(url, history[:end] + Order().messages, max_tokens=2)).checked()
        for end in range(2 * _TURNS, len(history) + 1, 2)
    ]
    rows = [
        {
            "turn": name,
            "prompt tokens": part[-1].prompt_tokens,
            "first token p50 ms": percentile_ms([each.first_token_seconds for each in part], 50),
        }
        for name, part in {"the first": replies[:1], "each later one": replies[1:]}.items()
    ]
    return {"A growing chat, through coordinator and worker": rows}
