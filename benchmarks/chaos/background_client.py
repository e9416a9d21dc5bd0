"""Asks for a story in the background, hangs up now and then, and resumes wherever it can."""

import asyncio
import contextlib
import random

import aiohttp
import msgspec

from benchmarks.load_client import TimedReply
from benchmarks.process import PATIENCE
from benchmarks.rig import MODEL
from benchmarks.stories import STOP

_MOST_EVENTS_AT_ONCE = 40
_ENDS = ("completed", "incomplete", "failed", "cancelled")


def can_ask_for(story):
    """The Responses API has no stop strings."""
    return STOP not in "".join(text for _, text in story.tokens)


async def ask(http, coordinators, story, messages):
    """Every event is read twice, and must be the same both times."""
    reply, body = TimedReply(), _body(story.request, messages)
    try:
        async with asyncio.timeout(2 * PATIENCE):
            events = await _read(http, coordinators, body, None, _MOST_EVENTS_AT_ONCE)
            again = await _read(http, coordinators, body, events[0]["response"]["id"], 10**6)
    except (TimeoutError, LookupError) as error:
        reply.error = repr(error)
        return reply
    _fold(events, reply)
    if again != events or [it["sequence_number"] for it in events] != [*range(len(events))]:
        reply.error = "its events changed, or have gaps"
    return reply


async def _read(http, coordinators, body, response_id, most_at_once):
    events = []
    while not (events and events[-1].get("response", {}).get("status") in _ENDS):
        url = f"{random.choice(coordinators).url}/v1/responses"
        if events:
            response_id = events[0]["response"]["id"]
        if response_id:
            after = events[-1]["sequence_number"] if events else -1
            request = http.get(f"{url}/{response_id}?stream=true&starting_after={after}")
        else:
            request = http.post(url, json=body)
        wanted = len(events) + random.randint(1, most_at_once)
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with request as response:
                if response.status not in (200, 503):
                    raise LookupError(f"HTTP {response.status}: {await response.text()}")
                async for line in response.content:
                    if line.startswith(b"data:") and line.endswith(b"\n"):
                        events.append(msgspec.json.decode(line.removeprefix(b"data:")))
                    if len(events) == wanted:
                        break
        await asyncio.sleep(random.random() / 10)
    return events


def _body(chat, messages):
    body = {"model": MODEL, "input": messages, "background": True, "stream": True}
    body |= {name: chat.get(name) for name in ("tool_choice", "presence_penalty")}
    body["max_output_tokens"] = chat.get("max_tokens")
    body["tools"] = [{"type": "function"} | tool["function"] for tool in chat.get("tools", ())]
    if wanted := chat.get("response_format"):
        body["text"] = {"format": {"type": "json_schema"} | wanted["json_schema"]}
    return body


def _fold(events, reply):
    answer, response = reply.answer, events[-1]["response"]
    for event in events:
        match event:
            case {"type": "response.output_text.delta"}:
                answer.content += event["delta"]
            case {"type": "response.reasoning_text.delta"}:
                answer.reasoning += event["delta"]
            case {"type": "response.output_item.added", "item": {"name": name}}:
                answer.tool_calls.append([name, ""])
            case {"type": "response.function_call_arguments.delta"}:
                answer.tool_calls[-1][1] += event["delta"]
    if response["status"] not in ("completed", "incomplete"):
        reply.error = f"{response['status']}: {response['error']}"
        return
    answer.completion_tokens = response["usage"]["output_tokens"]
    ending = "tool_calls" if answer.tool_calls else "stop"
    answer.finish_reason = "length" if response["status"] == "incomplete" else ending
