"""A chat request's messages, in OpenAI's shapes and as a job's."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct, field

from worker.coordinator.frontends import fields
from worker.coordinator.frontends.completions.order import note
from worker.coordinator.frontends.completions.responses import FunctionCall
from worker.protocol.job import Message, Role, invalid

MAX_MESSAGES = 16_384

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


class TextPart(Struct, tag="text"):
    text: str


class RefusalPart(Struct, tag="refusal"):
    text: str = field(name="refusal")


class EarlierToolCall(Struct, kw_only=True):
    id: str
    type: Literal["function"] | None = None  # Null where a client joined a stream's deltas.
    function: FunctionCall


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[
        str | list[TextPart | RefusalPart] | None, note("Parts are joined by newlines.")
    ] = None
    refusal: Annotated[str | None, note("Read as more content.")] = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[EarlierToolCall] = []
    tool_call_id: str | None = None
    function_call: Annotated[FunctionCall | None, note("The older form of `tool_calls`.")] = None
    partial: Annotated[bool, note("On a last assistant message: continue its content.")] = False


def supported(messages: Any) -> Any:
    """`fields.supported` for each message. A wrong type is left for `fields.convert` to name."""
    if not isinstance(messages, list):
        return messages
    if len(messages) > MAX_MESSAGES:
        raise invalid("messages", f"takes at most {MAX_MESSAGES} messages")
    return [
        fields.supported(message, ChatMessage, f"messages[{index}].")
        if isinstance(message, dict)
        else message
        for index, message in enumerate(messages)
    ]


def for_job(messages: list[ChatMessage]) -> list[Message]:
    """Raises JobError."""
    converted = []
    older_call_id = None  # The older calls have no ids, but templates pair results with calls.
    for index, message in enumerate(messages):
        _validate(message, f"messages[{index}].", is_last=index == len(messages) - 1)
        calls = message.tool_calls
        if message.function_call:
            older_call_id = f"call{index:05}"
            calls = [*calls, EarlierToolCall(id=older_call_id, function=message.function_call)]
        converted.append(
            Message(
                _ROLES[message.role],
                _text(message),
                name=message.name or None,
                reasoning_content=message.reasoning_content or None,
                tool_calls=[msgspec.to_builtins(call) | {"type": "function"} for call in calls]
                or None,
                tool_call_id=older_call_id if message.role == "function" else message.tool_call_id,
            )
        )
    return converted


def _text(message: ChatMessage) -> str:
    content = message.content or []
    texts = [content] if isinstance(content, str) else [part.text for part in content]
    return "\n".join([*texts, message.refusal] if message.refusal else texts)


def _validate(message: ChatMessage, prefix: str, is_last: bool) -> None:
    if message.partial and not (is_last and message.role == "assistant"):
        raise invalid(prefix + "partial", "is only for a last message by the assistant")
    if message.role == "assistant":
        return
    if message.content is None and message.role != "function":
        raise invalid(prefix + "content", "is required")
    for name in ("tool_calls", "function_call", "reasoning_content", "refusal"):
        if getattr(message, name):
            raise invalid(prefix + name, "is only for the assistant's messages")
