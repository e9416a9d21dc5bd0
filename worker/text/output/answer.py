"""One answer, from the model's raw output to token frames. It outlives any one server stream."""

from collections.abc import Mapping

from worker.protocol.job import FinishReason, Resume
from worker.protocol.to_coordinator import Logprob, Token, ToolCall
from worker.text.output.reasoning import ReasoningSplitter
from worker.text.output.stop_matcher import StopMatcher
from worker.text.output.tool_calls import ToolCallParser


class Answer:
    """Matches stops, then splits off reasoning and calls. How output is split never matters."""

    def __init__(
        self,
        request_id: str,
        stops: Mapping[str, FinishReason],
        *,
        drops_leading_space: bool = False,
        reasoning: ReasoningSplitter | None = None,
        tool_calls: ToolCallParser | None = None,
    ) -> None:
        self._request_id = request_id
        self._reasons = stops
        self._stops = StopMatcher(stops)
        self._drops_leading_space = drops_leading_space
        self._reasoning = reasoning
        self._tool_calls = tool_calls

        self._raw: list[str] = []
        self._framed_raw = 0  # How much of `_raw` and `tokens` earlier frames have reported.
        self._framed_tokens = 0
        self._text: list[str] = []
        self._waiting_text = ""
        self._waiting_logprobs: list[Logprob] = []

        self.tokens = 0
        self.finish_reason: FinishReason | None = None

    @property
    def raw(self) -> str:
        return "".join(self._raw)

    @property
    def text(self) -> str:
        """The text of the frames that were returned."""
        return "".join(self._text)

    @property
    def is_thinking(self) -> bool:
        return self._reasoning is not None and self._reasoning.is_thinking

    def add(
        self,
        raw: str,
        tokens: int,
        token_id: int = -1,
        log_prob: float | None = None,
        logprobs: tuple[Logprob, ...] = (),
    ) -> Token | None:
        """Take more output. Returns a frame if that releases anything; a stop finishes it."""
        self._raw.append(raw)
        self.tokens += tokens
        text = self._stops.feed(raw.replace("\0", ""))  # Many databases cannot store NUL.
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

    def finish(self, reason: FinishReason) -> Token | None:
        """Returns a frame with whatever was still held back."""
        self.finish_reason = reason
        return self._frame(self._waiting_text + self._stops.flush(), -1, None)

    def replay(self, resume: Resume) -> None:
        """Catch up with output that another worker has already delivered."""
        self.add(resume.raw, resume.tokens)
        if resume.finish_reason and not self.finish_reason:
            self.finish(resume.finish_reason)
        self._text.clear()
        self._framed_raw, self._framed_tokens = len(self._raw), self.tokens

    def _drop_logprobs_of(self, cut_text: str) -> None:
        cut = len(cut_text)
        while self._waiting_logprobs and len(self._waiting_logprobs[-1].token) <= cut:
            cut -= len(self._waiting_logprobs.pop().token)

    def _frame(self, text: str, token_id: int, log_prob: float | None) -> Token | None:
        if self._drops_leading_space and text:
            text, self._drops_leading_space = text.removeprefix(" "), False
        reasoning = ""
        calls: tuple[ToolCall, ...] = ()
        if self._reasoning or self._tool_calls:
            reasoning, text, calls = self._parse(text)
        if not (text or reasoning or calls or self._waiting_logprobs):
            return None

        frame = Token(self._request_id, text, token_id, log_prob, reasoning, calls)
        if self._waiting_logprobs:
            frame.logprobs, self._waiting_logprobs = tuple(self._waiting_logprobs), []
        if (raw := "".join(self._raw[self._framed_raw :])) != text:
            frame.raw, frame.token_id, frame.log_prob = raw, -1, None
        frame.tokens = self.tokens - self._framed_tokens
        frame.finish_reason = self.finish_reason
        self._text.append(text)
        self._framed_raw, self._framed_tokens = len(self._raw), self.tokens
        return frame

    def _parse(self, text: str) -> tuple[str, str, tuple[ToolCall, ...]]:
        reasoning = ""
        calls: tuple[ToolCall, ...] = ()
        if self._reasoning:
            reasoning, text = self._reasoning.feed(text)
            if self.finish_reason:
                last_reasoning, last_text = self._reasoning.flush()
                reasoning, text = reasoning + last_reasoning, text + last_text
        if self._tool_calls:
            text, calls = self._tool_calls.feed(text)
            if self.finish_reason:
                last_text, last_calls = self._tool_calls.flush()
                text, calls = text + last_text, calls + last_calls
        return reasoning, text, calls
