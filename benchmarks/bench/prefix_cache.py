"""What a real llama-server's prefix cache saves in a chat that outgrows its context."""

import re

from benchmarks.bench import chats
from benchmarks.bench.setups import behind_coordinator
from benchmarks.rig import Rig
from tests.support.real_servers import llama_server
from tests.support.vocabularies import smol_folder

_CONTEXT = 512
_MESSAGE_CHARACTERS = 50  # The context then holds about 16 turns.


async def measure(rig, options):
    cuts = {"in steps, by the worker": _cut_in_steps, "by one turn at a time": _cut_by_turns}
    rows = [{"cut": name} | await _chat(ask, options.turns) for name, ask in cuts.items()]
    return {f"Prompt tokens over {options.turns} turns, in a context of {_CONTEXT}": rows}


async def _chat(ask, turns):
    history = chats.turns(turns, _MESSAGE_CHARACTERS)
    async with Rig() as rig:  # A server of its own, so that each chat starts with an empty cache.
        server = rig.enter_context(
            llama_server("--ctx-size", str(_CONTEXT), "--parallel", "1", "--metrics")
        )
        client, url = await behind_coordinator(rig, server, TOKENIZER_ID=smol_folder())
        sent = 0
        for end in range(1, len(history), 2):
            sent += (await ask(client, url, history[:end])).checked().prompt_tokens
        async with client.http.get(f"{server.url}/metrics") as response:
            metrics = await response.text()
    processed = int(float(re.search(r"^llamacpp:prompt_tokens_total (\S+)", metrics, re.M)[1]))
    return {"sent": sent, "processed": processed, "cached %": 100 * (1 - processed / sent)}


async def _cut_in_steps(client, url, messages):
    return await client.chat(url, messages, max_tokens=1, truncate=True)


async def _cut_by_turns(client, url, messages):
    """Drops the oldest turn until the worker, whose budget is the same, stops refusing."""
    for start in range(0, len(messages), 2):
        reply = await client.chat(url, messages[start:], max_tokens=1)
        if "context_length_exceeded" not in (reply.error or ""):
            break
    return reply
