"""The lines of the output and of its failures file. Every later release must read them."""

from typing import Annotated, Any

from msgspec import Meta, Struct

Id = Annotated[int, Meta(ge=0)]


class Turn(Struct, omit_defaults=True):
    role: str
    content: str
    reasoning_content: str | None = None


class Answered(Struct, omit_defaults=True):
    """A line of the output. With its ids alone, a conversation that asks nothing."""

    conversation_id: Id
    id: Any = None  # The input row's own.
    conversations: list[Turn] | None = None
    text: str | None = None

    @property
    def is_empty(self) -> bool:
        return self.conversations is None and self.text is None


class Truncated(Answered, kw_only=True):
    truncated: bool
    finish_reason: str | None
    stop_reason: str | int | None


class OutputLine(Struct, omit_defaults=True):
    """As much of any line as a resume needs."""

    conversation_id: Id | None = None
    finished: bool = False

    def __post_init__(self) -> None:
        if self.conversation_id is None and not self.finished:
            raise ValueError("it has no conversation_id")


class FailedRow(Struct):
    conversation_id: Id
    retryable: bool
    error_type: str = ""
    error: str = ""


class Rejected(Exception):
    """Asking again would fail again."""

    def __init__(self, error_type: str, message: str) -> None:
        super().__init__(message)
        self.error_type = error_type
