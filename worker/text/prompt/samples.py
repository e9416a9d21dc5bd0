"""Chats to try a template with. Each text is one that no template would write by itself."""

from typing import Any, NamedTuple

from worker.text.prompt.formats import Chat

SYSTEM, QUESTION, ANSWER, FOLLOW_UP, THOUGHT, NAME, TOOL, ARGUMENT, RESULT, UNCALLED_TOOL = (
    f"sample{letter}x" for letter in "abcdefghij"
)
ANY_TEXT = r"sample(?:[a-j]|\d+)x"
CALL_ID = "a1b2c3d4e"
_ALWAYS_TRIED = 16  # A template that shows this many steps is taken to show more of their kind.

ASKED: Chat = [{"role": "user", "content": QUESTION}]
PLAIN: Chat = [
    *ASKED,
    {"role": "assistant", "content": ANSWER},
    {"role": "user", "content": FOLLOW_UP},
]
WITH_SYSTEM: Chat = [{"role": "system", "content": SYSTEM}, *PLAIN]
_PARAMETERS = {
    "type": "object",
    "properties": {"text": {"type": "string", "description": "A text."}},
    "required": ["text"],
}
_FUNCTION = {"description": "A tool.", "parameters": _PARAMETERS}
TOOLS = {
    "tools": [
        {"type": "function", "function": {"name": name, **_FUNCTION}}
        for name in (TOOL, UNCALLED_TOOL)
    ]
}
# As pydantic writes a nested model and an optional field.
_INDIRECT = {
    "type": "object",
    "properties": {
        "nested": {"$ref": "#/$defs/Nested", "description": "A text."},
        "optional": {
            "anyOf": [{"type": "string", "enum": [RESULT]}, {"type": "null"}],
            "description": "A text.",
        },
    },
    "required": ["nested"],
    "$defs": {"Nested": {"type": "object", "properties": {ARGUMENT: {"type": "string"}}}},
}
INDIRECT_TOOLS = {
    "tools": [
        {"type": "function", "function": {"name": TOOL, **_FUNCTION, "parameters": _INDIRECT}}
    ]
}


def tool_loop(call_id: str = CALL_ID, arguments: Any = None, **assistant: str) -> Chat:
    """A question, a call and its result."""
    call = _call(call_id, arguments or {"text": ARGUMENT})
    return [
        *ASKED,
        {"role": "assistant", "content": "", "tool_calls": [call], **assistant},
        {"role": "tool", "content": RESULT, "tool_call_id": call_id},
    ]


class MessageShape(NamedTuple):
    """A message without its texts."""

    role: str
    has_content: bool
    has_reasoning: bool = False
    calls: int = 0
    answers: int | None = None  # For a result: which of the latest calls it belongs to.


Step = tuple[MessageShape, ...]  # A message, and the results of its calls.


def shape_of(chat: Chat) -> tuple[MessageShape, ...]:
    """Without stretches that only repeat what came before, so a long chat has a short shape.

    Each kind of step keeps all of its neighbours, and all kinds that come after it.
    """
    kept: list[Step] = []
    kinds: set[Step] = set()
    neighbours: set[tuple[Step, Step]] = set()
    since_news: set[Step] = set()  # From the last step that showed anything new.
    for step in _steps(chat):
        if step not in kinds:
            kinds.add(step)
            neighbours.clear()
        pair = kept[-1] if kept else (), step
        if pair not in neighbours or len(kept) < _ALWAYS_TRIED:
            neighbours.add(pair)
            since_news.clear()
        while step in since_news:  # The chat has gone round in a circle.
            since_news.remove(kept.pop())
        since_news.add(step)
        kept.append(step)
    return tuple(message for step in kept for message in step)


def _steps(chat: Chat) -> list[Step]:
    steps: list[list[MessageShape]] = []
    places: dict[str, int] = {}
    for m in chat:
        if calls := m.get("tool_calls", ()):
            places = {call.get("id"): place for place, call in enumerate(calls)}
        answers = places.get(m["tool_call_id"]) if "tool_call_id" in m else None
        if m["role"] != "tool" or not steps:
            steps.append([])
        has_reasoning = "reasoning_content" in m
        steps[-1].append(
            MessageShape(m["role"], bool(m["content"]), has_reasoning, len(calls), answers)
        )
    return list(map(tuple, steps))


def chat_of(shape: tuple[MessageShape, ...]) -> tuple[Chat, list[str]]:
    """A chat of this shape, and the texts that its prompt has to show.

    Reasoning is not among them: templates drop old thoughts on purpose.
    """
    texts: list[str] = []

    def text() -> str:
        texts.append(f"sample{len(texts)}x")
        return texts[-1]

    chat = []
    ids_by_place: dict[int | None, str] = {}
    for each in shape:
        message: dict[str, Any] = {"role": each.role, "content": text() if each.has_content else ""}
        if each.has_reasoning:
            message["reasoning_content"] = THOUGHT
        if each.calls:
            ids_by_place = {place: f"{len(texts) + place:09}" for place in range(each.calls)}
            message["tool_calls"] = [_call(id_, {"text": text()}) for id_ in ids_by_place.values()]
        if each.role == "tool":
            message["tool_call_id"] = ids_by_place.get(each.answers, CALL_ID)
        chat.append(message)
    return chat, texts


def _call(call_id: str, arguments: Any) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": TOOL, "arguments": arguments}}
