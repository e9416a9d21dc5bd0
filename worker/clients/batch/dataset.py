"""The input: a file of conversations, in ShareGPT's spelling or OpenAI's."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, field

from worker.clients.batch.records import Rejected, Turn
from worker.runtime.exits import ConfigError, ExitError
from worker.runtime.inputs import Row, read_rows

_ROLES = {"human": "user", "user": "user", "system": "system"}
_REPLACED_ROLES = ("gpt", "assistant")
_TOOL_ROLES = ("tool", "function", "function_call", "observation")


class _TextPart(Struct):
    type: Literal["text"]
    text: str


class _InputMessage(Struct):
    role: str | None = None
    content: str | list[_TextPart] | None = None
    from_: str | None = field(default=None, name="from")
    value: str | list[_TextPart] | None = None
    tool_calls: Any = None
    function_call: Any = None


class _Conversation(Struct):
    system: str | list[_TextPart] | None = None
    conversations: list[_InputMessage] | None = None
    messages: list[_InputMessage] | None = None


class Dataset:
    """The input file, streamed row by row. It must not change while a run reads it."""

    def __init__(self, path: Path) -> None:
        """Reads the file through, so that a fault of the whole file shows before any request."""
        self.path = path
        self._stamp = self._current_stamp()
        self.size = sum(1 for _ in read_rows(path))
        if not any(isinstance(row.value, dict) for row in read_rows(path)):
            causes = (f": {row.place} {row.problem}" for row in read_rows(path) if row.problem)
            raise ConfigError(f"{path} holds no conversations{next(causes, '.')}")
        with path.open("rb") as file:
            self.sha256 = hashlib.file_digest(file, "sha256").hexdigest()

    def __iter__(self) -> Iterator[Row]:
        for row in read_rows(self.path):
            self._refuse_change()
            yield row
        self._refuse_change()

    def _refuse_change(self) -> None:
        if self._current_stamp() != self._stamp:
            raise ExitError(f"{self.path} changed during the run.")

    def _current_stamp(self) -> tuple[int, int]:
        try:
            status = self.path.stat()
        except OSError as error:
            raise ConfigError(f"Cannot read {self.path}: {error.strerror}") from None
        return status.st_size, status.st_mtime_ns


def prompts_of(row: Row) -> list[Turn]:
    """The system and user turns. Raises Rejected."""
    try:
        given = row.to(_Conversation)
    except ValueError as error:
        raise Rejected("malformed_row", str(error)) from None
    if given.conversations is None and given.messages is None:
        raise Rejected("malformed_row", f"{row.place} has neither `conversations` nor `messages`")
    turns = []
    for number, message in enumerate(given.conversations or given.messages or [], 1):
        place = f"{row.place}: message {number}"
        role = (message.from_ or message.role or "").strip().lower()
        content = message.content if message.value is None else message.value
        if message.tool_calls or message.function_call or role in _TOOL_ROLES:
            raise Rejected("tool_call", f"{place} is a tool call or its result")
        if role in _REPLACED_ROLES:
            continue
        if not role or content is None:
            raise Rejected("malformed_row", f"{place} needs from and value, or role and content")
        if role not in _ROLES:
            raise Rejected("unknown_role", f"{place} has the unknown role {role[:40]!r}")
        turns.append(Turn(_ROLES[role], _text(content)))
    if (system := _text(given.system or "")).strip():
        # Many templates take only one system message, so a row that has both gets them joined.
        opening = [turns.pop(0).content] if turns and turns[0].role == "system" else []
        turns.insert(0, Turn("system", "\n\n".join(dict.fromkeys([system, *opening]))))
    return turns


def _text(content: str | list[_TextPart]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)
