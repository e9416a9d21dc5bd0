"""What OpenAI-compatible servers reply, as far as the tools read it."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field

Count = Annotated[int, Meta(ge=0)]


class Model(Struct):
    id: str


class ModelList(Struct):
    data: list[Model]
    extensions: list[str] = []  # Request fields beyond OpenAI's. Our coordinator lists its own.


class Message(Struct, frozen=True):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Any = None
    function_call: Any = None


class Choice(Struct):
    """A whole chat has `message`, a streamed one `delta`, and a raw completion `text`."""

    message: Message | None = None
    delta: Message | None = None
    text: str | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None

    @property
    def content(self) -> str:
        return self.text or self._said.content or ""

    @property
    def reasoning(self) -> str:
        return self._said.reasoning_content or self._said.reasoning or ""

    @property
    def calls_tools(self) -> bool:
        return bool(self._said.tool_calls or self._said.function_call)

    @property
    def _said(self) -> Message:
        return self.message or self.delta or Message()


class Usage(Struct):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None


class Reply(Struct):
    """A whole response, or one event of a stream."""

    _choices: list[Choice] | None = field(default=None, name="choices")
    usage: Usage | None = None
    truncated: bool | None = None
    error: Any = None

    @property
    def choices(self) -> list[Choice]:
        return self._choices or []  # Some servers write null beside the usage.
