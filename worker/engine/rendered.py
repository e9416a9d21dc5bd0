"""The rendered lane: the worker builds the prompt and parses the model's raw output.

That is what makes the token budget exact, and lets an interrupted answer be continued.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from msgspec.structs import asdict, replace

from worker.engine import stream
from worker.engine.dialects.dialect import CompletionRequest, Dialect
from worker.engine.lane import honoured_sampling
from worker.engine.model.model import Model
from worker.engine.replicas import ReplicaPool
from worker.engine.server import Server
from worker.engine.threads import in_thread
from worker.protocol.job import Job, JobError, invalid
from worker.protocol.to_coordinator import GeneratedText, Logprob, Started, Token, Usage
from worker.text import tags
from worker.text.output.answer import Answer
from worker.text.output.pieces import Redecoder, SpecialTokens
from worker.text.output.reasoning import ReasoningSplitter
from worker.text.output.strict import StrictSchema
from worker.text.output.tool_calls import ToolCallParser
from worker.text.prompt.tools import strict_parameters, tool_names

# Below this, building a prompt is quicker than handing it to a thread.
_INLINE_CHARACTERS = 4000
_CHARACTERS_PER_MESSAGE = 50


class RenderedLane:
    def __init__(self, model: Model, pool: ReplicaPool) -> None:
        self.model = model
        self.pool = pool
        self.special_tags = [tag for tag in tags.ALL if tag in model.vocabulary.special.values()]

    def prepare(self, request_id: str, job: Job) -> "RenderedGeneration":
        return RenderedGeneration(self, request_id, job)


class RenderedGeneration:
    """A prompt and the answer so far. Each attempt asks a server to go on from the two."""

    def __init__(self, lane: RenderedLane, request_id: str, job: Job) -> None:
        self._model, self._pool, self._id, self._job = lane.model, lane.pool, request_id, job
        self._stops = self._model.stops.plus(job.stop)
        self._is_parsed = job.split_reasoning and job.prompt is None
        self._visible = self._stops.special_tokens + (lane.special_tags if self._is_parsed else [])
        self._schema = self._model.prompts.output_schema(job)
        dialects = [replica.server.dialect for replica in self._pool.healthy]
        self._sampling = honoured_sampling(job, dialects)
        for dialect in dialects:
            self._refuse_what_it_lacks(dialect)
        self._context = self._model.context(self._pool.limits)
        self._is_truncated = False
        self._render(job)

    @property
    def prompt(self) -> str:
        return self._request.text

    @property
    def tokens(self) -> int:
        return self._answer.tokens

    @property
    def is_done(self) -> bool:
        return self._answer.finish_reason is not None

    def instruct(self, instruction: str) -> None:
        # Start from what was judged, so that the model sees nothing that the safety server did not.
        self._render(replace(self._job, messages=list(self._fit.messages)), instruction)

    def started(self) -> Started:
        debug = self._describe() if self._job.debug or self._job.render_only else None
        return Started(self._id, len(self._fit.prompt.ids), self._is_truncated, debug)

    def attempt(self, server: Server) -> Iterator[Token]:
        answer = self._answer
        if self._has_thought_enough() and (frame := answer.add(tags.CLOSE_THINKING, 0)):
            yield frame
        if answer.finish_reason:
            return
        if request := self._next_request(server):
            chunks = server.stream(request, self._model.name_at(server.info))
            with contextlib.closing(chunks):
                yield from self._relay(chunks, server)
        elif frame := answer.finish("length"):
            yield frame

    def result(self) -> GeneratedText:
        answer = self._answer
        usage = Usage(len(self._fit.prompt.ids), answer.tokens)
        return GeneratedText(self._id, answer.text, answer.finish_reason or "length", usage=usage)

    def _refuse_what_it_lacks(self, dialect: Dialect) -> None:
        job, problem = self._job, f"is not supported by this {dialect.name} server"
        if job.top_logprobs is not None and "logprobs" in dialect.lacks:
            raise invalid("logprobs", problem)
        if job.json_schema is not None and "response_format" in dialect.lacks:
            raise invalid("response_format", problem)
        if job.tool_choice == "required" and "response_format" in dialect.lacks:
            raise invalid("tool_choice", f"cannot be enforced by this {dialect.name} server")
        if not dialect.shows_special_tokens and set(job.stop) & set(self._stops.around_tokens):
            raise invalid("stop", f"with a special token inside {problem}")

    def _render(self, job: Job, instruction: str = "") -> None:
        context, wanted = self._context, job.sampling.max_new_tokens
        budget = context.prompt_budget(wanted) if job.truncate else context.max_input
        build = functools.partial(self._model.prompts.build, job, budget, instruction)
        self._fit = build() if _is_small(job) else in_thread(build)
        self._is_truncated |= self._fit.truncated
        text, ids = self._fit.prompt
        room = context.total - len(ids)
        self._request = CompletionRequest(
            text,
            ids,
            replace(self._sampling, max_new_tokens=min(wanted or room, room)),
            job.top_logprobs,
            self._schema,
            visible_tokens=self._visible,
            stop_tokens=self._stops.whole_tokens,
            eos_ids=self._model.vocabulary.eos_ids,
        )
        self._answer = self._new_answer()

    def _new_answer(self) -> Answer:
        job, names = self._job, tool_names(self._job)
        starts_a_turn = job.prompt is None and not job.partial
        is_thinking = self.prompt.rstrip().endswith(tags.THINK)
        strict = {name: StrictSchema(schema) for name, schema in strict_parameters(job).items()}
        answer = Answer(
            self._id,
            self._stops.reasons,
            drops_leading_space=starts_a_turn and self._model.vocabulary.is_sentencepiece,
            reasoning=ReasoningSplitter(opened_by_prompt=is_thinking) if self._is_parsed else None,
            tool_calls=ToolCallParser(names, strict) if names else None,
        )
        if job.resume:
            answer.replay(job.resume)
        return answer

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
            if self._job.max_thinking_tokens is not None and self._has_thought_enough():
                return
        answer.tokens += tokens
        if chunk.finish and not answer.finish_reason and (frame := answer.finish(chunk.finish)):
            yield frame
        if not chunk.finish and answer.finish_reason == "stop_sequence":
            self._recount(server)
        elif server.dialect.keeps_connections:
            answer.tokens += stream.wind_down(chunks)

    def _has_thought_enough(self) -> bool:
        budget = self._job.max_thinking_tokens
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

    def _describe(self) -> dict[str, Any]:
        request, stops = self._request, self._stops
        model, vocabulary = self._model, self._model.vocabulary
        eos_ids = vocabulary.encode(vocabulary.eos) or vocabulary.eos_ids
        return {
            "input_prompt": request.text,
            "input_ids": request.ids,
            "max_seq_len": self._context.total,
            "eos_token_id": eos_ids[-1] if eos_ids else None,
            "stop_words_list": list(stops.reasons),
            "stop_word_ids_list": [vocabulary.encode(stop) for stop in stops.reasons],
            "tokenizer_info": f"{model.tokenizer_id} ({vocabulary.size} tokens)",
            "renderer_info": {"format": model.format.name, "tools": model.format.renders_tools},
            "generate_config": asdict(request.sampling),
        }


def _is_small(job: Job) -> bool:
    if job.user_template is not None or job.tools or job.template_kwargs:
        return False
    size = len(job.prompt or "")
    for message in job.messages:
        size += len(message.content) + len(message.name or "") + len(message.tool_call_id or "")
        size += _CHARACTERS_PER_MESSAGE
        if size > _INLINE_CHARACTERS or message.tool_calls or message.reasoning_content:
            return False
    return size <= _INLINE_CHARACTERS
