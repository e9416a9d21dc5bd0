"""Builds a job's messages and tools, which have one shape whatever a client's API calls them."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any, Literal

from msgspec.structs import replace

from worker.coordinator.frontends.fields import Object
from worker.protocol.job import GenerateJob, Image, Message, Role, invalid

MAX_MESSAGES = 16_384

Part = str | Image


def message_of(role: Role, parts: Iterable[Part], **others: Any) -> Message:
    """`Message.parts` is set only beside an image, as not every worker knows it."""
    parts = list(parts)
    texts = [part for part in parts if isinstance(part, str)]
    return Message(role, "\n".join(texts), parts=parts if len(texts) < len(parts) else [], **others)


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
    return messages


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
