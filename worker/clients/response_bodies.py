"""What OpenAI-compatible servers reply, as far as the tools read it."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field

Count = Annotated[int, Meta(ge=0)]


class ListedModel(Struct):
    id: str


class ModelListing(Struct):
    data: list[ListedModel]
    extensions: list[str] = []  # Request fields beyond OpenAI's. Our coordinator lists its own.


class ReceivedMessage(Struct, frozen=True):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Any = None
    function_call: Any = None


class ReceivedChoice(Struct):
    """A whole chat has `message`, a streamed one `delta`, and a raw completion `text`."""

    message: ReceivedMessage | None = None
    delta: ReceivedMessage | None = None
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
    def _said(self) -> ReceivedMessage:
        return self.message or self.delta or ReceivedMessage()


class ReportedUsage(Struct):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None


class ReceivedBody(Struct):
    """A whole response, or one event of a stream."""

    _choices: list[ReceivedChoice] | None = field(default=None, name="choices")
    usage: ReportedUsage | None = None
    truncated: bool | None = None
    error: Any = None

    @property
    def choices(self) -> list[ReceivedChoice]:
        return self._choices or []  # Some servers write null beside the usage.
