"""Builds a job's messages and tools, which have one shape whatever a client's API calls them."""

import base64
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby
from typing import Any, Literal

from msgspec.structs import replace

from worker.coordinator.frontends.fields import Object
from worker.protocol.job import GenerateJob, Image, Message, Role, invalid

MAX_MESSAGES = 16_384

Part = str | Image

_FILE_NOTE = "[The tool returned a file ({}), which cannot be shown to you.]"
_TEXT_TYPES = ("text/", "application/json")


def message_of(role: Role, parts: Iterable[Part], **others: Any) -> Message:
    """`Message.parts` is set only beside an image, as not every worker knows it."""
    parts = list(parts)
    texts = [part for part in parts if isinstance(part, str)]
    return Message(role, "\n".join(texts), parts=parts if len(texts) < len(parts) else [], **others)


def file_text(media_type: str, data: str, role: Role, param: str) -> str:
    """What the model reads in place of a file in base64. Raises JobError.

    An agent would send a tool's file again in every later request, so that is never refused.
    """
    if media_type.startswith(_TEXT_TYPES):
        with suppress(ValueError):
            return base64.b64decode(data).decode("utf-8-sig")
    if role == "tool":
        return _FILE_NOTE.format(media_type[:100] or "of an unknown type")
    raise invalid(param, "must be plain text in UTF-8. No PDF is read, and no URL or file fetched")


def data_url_text(url: str, role: Role, param: str) -> str:
    """The same for a file as OpenAI's APIs carry it."""
    head, found, data = url.partition(";base64,")
    return file_text(head.removeprefix("data:") if found else "", data, role, param)


def results_in_call_order(messages: list[Message]) -> list[Message]:
    """Clients send results as their tools finish, but many templates pair them by position."""
    ordered: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        own = list(run)
        ordered += _sorted_results(own, ordered[-1]) if is_result and ordered else own
    return ordered


def _sorted_results(results: list[Message], asked: Message) -> list[Message]:
    calls = asked.tool_calls or ()
    places = {call["id"]: place for place, call in enumerate(calls)}
    if len(places) < len(calls) or any(each.tool_call_id not in places for each in results):
        return results  # Without ids that tell them apart, their position is all there is.
    return sorted(results, key=lambda result: places[result.tool_call_id])


def earlier_call(call_id: str, name: str, arguments: str) -> Object:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _joined(role: Role, pieces: list[Message]) -> Message:
    """One turn, from the pieces in which an API spells its text, reasoning and calls."""
    thoughts = [piece.reasoning_content for piece in pieces if piece.reasoning_content]
    return message_of(
        role,
        (part for piece in pieces for part in piece.parts or [piece.content] if part),
        reasoning_content="\n".join(thoughts) or None,
        tool_calls=[call for piece in pieces for call in piece.tool_calls or ()] or None,
    )


def turns(pieces: Iterable[Message], joined_roles: set[Role]) -> list[Message]:
    """Joins each run of pieces that have one of these roles."""
    messages: list[Message] = []
    for role, run in groupby(pieces, lambda piece: piece.role):
        own = list(run)
        messages += [_joined(role, own)] if role in joined_roles else own
    return results_in_call_order(messages)


def function_tool(
    name: str, description: str | None, parameters: Object | None, strict: bool
) -> Object:
    """In the shape and the order of keys that chat templates were trained on."""
    function = {"name": name, "description": description, "parameters": parameters}
    given = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": given | ({"strict": True} if strict else {})}


def with_tools(
    job: GenerateJob,
    tools: list[Object],
    choice: Literal["auto", "none", "required"],
    name: str | None = None,
    allowed: list[str] | None = None,
) -> GenerateJob:
    """`name` is the tool to call. Tools that are not `allowed` are left out. Raises JobError."""
    if allowed is not None:
        names = set(allowed)
        tools = [tool for tool in tools if _name_of(tool) in names]
        if not names.issubset(map(_name_of, tools)):
            raise invalid("tool_choice", "allows a function that is not in tools")
    if not tools and choice != "required":
        return job
    return replace(job, tools=tools, tool_choice=choice, tool_name=name)


def _name_of(tool: Object) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None  # The worker names what is wrong with such a tool.
