"""One answer in either lane, from its pieces to token frames. It outlives any one stream."""

from collections.abc import Collection, Container, Mapping

from worker.protocol.job import FinishReason, Resume
from worker.protocol.to_coordinator import Logprob, Token, ToolCall
from worker.text.families.family import Markers
from worker.text.families.written_call import WrittenCall
from worker.text.output.calls import CallCounts, Calls
from worker.text.output.restorer import Restorer
from worker.text.output.stop_matcher import StopMatcher
from worker.text.output.turn import TurnParser


class Answer:
    """Matches stops, then splits off reasoning and calls. How output is split never matters."""

    def __init__(
        self,
        request_id: str,
        stops: Mapping[str, FinishReason],
        *,
        drops_leading_space: bool = False,
        parser: TurnParser | None = None,
        calls: Calls | None = None,
        turn_ends: Container[str] = (),
        defused: Collection[str] = (),
    ) -> None:
        """`turn_ends` are the stops with which the model itself ends its turn.

        The `parser` writes into `calls`. Where the server parses, the lane does.
        The markers that were `defused` in the prompt come back as they were.
        """
        self.calls = calls
        self._restorers = (Restorer(defused), Restorer(defused)) if defused else None
        if calls and defused:
            calls.restorer = Restorer(defused)
        self._request_id = request_id
        self._reasons = stops
        self._stops = StopMatcher(stops)
        self._drops_leading_space = drops_leading_space
        self._parser = parser
        self._turn_ends = turn_ends

        self._raw: list[str] = []
        self._framed_raw = 0  # How much of `_raw` and `tokens` earlier frames have reported.
        self._framed_tokens = 0
        self._text: list[str] = []
        self._waiting_text = ""  # Before the parser.
        self._waiting_logprobs: list[Logprob] = []
        self._ready_reasoning = self._ready_text = ""  # After it.

        self.tokens = self.reasoning_tokens = 0
        self.has_sent = False
        self.finish_reason: FinishReason | None = None

    @property
    def raw(self) -> str:
        return "".join(self._raw)

    @property
    def text(self) -> str:
        """The text of the frames that were returned."""
        return "".join(self._text)

    @property
    def is_done(self) -> bool:
        """A finished answer may still wait for `settle`."""
        return self.finish_reason is not None and not (self.calls and self.calls.bad)

    @property
    def call_counts(self) -> CallCounts:
        return self.calls.counts if self.calls else CallCounts()

    @property
    def open_thought(self) -> Markers | None:
        return self._parser.open_thought if self._parser else None

    @property
    def stop(self) -> str | None:
        """The stop that ended the answer."""
        return self._stops.matched

    @property
    def is_cut(self) -> bool:
        """Whether it ended before the model had ended its turn."""
        is_stopped = self.stop is not None and self.stop not in self._turn_ends
        return is_stopped or self.finish_reason == "length"

    def add(
        self,
        raw: str,
        tokens: int,
        token_id: int = -1,
        log_prob: float | None = None,
        logprobs: tuple[Logprob, ...] = (),
        ignored_stops: Container[str] = (),
        reasoning: str = "",
    ) -> Token | None:
        """Take more output. Returns a frame if that releases anything; a stop finishes it.

        `reasoning` is what the server has split off itself. Raises JobError.
        """
        self._ready_reasoning += reasoning
        self._raw.append(raw)
        self.tokens += tokens
        text = self._stops.feed(raw.replace("\0", ""), ignored_stops)  # Databases refuse NUL.
        if self._stops.matched:
            self._waiting_logprobs += logprobs
            self._drop_logprobs_of(self._stops.matched + self._stops.rest)
            self._waiting_text += text
            return self.finish(self._reasons[self._stops.matched])
        if logprobs or self._waiting_logprobs:
            # A token's text and its probability travel together, so both wait for a possible stop.
            self._waiting_logprobs += logprobs
            self._waiting_text += text
            if self._stops.held:
                return None
            text, self._waiting_text = self._waiting_text, ""
        return self._frame(text, token_id, log_prob)

    def insert(self, text: str) -> Token | None:
        """Write for the model. No stop can match this text, or span it."""
        self._raw.append(text)
        text, self._waiting_text = self._waiting_text + self._stops.flush() + text, ""
        return self._frame(text, -1, None)

    def finish(self, reason: FinishReason) -> Token | None:
        """Returns a frame with whatever was still held back."""
        self.finish_reason = reason
        text, self._waiting_text = self._waiting_text + self._stops.flush(), ""
        return self._frame(text, -1, None)

    def settle(self, again: WrittenCall | None) -> Token | None:
        """Give a finished answer what came of asking again for its bad call. Raises JobError."""
        assert self.calls
        self.calls.settle(again)
        return self._release(-1, None)

    def replay(self, resume: Resume, inserted: str = "") -> str:
        """Catch up with output that was delivered, and may hold `inserted`. Returns its text."""
        raw = resume.raw
        calls, self.calls = self.calls, None  # They skip what was delivered when more comes.
        if inserted and inserted in raw:
            before, _, raw = raw.partition(inserted)
            self.add(before, 0, ignored_stops=self._reasons)
            self.insert(inserted)
        # Unless the answer is over, whatever looks like a stop in it was not one.
        ignored = self._turn_ends if resume.finish_reason else self._reasons
        self.add(raw, resume.tokens, ignored_stops=ignored)
        if resume.finish_reason and not self.finish_reason:
            self.finish(resume.finish_reason)
        text, self._text = self.text, []
        self.calls, self.reasoning_tokens, self.has_sent = calls, resume.reasoning_tokens, False
        self._framed_raw, self._framed_tokens = len(self._raw), self.tokens
        return text

    def _drop_logprobs_of(self, cut_text: str) -> None:
        cut = len(cut_text)
        while self._waiting_logprobs and len(self._waiting_logprobs[-1].token) <= cut:
            cut -= len(self._waiting_logprobs.pop().token)

    def _frame(self, text: str, token_id: int, log_prob: float | None) -> Token | None:
        if self._drops_leading_space and text:
            text, self._drops_leading_space = text.removeprefix(" "), False
        if self._parser:
            reasoning, text = self._parser.feed(text)
            if self.calls and self.calls.is_full:
                self.finish_reason = self.finish_reason or "eos_token"
            if self.finish_reason:
                last_reasoning, last_text = self._parser.flush(self.is_cut)
                reasoning, text = reasoning + last_reasoning, text + last_text
            if text and self._parser.passes_text_on:
                self._parser = None
            self._ready_reasoning += reasoning
        self._ready_text += text
        return self._release(token_id, log_prob)

    def _release(self, token_id: int, log_prob: float | None) -> Token | None:
        calls: tuple[ToolCall, ...] = ()
        if self.calls:
            if self.finish_reason:
                for call in self.calls.written:
                    call.close(self.is_cut)
            self.calls.advance(is_stopped=self.stop is not None)
            if self.finish_reason and self.calls.bad:
                return None  # A hand-over must never start from a part of the last frame.
            if self.finish_reason:
                self.calls.require_delivered()
            calls = self.calls.take()
        text, reasoning = self._ready_text, self._ready_reasoning
        if self._restorers:
            self._ready_reasoning = self._ready_text = ""
            is_last = bool(self.finish_reason) or any(call.name for call in calls)
            reasoning = self._restorers[0].feed(reasoning, is_last or bool(text))
            text = self._restorers[1].feed(text, is_last)
        if not (text or reasoning or calls or self._waiting_logprobs):
            return None

        frame = Token(self._request_id, text, token_id, log_prob, reasoning, calls)
        if self._waiting_logprobs:
            frame.logprobs, self._waiting_logprobs = tuple(self._waiting_logprobs), []
        if (raw := "".join(self._raw[self._framed_raw :])) != text:
            frame.raw, frame.token_id, frame.log_prob = raw, -1, None
        frame.tokens = self.tokens - self._framed_tokens
        frame.finish_reason = self.finish_reason
        if reasoning:
            self.reasoning_tokens += frame.tokens
        self._text.append(text)
        self._ready_reasoning = self._ready_text = ""
        self._framed_raw, self._framed_tokens, self.has_sent = len(self._raw), self.tokens, True
        return frame
