"""A model's own chat template. What it accepts and which markers it uses is found by trying it."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from worker.protocol.job import JobError
from worker.text.prompt.formats import Chat

Apply = Callable[[Chat, Mapping[str, Any]], str]

# <|user|>, </s>, <<SYS>>, <tool_call>, [/INST]: not every marker is a token.
_BRACKETED = r"<<?/?[\w|｜▁]+>>?|\[/?[A-Z][A-Z_]{2,}\]"
_LABEL = r"(?:#+ ?)?[A-Za-z]\w+(?: \w+)*:"  # "### Instruction:", "USER:", "user:"

_SYSTEM, _QUESTION, _ANSWER, _FOLLOW_UP, _TOOL, _RESULT, _NAME = (f"sample{n}" for n in range(7))
_SAMPLE_CHAT = [
    {"role": "user", "content": _QUESTION},
    {"role": "assistant", "content": _ANSWER},
    {"role": "user", "content": _FOLLOW_UP},
]
_SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": _TOOL,
        "description": "A tool.",
        "parameters": {"type": "object", "properties": {}, "required": []},
    },
}


class TemplateFormat:
    name = "template"

    def __init__(self, source: str, apply: Apply, added_tokens: Iterable[str]) -> None:
        """`apply` renders a chat with the generation prompt. Raises JobError if it cannot."""
        self._apply = apply
        with_system = self._try([{"role": "system", "content": _SYSTEM}, *_SAMPLE_CHAT], {})
        with_tools = self._try(_SAMPLE_CHAT, {"tools": [_SAMPLE_TOOL]})
        with_result = self._try([*_SAMPLE_CHAT[:2], {"role": "tool", "content": _RESULT}], {})
        self._keeps_system = _SYSTEM in with_system
        self.renders_tools = _TOOL in with_tools
        self.named_roles = frozenset(filter(self._shows_name_of, ("system", "user", "assistant")))

        sample = self.render(_SAMPLE_CHAT, {})
        # A template may put a marker together from the role's name, so its source is not enough.
        seen = "\n".join([source, sample, with_system, with_tools, with_result])
        tokens = {token for token in added_tokens if token.strip() and token in seen}
        known = [*map(re.escape, sorted(tokens, key=len, reverse=True)), _BRACKETED, _LABEL]
        marker = re.compile("|".join(known))
        after_question = marker.findall(_between(sample, _QUESTION, _ANSWER))
        after_answer = marker.findall(_between(sample, _ANSWER, _FOLLOW_UP))
        rarer_labels = re.findall(rf"({_LABEL})\s*(?:{_SYSTEM}|{_RESULT})", seen)

        self.markers = frozenset(
            [*tokens, *re.findall(_BRACKETED, seen), *after_question, *after_answer, *rarer_labels]
        )
        # Where a single marker parts two turns, it opens the next one rather than ending this one.
        self.end_of_turn: str = after_answer[0] if len(after_answer) > 1 else ""
        self.role_markers = frozenset(after_question + after_answer) - {self.end_of_turn}

    def render(self, chat: Chat, variables: Mapping[str, Any]) -> str:
        loses_text = not self._keeps_system and any(m["role"] == "system" for m in chat)
        if not loses_text and (prompt := self._try(chat, variables)):
            return prompt
        try:
            return self._apply(_fold(chat, self._keeps_system), variables)
        except Exception as error:  # A template can raise anything.
            problem = f"the model's chat template refuses these messages: {error}"
            raise JobError("invalid_request", problem, "messages") from None

    def _shows_name_of(self, role: str) -> bool:
        opening = [{"role": "system", "content": _SYSTEM}] if role == "system" else []
        chat = [m | {"name": _NAME} if m["role"] == role else m for m in opening + _SAMPLE_CHAT]
        return _NAME in self._try(chat, {})

    def _try(self, chat: Chat, variables: Mapping[str, Any]) -> str:
        try:
            return self._apply(chat, variables)
        except Exception:
            return ""


def _between(text: str, start: str, end: str) -> str:
    return text.partition(start)[2].partition(end)[0]


def _fold(chat: Chat, keep_system: bool) -> Chat:
    """Make user and assistant alternate, starting with the user, and lose no text."""
    folded: list[dict[str, Any]] = []
    for message in chat:
        previous_role = folded[-1]["role"] if folded else "system"
        role = message["role"]
        if role == "system" and not (keep_system and previous_role == "system"):
            role = "user"
        if role == "assistant" and previous_role == "system":
            folded.append({"role": "user", "content": ""})
        if folded and role == previous_role != "tool" and "tool_calls" not in folded[-1]:
            content = f"{folded[-1]['content']}\n\n{message['content']}"
            folded[-1] = {**folded[-1], **message, "role": role, "content": content}
        else:
            folded.append({**message, "role": role})
    return folded
