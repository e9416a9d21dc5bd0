"""Sample turns, rendered by a model's own template and cut down to what the model would write."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from worker.text.families.family import Call

# A chat, the template's variables, and whether to add the generation prompt. May raise anything.
Render = Callable[[Sequence[Mapping[str, Any]], Mapping[str, Any], bool], str]

QUESTION, THOUGHT, ANSWER, TOOL, RESULT = (f"sample{number}" for number in range(5))
PARAMETERS = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "description": "A number."},
        "text": {"type": "string", "description": "A text."},
    },
    "required": ["count", "text"],
}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": TOOL, "description": "A tool.", "parameters": PARAMETERS},
    }
]
_CALL_ID = "a1b2c3d4e"  # Mistral's templates take no other shape.
_THINKING_ON = {"enable_thinking": True, "thinking": True}
_BRACKETED = r"<[^<>\s]+>|\[/?[A-Z][A-Z_]{2,}\]"

# Templates disagree on where a message keeps its reasoning.
_WAYS_TO_THINK: list[dict[str, Any]] = [
    *({key: THOUGHT} for key in ("reasoning_content", "reasoning", "thinking", "thought")),
    {"content": [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}]},
]


class SampleTurns:
    """Each sample is what follows the question in a chat. It is empty if the template raises."""

    def __init__(self, render: Render, tokens: Iterable[str]) -> None:
        self._render = render
        longest_first = sorted(filter(str.strip, tokens), key=len, reverse=True)
        marker = "|".join([_BRACKETED, *map(re.escape, longest_first)])
        self.marker = re.compile(marker)
        self._piece = re.compile(rf"{marker}|\w+|.", re.DOTALL)

        self.prompt = self._after_question([], _THINKING_ON, add_generation_prompt=True)
        self.answer = self._after_question([{"role": "assistant", "content": ANSWER}], _THINKING_ON)

    def with_thought(self) -> str:
        """An answer after a thought. Some templates keep a thought only before a call."""
        for calls in ({}, {"tool_calls": [_tool_call({})]}):
            for way in _WAYS_TO_THINK:
                message = {"role": "assistant", "content": ANSWER, **way, **calls}
                variables = _THINKING_ON | ({"tools": _TOOLS} if calls else {})
                sample = self._after_question([message], variables)
                if THOUGHT in sample and not re.search(f"['\"]{THOUGHT}", sample):  # Not a repr.
                    return sample
        return ""

    def with_calls(self, call: Call, times: int = 1) -> str:
        """A call and its result. Empty if the template does not show the call."""
        result = {"role": "tool", "content": RESULT, "tool_call_id": _CALL_ID}
        for arguments in (call.arguments, json.dumps(call.arguments)):
            for content in ("", None):
                turn = {"role": "assistant", "content": content}
                message = turn | {"tool_calls": [_tool_call(arguments)] * times}
                for messages in ([message, result], [message]):
                    sample = self._after_question(messages, {"tools": _TOOLS})
                    if TOOL in sample and "count" in sample.partition(TOOL)[2]:
                        return sample
        return ""

    def beyond(self, text: str, other: str) -> str:
        """The text from where it differs from the other, never from the middle of a marker."""
        for own, others in zip(
            self._piece.finditer(text), self._piece.findall(other), strict=False
        ):
            if own[0] != others:
                return text[own.start() :]
        return text[len(other) :]

    def _after_question(
        self,
        messages: list[Any],
        variables: Mapping[str, Any],
        add_generation_prompt: bool = False,
    ) -> str:
        chat = [{"role": "user", "content": QUESTION}, *messages]
        try:
            rendered = self._render(chat, variables, add_generation_prompt)
        except Exception:  # A template can raise anything.
            return ""
        return rendered.rpartition(QUESTION)[2] if QUESTION in rendered else ""


def _tool_call(arguments: object) -> dict[str, Any]:
    return {"id": _CALL_ID, "type": "function", "function": {"name": TOOL, "arguments": arguments}}
