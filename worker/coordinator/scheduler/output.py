"""What workers have written for a job, and what its client has heard of that."""

from msgspec.structs import replace

from worker.coordinator.service import Begun, JobListener, JobOptions, Written
from worker.coordinator.token_log import HeldToken, TokenLog
from worker.protocol.job import DeliveredCall, FinishReason, Resume
from worker.protocol.to_coordinator import Started, Token

MAX_ANSWER_LENGTH = 32 * 2**20  # Roughly the bytes that it takes here.
_ITEM_LENGTH = 32  # What a frame, a call or a log probability adds to that.


class Output:
    """An answer that is not streamed stays unseen to its end, so it can always start again."""

    def __init__(self, listener: JobListener, options: JobOptions) -> None:
        self.started: Started | None = None  # How the output so far began.
        self.has_begun = False  # For the listener, who then knows its model and whether it was cut.
        self.is_seen = False  # By the client, so it cannot be taken back.
        self.furthest = 0  # The most tokens that it has had, and could have gone on from.
        self.was_discarded = False
        self._tell = listener
        self._is_streamed = options.is_streamed
        self._is_held = not (options.is_streamed or options.on_opening)
        self._may_change_model = bool(options.models)  # So it begins only with its first output.
        self._begun: Begun | None = None
        self._empty()

    def _empty(self) -> None:
        self.tokens = self.length = 0
        self._reasoning_tokens = 0
        self._calls: list[tuple[str, bytearray]] = []
        self._held = TokenLog()
        self._raw: bytearray | None = None  # Until a frame comes. Strings would take 60 bytes each.
        self._finish_reason: FinishReason | None = None
        self._latest: Token | None = None

    @property
    def is_continued(self) -> bool:
        """Whether the next try would have to go on from it."""
        return self._raw is not None and (self.is_seen or self.can_continue)

    @property
    def can_continue(self) -> bool:
        return self.started is None or self.started.can_continue

    @property
    def is_fragile(self) -> bool:
        """Whether an interruption here would probably lose what was written."""
        started, latest = self.started, self._latest
        is_in_fragile_part = started and latest and latest.part in started.fragile_parts
        return bool(is_in_fragile_part) or not self.can_continue

    def begin(self, started: Started, worker_name: str, fallback: str | None) -> bool:
        """To the client there is one answer. Returns False if this try disagrees with the first."""
        first = self.started
        if not (first and self.has_begun):
            facts = started.truncated, started.debug, started.prompt_tokens
            self._begun = Begun(worker_name, *facts, fallback)
            if not self._may_change_model:
                self._tell_begun()
        else:
            is_settled = self.is_continued or first.debug  # Something rests on the first prompt.
            is_cut_alike = first.truncated in (None, started.truncated)
            if not is_cut_alike or (is_settled and first.prompt != started.prompt):
                return False
        self.started = started
        return True

    def add(self, token: Token) -> None:
        raw, self._latest = token.output, token
        if self._raw is None:
            self._tell_begun()
            self._raw = bytearray()
        self._raw += raw.encode()
        self.tokens += token.tokens
        if token.reasoning:
            self._reasoning_tokens += token.tokens
        self._finish_reason = token.finish_reason or self._finish_reason
        shown = len(token.text) + len(token.reasoning)
        self.length += _ITEM_LENGTH + (shown if token.raw is None else max(len(raw), shown))
        for call in token.tool_calls:
            self.length += _ITEM_LENGTH + len(call.name) + len(call.arguments)
            if call.name or not self._calls:
                self._calls.append((call.name, bytearray()))
            self._calls[-1][1].extend(call.arguments.encode())
        for entry in token.logprobs:
            self.length += _ITEM_LENGTH + len(entry.token)
            self.length += sum(len(text) + 1 for text, _ in entry.top)
        if self.length > MAX_ANSWER_LENGTH:
            return
        calls = token.tool_calls
        if shown and calls and not calls[0].name:  # Text would end the call, so its rest is first.
            self._pass_on(Token("", "", -1, None, tool_calls=calls[:1], tokens=0))
            token = replace(token, tool_calls=calls[1:])
        self._pass_on(token)

    def _tell_begun(self) -> None:
        if self._begun and not self.has_begun:
            self.has_begun = True
            self._tell(self._begun)

    def _pass_on(self, token: Token) -> None:
        if not self._is_held:
            if token.text or token.reasoning or token.tool_calls or token.logprobs:
                self.is_seen = self._is_streamed
            self._tell(token)
        else:
            self._held.add(token)
            size = self._held.size + len(self._raw or b"")
            self._tell(HeldToken("", "", -1, None, tokens=token.tokens, held_bytes=size))

    def take_up(self, written: Written) -> None:
        """Of an answer whose listener has heard this already."""
        listener, self._tell = self._tell, lambda event: None
        self.started, self.has_begun = written.opening.started, True
        for token in written.tokens:
            self.add(token)
        self._tell, self.furthest = listener, self.tokens

    def as_resume(self) -> Resume:
        raw = (self._raw or b"").decode()
        calls = [DeliveredCall(name, arguments.decode()) for name, arguments in self._calls]
        return Resume(raw, self.tokens, self._finish_reason, self._reasoning_tokens, calls)

    def release(self) -> None:
        """The answer is whole."""
        self._tell_begun()
        held, self._held = self._held, TokenLog()
        for token in held.replay():
            self._tell(token)

    def discard(self) -> None:
        self.was_discarded |= self.tokens > 0
        self._empty()
