"""Gets one whole answer out of servers that may fail: it retries, fails over and continues."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from dataclasses import dataclass

from loguru import logger
from msgspec.structs import replace

from worker.engine import stream
from worker.engine.dialects.dialect import CompletionRequest
from worker.engine.failures import Kind, Retries, ServerError
from worker.engine.model.model import Model
from worker.engine.replicas import Replica, ReplicaPool
from worker.engine.server import Server
from worker.engine.threads import in_thread
from worker.protocol.job import JobError
from worker.protocol.to_coordinator import Logprob, Token
from worker.text import tags
from worker.text.output.answer import Answer
from worker.text.output.pieces import Redecoder, SpecialTokens


@dataclass
class JobStats:
    """What happened to one request, for its log line and the metrics."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    truncated: bool = False
    safety_label: str | None = None
    retries: int = 0
    continuations: int = 0


class Generation:
    def __init__(
        self,
        model: Model,
        pool: ReplicaPool,
        request: CompletionRequest,
        answer: Answer,
        stats: JobStats,
        max_thinking_tokens: int | None = None,
    ) -> None:
        self._model = model
        self._pool = pool
        self._request = request
        self._answer = answer
        self._stats = stats
        self._max_thinking_tokens = max_thinking_tokens
        self._failed_on: set[Replica] = set()
        self._has_backed_off = False

    def frames(self) -> Iterator[Token]:
        """Runs until the answer has a finish reason. Raises JobError."""
        retries = Retries()
        is_untouched = not self._answer.tokens
        while self._answer.finish_reason is None:
            tokens_before = self._answer.tokens
            try:
                with self._pool.lease(avoid=self._failed_on) as replica:
                    yield from self._attempt(replica)
            except ServerError as error:
                is_untouched &= error.kind in (Kind.UNREACHABLE, Kind.LOADING)
                if is_untouched and not self._pool.healthy:
                    raise JobError("returned", str(error)) from None
                made_progress = self._answer.tokens > tokens_before
                has_other_server = not self._failed_on.issuperset(self._pool.healthy)
                delay = retries.delay_after(error, made_progress, has_other_server)
                self._stats.continuations += made_progress
                self._stats.retries += not made_progress and bool(self._pool.healthy)
                time.sleep(delay)

    def _attempt(self, replica: Replica) -> Iterator[Token]:
        answer, server = self._answer, replica.server
        if self._has_thought_enough() and (frame := answer.add(tags.CLOSE_THINKING, 0)):
            yield frame
        request = None if answer.finish_reason else self._next_request(server)
        if request is None:
            if not answer.finish_reason and (frame := answer.finish("length")):
                yield frame
            return
        try:
            chunks = server.stream(request, self._model.name_at(server.info))
            with contextlib.closing(chunks):
                yield from self._relay(chunks, server)
        except ServerError as error:
            logger.warning("The generation server {} failed: {}", server.url, error.summary)
            self._failed_on.add(replica)
            if error.kind in (Kind.OVERLOAD, Kind.OUT_OF_MEMORY) and not self._has_backed_off:
                self._has_backed_off = True  # Once, or one bad request would throttle all others.
                replica.back_off()
            raise

    def _relay(self, chunks: stream.Chunks, server: Server) -> Iterator[Token]:
        """The path of every token."""
        answer, vocabulary = self._answer, self._model.vocabulary
        special = SpecialTokens(vocabulary.special, self._request.visible_tokens)
        redecoder = None
        if server.dialect.decodes_tokens_alone:
            redecoder = Redecoder(vocabulary.decode, vocabulary.is_sentencepiece)
        # Tokens that are part of a character wait here, and are lost with it if the server dies.
        tokens = 0
        logprobs: tuple[Logprob, ...] = ()
        for chunk in chunks:
            text, ids = chunk.text, chunk.ids
            if redecoder:
                text = redecoder.apply(text, ids)
            text = special.apply(text, ids)
            tokens += chunk.tokens
            logprobs += chunk.logprobs
            if text:
                token_id = ids[0] if tokens == len(ids) == 1 else -1
                if frame := answer.add(text, tokens, token_id, chunk.log_prob, logprobs):
                    yield frame
                tokens, logprobs = 0, ()
            if answer.finish_reason or chunk.finish:
                break
            if self._max_thinking_tokens is not None and self._has_thought_enough():
                return
        answer.tokens += tokens
        if chunk.finish and not answer.finish_reason and (frame := answer.finish(chunk.finish)):
            yield frame
        if not chunk.finish and answer.finish_reason == "stop_sequence":
            self._recount(server)
        elif server.dialect.keeps_connections:
            answer.tokens += stream.wind_down(chunks)

    def _has_thought_enough(self) -> bool:
        budget = self._max_thinking_tokens
        return budget is not None and self._answer.is_thinking and self._answer.tokens >= budget

    def _next_request(self, server: Server) -> CompletionRequest | None:
        """The request for the rest of the answer; None if no tokens are left for it."""
        request = self._request
        if raw := self._answer.raw:
            self._recount(server)
            prompt = in_thread(lambda: self._model.vocabulary.prompt(self._request.text + raw))
            total = self._model.context(self._pool.limits).total
            left = min(
                request.sampling.max_new_tokens - self._answer.tokens, total - len(prompt.ids)
            )
            if left <= 0:
                return None
            if obstacle := self._why_not_continue(server, raw, len(prompt.ids)):
                raise JobError("failed", f"the answer was interrupted, and {obstacle}")
            sampling = replace(request.sampling, max_new_tokens=left)
            request = dataclasses.replace(
                request, text=prompt.text, ids=prompt.ids, sampling=sampling
            )
        if not self._model.shares_tokenizer_with(server.info):
            request = dataclasses.replace(request, ids=None)
        return request

    def _why_not_continue(self, server: Server, raw: str, prompt_tokens: int) -> str | None:
        limit = server.info.limit
        if self._request.json_schema is not None:
            return "constrained output cannot be continued"
        if limit and limit.input and prompt_tokens > limit.input:
            return f"continuing would pass the server's input limit of {limit.input} tokens"
        loses_a_space = server.dialect.drops_first_space and self._model.vocabulary.is_sentencepiece
        if loses_a_space and not raw.endswith("\n"):
            return "this server would lose the space at the seam"
        return None

    def _recount(self, server: Server) -> None:
        """Without ids, a chunk was counted as one token, though it may have held several."""
        if not server.dialect.streams_ids:
            raw = self._answer.raw
            counted = len(in_thread(lambda: self._model.vocabulary.encode(raw)))
            self._answer.tokens = max(self._answer.tokens, counted)
