"""One answer in the rendered lane. Each attempt asks a server to go on from the output so far."""

import contextlib
import dataclasses
from collections.abc import Collection, Generator, Iterator
from typing import Any

from msgspec.structs import asdict, replace

from worker.engine.dialects.dialect import Chunk, CompletionRequest
from worker.engine.lanes.lane import TextGeneration, honoured_sampling
from worker.engine.lanes.rendered.prompt import FittedPrompt
from worker.engine.model.model import Model
from worker.engine.servers import stream
from worker.engine.servers.pool import DeploymentPool
from worker.engine.servers.server import Server
from worker.engine.threads import in_thread
from worker.protocol.job import GenerateJob, Resume, decline, fault
from worker.protocol.to_coordinator import GeneratedText, Logprob, Progress, Started, Token
from worker.text.families import Family
from worker.text.families.formats import CALL_FORMATS
from worker.text.output.answer import Answer
from worker.text.output.calls import Calls
from worker.text.output.pieces import Redecoder, SpecialTokens
from worker.text.output.toolbox import Toolbox
from worker.text.output.turn import turn_parser
from worker.text.prompt.markers import wedged
from worker.text.vocabulary import Prompt


class RenderedModel:
    """A model on its servers, and the tokens to look out for. Every generation shares one."""

    def __init__(self, model: Model, pool: DeploymentPool) -> None:
        self.model, self.pool = model, pool
        assert model.renderer
        self.renderer = renderer = model.renderer
        vocabulary, family, stops = renderer.vocabulary, renderer.family, renderer.stops.reasons
        # A request's own template may show tools that the model's does not, in the commonest way.
        self._with_calls = dataclasses.replace(family, calls=family.calls or CALL_FORMATS["hermes"])
        markers = "\0".join(self._with_calls.markers)
        self.special_markers = [token for token in vocabulary.special.values() if token in markers]
        self.spellings = frozenset(vocabulary.special.values())
        # The stops with which the model itself ends a turn, and their ids if they are tokens.
        self.turn_ends = {stop for stop, reason in stops.items() if reason == "eos_token"}
        self.turn_ends |= stops.keys() & {renderer.format.end_of_turn, *family.ends}
        self.end_tokens = {t: id_ for id_, t in vocabulary.added.items() if t in self.turn_ends}

    def family_for(self, job: GenerateJob) -> Family:
        return self.renderer.family if job.user_template is None else self._with_calls


class RenderedGeneration(TextGeneration):
    """A prompt and the answer so far. It outlives any one attempt, and any one server."""

    def __init__(
        self, shared: RenderedModel, request_id: str, job: GenerateJob, toolbox: Toolbox | None
    ) -> None:
        self._shared, self._id, self._job = shared, request_id, job
        self._model, self._pool = model, pool = shared.model, shared.pool
        self._renderer = renderer = shared.renderer
        self._family, self._toolbox = shared.family_for(job), toolbox
        # Without their markers, channels would run together, so they are always parsed.
        self._is_parsed = not job.is_raw and (
            job.split_reasoning or self._family.has_channels or toolbox is not None
        )

        dialects = (deployment.server.dialect for deployment in pool.healthy)
        self._sampling = honoured_sampling(job, [(each.name, each.lacks) for each in dialects])
        stops = renderer.stops
        if self._sampling.ignore_eos:
            stops = stops.without(shared.turn_ends)
        self._stops = stops.plus(job.stop)
        self._visible = self._stops.special_tokens + shared.special_markers * self._is_parsed
        self._has_echo_to_send = job.echo is not None and job.resume is None
        self._echoed = ""
        self._cached_tokens: int | None = None

        self._fitted = FittedPrompt(renderer, model.context(pool.limits), job, self._opening)
        self._begin()
        self._require_visible_thought()

    @property
    def prompt(self) -> str:
        return self._prompt.text

    @property
    def prompt_ids(self) -> list[int]:
        return self._prompt.ids

    def instruct(self, instruction: str) -> None:
        self._fitted.instruct(instruction, self._opening)
        self._begin()

    def started(self) -> Started:
        fitted = self._fitted
        debug = self._describe() if self._wants_description else None
        started = Started(self._id, self._prompt_tokens, fitted.is_truncated, debug, fitted.stamp())
        longest = len(self._prompt.ids) + self._max_tokens()
        started.can_always_continue = not self._job.is_constrained and not any(
            self._why_not_continue(each.server, "", longest) for each in self._pool.healthy
        )
        return started

    def attempt(self, server: Server) -> Generator[Token | Progress, None, None]:
        answer = self._answer
        self._progress_due = 0.0
        if self._has_echo_to_send and self._job.top_logprobs is None:
            yield self._echo(())
        thought = answer.open_thought if self._has_thought_enough() else None
        if thought and (frame := answer.insert(self._family.thought_closing(thought))):
            yield frame
        if request := self._next_request(server):
            chunks = server.stream(request, self._model.name_at(server.info))
            # Past its end, a model may write special tokens by the dozen.
            if not (server.dialect.shows_special_tokens or self._sampling.ignore_eos):
                chunks = self._wholly_shown(chunks, server)
            with contextlib.closing(chunks):
                if request.echo:
                    yield self._echo(next(chunks).prompt_logprobs)
                yield from self._relay(chunks, request, server)
        elif frame := answer.finish("length"):
            yield frame

    def result(self) -> GeneratedText:
        return self._result(self._echoed + self._text(), self._prompt_tokens, self._cached_tokens)

    def _begin(self) -> None:
        self._prompt = self._first_prompt()
        self._prompt_tokens = len(self._prompt.ids)
        self._start()

    # What a steered answer does differently.

    def _opening(self, rendered: str) -> str:
        return self._family.answer_opening(rendered) if self._job.partial else ""

    def _first_prompt(self) -> Prompt:
        return self._fitted.prompt

    def _start(self) -> None:
        """Start on the answer, or on the rest of one that was handed over."""
        self._new_answer(self._job.resume, is_in_answer=self._job.partial)

    def _grammar(self, server: Server) -> dict[str, Any] | None:
        return None

    def _text(self) -> str:
        return self._answer.text

    # The output.

    def _new_answer(
        self,
        delivered: Resume | None,
        toolbox: Toolbox | None = None,
        is_in_answer: bool = False,
        opening: str = "",
        is_parsed: bool = True,
    ) -> str:
        """Returns the text of what was delivered. `opening` is a call's, at the prompt's end."""
        job, family = self._job, self._family
        calls = parser = None
        if toolbox:
            calls = Calls(toolbox, delivered.calls if delivered else (), job.dispatch.is_streamed)
        if is_parsed and self._is_parsed:
            if job.partial:
                opened = family.unclosed_thought(job.messages[-1].content)
            else:
                opened = family.open_thought(self._prompt.text)
            parser = turn_parser(family, opened, calls, is_in_answer and not opened)
            parser.feed(opening)
        starts_a_turn = not (job.is_raw or job.partial)
        self._answer = Answer(
            self._id,
            self._stops.reasons,
            drops_leading_space=starts_a_turn and self._renderer.vocabulary.is_sentencepiece,
            parser=parser,
            calls=calls,
            turn_ends=self._shared.turn_ends,
            defused=self._renderer.defuser.defused_in(self._fitted.prompt.text, job),
        )
        if not delivered:
            return ""
        may_be_closed = family.thoughts if job.max_thinking_tokens is not None else ()
        closings = (c for c in map(family.thought_closing, may_be_closed) if c in delivered.raw)
        return self._answer.replay(delivered, next(closings, ""))

    def _relay(
        self, chunks: stream.Chunks, request: CompletionRequest, server: Server
    ) -> Iterator[Token | Progress]:
        """The path of every token."""
        answer, vocabulary, job = self._answer, self._renderer.vocabulary, self._job
        special = SpecialTokens(vocabulary.special, request.visible_tokens, self._shared.spellings)
        redecoder = None
        if server.dialect.decodes_tokens_alone:
            redecoder = Redecoder(vocabulary.decode, vocabulary.is_sentencepiece)
        end_tokens = self._shared.end_tokens
        ends, end_ids = end_tokens.keys() - job.stop, set(end_tokens.values())
        trusts_ids = request.ids is not None and server.dialect.streams_ids
        least = self._sampling.min_tokens or -1
        most = answer.tokens + request.sampling.max_new_tokens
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
            ignored: Collection[str] = ()
            if not least < answer.tokens + tokens <= most:
                if answer.tokens + tokens <= least:
                    text, ignored = _without(text, ends), self._stops.reasons
                elif text or not chunk.finish:  # The server runs past the limit.
                    tokens, chunk = most - answer.tokens, Chunk(finish="length")
                    text = vocabulary.head(text, tokens) if tokens else ""
                    logprobs, ids = logprobs[:tokens], ()
            elif (
                trusts_ids and ids and ids[0] >= 0 and end_ids.isdisjoint(ids) and text not in ends
            ):
                ignored = ends  # Spelled with ordinary tokens, they are ordinary text.
            frame = None
            if text:
                token_id = ids[0] if tokens == len(ids) == 1 else -1
                frame = answer.add(text, tokens, token_id, chunk.log_prob, logprobs, ignored)
                tokens, logprobs = 0, ()
            if frame:
                yield frame
            elif chunk.is_reading:
                yield Progress(self._id, is_reading=True)
            elif self._is_progress_due():
                yield Progress(self._id)
            if answer.finish_reason or chunk.finish:
                break
            if job.max_thinking_tokens is not None and self._has_thought_enough():
                return
        answer.tokens += tokens
        if chunk.finish == "eos_token" and trusts_ids and ids and answer.tokens >= most:
            # Open-Assistant's basic server gives every end this name.
            chunk.finish = "eos_token" if ids[-1] in (*end_ids, *vocabulary.eos_ids) else "length"
        if chunk.finish and not answer.finish_reason:
            if chunk.finish == "length" and self._was_one_leg(request, server):
                return
            if frame := answer.finish(chunk.finish):
                yield frame
        counts = Chunk()
        if not chunk.finish and answer.finish_reason == "stop_sequence":
            self._recount(server)
        else:
            counts = stream.last_counts(chunks)
        answer.tokens = min(answer.tokens + counts.tokens, most)
        cached = chunk.cached_tokens if counts.cached_tokens is None else counts.cached_tokens
        if cached is not None:
            self._cached_tokens = min(cached, self._prompt_tokens)

    def _wholly_shown(self, chunks: stream.Chunks, server: Server) -> stream.Chunks:
        """Going on would hide the gap, so the job ends. Later chats go to the chat route."""
        encode = self._renderer.vocabulary.encode
        try:
            yield from stream.require_shown(chunks, lambda text: len(encode(text)))
        except stream.HiddenOutput as error:
            server.has_hidden_output |= not self._job.is_raw  # A raw prompt can ask for anything.
            raise error.as_job_error("failed") from None

    def _has_thought_enough(self) -> bool:
        budget, answer = self._job.max_thinking_tokens, self._answer
        return budget is not None and answer.open_thought is not None and answer.tokens >= budget

    def _echo(self, logprobs: tuple[Logprob, ...]) -> Token:
        is_as_sent = self._job.prompt is not None and not self._fitted.is_truncated
        self._echoed = (is_as_sent and self._job.prompt) or self._prompt.text
        self._has_echo_to_send = False
        return Token(self._id, self._echoed, -1, None, logprobs=logprobs, raw="", tokens=0)

    def _require_visible_thought(self) -> None:
        """If the prompt opens a thought and the server hides its end, all would be reasoning."""
        thought = self._answer.open_thought
        if thought and any(token in thought.end for token in self._shared.special_markers):
            for dialect in (deployment.server.dialect for deployment in self._pool.healthy):
                if not dialect.shows_special_tokens:
                    problem = f"this {dialect.name} server hides {thought.end}"
                    raise decline("messages", f"cannot be answered after a thought: {problem}")

    # The request.

    def _next_request(self, server: Server) -> CompletionRequest | None:
        """The request for the rest of the answer; None if no tokens are left for it."""
        job, vocabulary, prompt = self._job, self._renderer.vocabulary, self._prompt
        if raw := self._answer.raw:
            self._recount(server)
            prompt = self._continued(prompt, raw)
        total = min(self._fitted.context.total, self._model.context(self._pool.limits).total)
        left = min(self._max_tokens() - self._answer.tokens, total - len(prompt.ids))
        if left <= 0 and not self._has_echo_to_send:
            return None
        if raw and (obstacle := self._why_not_continue(server, raw, len(prompt.ids))):
            raise fault("cannot_continue", f"the answer was interrupted, and {obstacle}")
        grammar = self._grammar(server)
        if grammar is not None:
            left = min(left, server.dialect.grammar_restarts_after or left)
        least = min(left, max(0, self._sampling.min_tokens - self._answer.tokens))
        takes_ids = job.prompt_ids or self._model.shares_tokenizer_with(server.info)
        if self._has_echo_to_send and not takes_ids:
            raise decline("echo", "with logprobs needs a server that has the worker's tokenizer")
        return CompletionRequest(
            prompt.text,
            prompt.ids if takes_ids else None,
            replace(self._sampling, max_new_tokens=left, min_tokens=least),
            job.top_logprobs,
            grammar,
            visible_tokens=self._visible,
            stop_tokens=self._stops.whole_tokens,
            eos_ids=vocabulary.eos_ids,
            echo=self._has_echo_to_send,
            is_from_ids=job.prompt_ids is not None,
            decode=vocabulary.decode,
            cache_salt=job.dispatch.cache_salt,
            has_vision=self._model.has_vision,
            chat_defaults={} if job.is_raw else self._model.sampling_defaults,
        )

    def _continued(self, prompt: Prompt, output: str) -> Prompt:
        return self._fitted.continued(prompt, _as_text(output, self._shared.end_tokens))

    def _max_tokens(self) -> int:
        room = self._fitted.context.total - len(self._prompt.ids)
        return 0 if self._job.echo == "only" else min(self._sampling.max_new_tokens or room, room)

    def _was_one_leg(self, request: CompletionRequest, server: Server) -> bool:
        """Whether the request was kept short, only because the server's grammar would restart."""
        is_capped = request.sampling.max_new_tokens == server.dialect.grammar_restarts_after
        has_room = self._answer.tokens < self._max_tokens()
        return request.json_schema is not None and is_capped and has_room

    def _why_not_continue(self, server: Server, raw: str, prompt_tokens: int) -> str | None:
        limit = server.info.limit
        if limit and limit.input and prompt_tokens > limit.input:
            return f"continuing would pass the server's input limit of {limit.input} tokens"
        is_sentencepiece = self._renderer.vocabulary.is_sentencepiece
        if server.dialect.drops_first_space and is_sentencepiece and not raw.endswith("\n"):
            return "this server would lose the space at the seam"
        return None

    def _recount(self, server: Server) -> None:
        """Without ids, a chunk was counted as one token, though it may have held several."""
        if not server.dialect.streams_ids:
            raw = self._answer.raw
            counted = len(in_thread(lambda: self._renderer.vocabulary.encode(raw)))
            self._answer.tokens = max(self._answer.tokens, counted)

    def _describe(self) -> dict[str, Any]:
        renderer, vocabulary, stops = self._renderer, self._renderer.vocabulary, self._stops
        eos_ids = vocabulary.encode(vocabulary.eos) or vocabulary.eos_ids
        return {
            "input_prompt": self._prompt.text,
            "input_ids": self._prompt.ids,
            "max_seq_len": self._fitted.context.total,
            "eos_token_id": eos_ids[-1] if eos_ids else None,
            "stop_words_list": list(stops.reasons),
            "stop_word_ids_list": [vocabulary.encode(stop) for stop in stops.reasons],
            "tokenizer_info": f"{self._model.tokenizer_id} ({vocabulary.size} tokens)",
            "renderer_info": {
                "format": renderer.format.name,
                "tools": renderer.format.renders_tools,
                "output_format": self._family.name,
            },
            "generate_config": asdict(replace(self._sampling, max_new_tokens=self._max_tokens())),
        }


def _without(text: str, tokens: Collection[str]) -> str:
    for token in tokens:
        text = text.replace(token, "")
    return text


def _as_text(output: str, end_tokens: Collection[str]) -> str:
    """An end token in an unfinished answer was only spelled out. A prompt would make it real."""
    for token in end_tokens:
        output = output.replace(token, wedged(token))
    return output
