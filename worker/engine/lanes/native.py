"""The native lane: the server's own chat route renders the conversation and parses the output.

It serves images, and models whose template or calls the worker cannot handle. Counts, raw prompts
and continuations are the server's work too, as far as it can do them.
"""

import contextlib
import itertools
import re
from collections.abc import Generator, Iterator
from typing import Any

import gevent
from msgspec.structs import asdict, replace

from worker.engine.dialects.dialect import Chunk
from worker.engine.failures import Kind, ServerError
from worker.engine.lanes.chat_reader import ChatReader
from worker.engine.lanes.continuation import Written, go_on, way_for
from worker.engine.lanes.lane import TextGeneration, honoured_sampling
from worker.engine.lanes.server_prompt import ServerPrompt
from worker.engine.model.model import Model
from worker.engine.schemas.checker import BoundedChecker
from worker.engine.servers import stream
from worker.engine.servers.pool import DeploymentPool
from worker.engine.servers.server import Server
from worker.engine.threads import in_thread
from worker.protocol import codec
from worker.protocol.features import needs_of, param_of
from worker.protocol.job import (
    FinishReason,
    GenerateJob,
    Image,
    Job,
    Message,
    decline,
    fault,
    invalid,
)
from worker.protocol.to_coordinator import GeneratedText, Progress, Started, Token
from worker.text.families.family import CallFormat, Family
from worker.text.families.formats import CALL_FORMATS
from worker.text.families.written_call import WrittenCall
from worker.text.output.answer import Answer
from worker.text.output.calls import SPARE_TOKENS, Calls, wrong_shape
from worker.text.output.constraints import JsonFormat
from worker.text.output.toolbox import Toolbox
from worker.text.output.turn import TurnParser, turn_parser
from worker.text.prompt.budget import TooLongError
from worker.text.prompt.builder import require_plain_variables
from worker.text.prompt.chat_template import TemplateFormat
from worker.text.prompt.markers import Defuser
from worker.text.prompt.plain_schemas import with_plain_schema
from worker.text.prompt.tools import tool_names, with_parsed_arguments
from worker.text.vocabulary import Vocabulary

_COUNT_SECONDS = 10
_MAX_CHARACTERS_PER_TOKEN = 64  # Prose has about 4.
_BASE64 = re.compile(r"[A-Za-z0-9+/\r\n]+=*\s*")
_NEED_A_PROMPT = ("prompt_ids", "echo", "partial", "max_thinking_tokens", "user_template")
_NEED_A_CHAT = ("images", "tools", "forced_call")


class NativeLane:
    """Hands conversations to the server's chat route, and relays what it makes of them."""

    def __init__(self, model: Model, pool: DeploymentPool) -> None:
        self.model = model
        self.pool = pool

    def lacks(self, server: Server) -> dict[str, str]:
        route, this_server = server.dialect.chat, f"this {server.dialect.name} server"
        impossible = "is not possible where the server builds the prompt"
        lacks = dict.fromkeys(_NEED_A_PROMPT, impossible)
        if not server.dialect.tokenizer:
            lacks["debug"] = lacks["render_only"] = (
                f"cannot count or show the prompt, as {this_server} builds it and does not "
                "tokenize. For a count, ask for one token and read the answer's usage"
                + ("" if self.model.tokenizer else ", or set the worker's TOKENIZER_ID")
            )
            if not (route and route.render):
                lacks["prompt"] = impossible
        if not (server.continues and all(server.continues.values())):
            lacks["continuation"] = f"has not been shown to work on {this_server}"
            if server.continues and not any(server.continues.values()):
                lacks["resume"] = lacks["continuation"]
        if route is None or server.has_chat is False:
            problem = f"cannot be served: {this_server} has no working chat route"
            return lacks | dict.fromkeys(_NEED_A_CHAT, problem)
        missing = route.lacks | server.info.lacks | server.info.chat_lacks
        templates = self.model.templates.values() if route.uses_models_template else ()
        if templates and not any("tools" in template for template in templates):
            missing |= {"tools"}  # The server would leave them out, and say nothing.
        if "tools" in missing:
            missing |= {"forced_call", "schema_beside_tools"}
        lacks |= dict.fromkeys(missing, f"is not supported by the chat route of {this_server}")
        has_vision = server.info.with_vision(self.model.has_vision).has_vision
        if has_vision is False:
            lacks["images"] = "cannot be seen: this model has no vision"
        elif has_vision is None and not route.refuses_unseen_images:
            lacks["images"] = (
                f"might be ignored: neither {this_server} nor the model's config.json "
                "says that the model has vision"
            )
        return lacks

    def find_chat(self) -> None:
        """Try each server's chat route. It waits for first use, since many workers need none."""
        for deployment in self.pool.healthy:
            with contextlib.suppress(ServerError):  # The job's attempts will meet that trouble too.
                deployment.server.find_chat(self.model.name_at(deployment.server.info))

    def prepare(self, request_id: str, job: Job) -> "NativeGeneration":
        assert isinstance(job, GenerateJob)
        self.find_chat()
        servers = [deployment.server for deployment in self.pool.healthy]
        lacks = {name: why for server in servers for name, why in self.lacks(server).items()}
        sampling = honoured_sampling(job, [(s.dialect.name, self.lacks(s)) for s in servers])
        job = replace(job, sampling=sampling)
        needs = set(needs_of(job))
        if any(message.tool_calls for message in job.messages):
            needs.add("tools")  # A template without tools would leave earlier calls out.
        if missing := needs.intersection(lacks):
            raise decline(param_of(min(missing)), lacks[min(missing)])
        for server in servers if job.json_schema is not None else ():
            if problem := server.dialect.schema_problem(job.json_schema or {}):
                raise decline("response_format", f"cannot be enforced: this server {problem}")
        return NativeGeneration(self, request_id, job)


class NativeGeneration(TextGeneration):
    """A conversation and its answer. Each attempt goes on from the output so far, if it can."""

    def __init__(self, lane: NativeLane, request_id: str, job: GenerateJob) -> None:
        model = self._model = lane.model
        self._id, self._servers = request_id, lane.pool.servers
        if not self._servers:
            raise fault("returned", "no generation server is healthy")
        require_plain_variables(job.template_kwargs)
        tool_names(job)
        checker = BoundedChecker()
        self._toolbox = Toolbox.of(job, checker)
        self._format = None if job.json_schema is None else JsonFormat(job.json_schema, checker)
        size = sum(len(message.content) for message in job.messages)
        defused = in_thread(lambda: _for_template(_defused(job, model.defuser), model), size=size)
        self._markers = model.defuser.defused_in(defused, job)
        context, server = model.context(lane.pool.limits), self._servers[0]
        self._prompt = ServerPrompt(defused, context, server, model.name_at(server.info))
        job, most = self._prompt.job, context.max_input
        can_count = all(model.shares_tokenizer_with(server.info) for server in self._servers)
        vocabulary = model.tokenizer if can_count else None
        length = len(self._prompt.ids) or in_thread(
            lambda: _least_tokens(job.messages, vocabulary, most + 1), size=size
        )
        if length > most and not job.is_count:
            raise TooLongError(length, most, is_exact=False).in_context(context.total)
        room = context.total - length
        self._max_tokens = min(job.sampling.max_new_tokens or room, room)
        self._job = _without_limit(job) if job.sampling.max_new_tokens >= room else job
        self._stops: dict[str, FinishReason] = dict.fromkeys(
            [*job.stop, *model.stop_words], "stop_sequence"
        )
        self._instruction = ""
        self._begin()
        self._counts = Chunk()
        self._was_cut = False  # The worker ended the answer, not the server.

    @property
    def prompt(self) -> str:
        turns = (f"{message.role}: {message.content}" for message in self._job.messages)
        return self._job.prompt or "\n\n".join(turns)

    def instruct(self, instruction: str) -> None:
        messages = list(self._job.messages)
        last = max((i for i, message in enumerate(messages) if message.role == "user"), default=0)
        self._instruction = instruction
        instruction, question = self._model.defuser.text(instruction), messages[last]
        parts = [instruction, *question.parts] if question.parts else []
        messages[last] = replace(question, content=instruction + question.content, parts=parts)
        self._job = replace(self._job, messages=messages)

    def started(self) -> Started:
        """Unless it was counted, the prompt's length is known only at the end."""
        job, prompt = self._job, self._prompt
        servers = self._servers
        thought = "." if any("reasoning" in server.continues for server in servers) else ""
        samples = {"text": Written(thought, "."), "reasoning": Written(".")}
        fragile = [
            part
            for part, written in samples.items()
            if not all(way_for(server, job, written) for server in servers)
        ]
        ways = (
            way_for(server, job, Written(**{part: "."}))
            for server in servers
            for part in server.continues or ["text"]
        )
        return Started(
            self._id,
            len(prompt.ids),
            prompt.is_truncated,
            prompt.describe() if self._wants_description else None,
            prompt.stamp(self._instruction),
            can_continue=any(ways),
            can_always_continue=not ("text" in fragile or job.tools),
            fragile_parts=(*fragile, "call"),  # The model would have to write it again, alike.
        )

    def attempt(self, server: Server) -> Iterator[Token | Progress]:
        if not self._answer.has_sent:
            self._begin()
        elif self._reader.has_calls:
            raise fault("cannot_continue", "the answer was interrupted in a call")
        answer, name = self._answer, self._model.name_at(server.info)
        earlier_tokens, self._counts = answer.tokens, Chunk()
        try:
            yield from self._relay(server, name)
        except ServerError as error:
            has_advanced = answer.tokens > earlier_tokens
            if has_advanced or not (error.is_about_length and self._job.sampling.max_new_tokens):
                raise
            self._job = _without_limit(self._job)
            yield from self._relay(server, name)
        while answer.calls and (bad := answer.calls.bad):
            again = yield from self._ask_again(server, name, bad)
            if frame := answer.settle(again):
                yield frame
        if earlier_tokens:  # The server has counted the answer so far as prompt.
            self._counts = Chunk()
        if self._counts.prompt_tokens is None and (self._was_cut or earlier_tokens):
            self._count_prompt(server, name)

    def result(self) -> GeneratedText:
        prompt_tokens = self._counts.prompt_tokens or len(self._prompt.ids)
        return self._result(self._answer.text, prompt_tokens, self._counts.cached_tokens)

    def _begin(self) -> None:
        """Start on the answer, or on the rest of one that was handed over."""
        job = self._job
        delivered = job.resume.calls if job.resume else ()
        calls = Calls(self._toolbox, delivered, job.dispatch.is_streamed)
        self._answer = Answer(
            self._id,
            self._stops,
            parser=self._parser(calls),
            calls=calls,
            turn_ends=self._model.stop_words,
            defused=self._markers,
        )
        self._reader = ChatReader(self._answer, job.split_reasoning, self._call_format())
        if job.resume:
            self._reader.replay(job.resume)

    def _parser(self, calls: Calls) -> TurnParser | None:
        """A server passes on a call that it cannot read as text, where it must not stay."""
        if self._toolbox.is_forced or not (call_format := self._call_format()):
            return None
        return turn_parser(Family(calls=call_format), None, calls)

    def _call_format(self) -> CallFormat | None:
        if not (self._toolbox.names and self._job.split_reasoning):
            return None
        renderer = self._model.renderer
        return (renderer and renderer.family.calls) or CALL_FORMATS["hermes"]

    def _rest(self, server: Server, name: str) -> stream.Chunks:
        job, tokens, written = self._job, self._answer.tokens, self._reader.written
        if tokens >= self._max_tokens:
            return (chunk for chunk in [Chunk(finish="length")])
        if (way := way_for(server, job, written)) is None:
            problem = f"this {server.dialect.name} server cannot continue its {written.open_part}"
            raise fault("cannot_continue", f"the answer was interrupted, and {problem}")
        most, least = job.sampling.max_new_tokens, job.sampling.min_tokens
        rest = {"max_new_tokens": max(0, most - tokens), "min_tokens": max(0, least - tokens)}
        job = replace(job, sampling=replace(job.sampling, **rest))
        if not job.is_raw:  # A marker that the model has only spelled out would become real.
            written = Written(*map(self._model.defuser.text, written))
        return go_on(server, job, name, written, way, self._model.has_vision)

    def _relay(self, server: Server, name: str) -> Iterator[Token | Progress]:
        answer, reader, self._progress_due = self._answer, self._reader, 0.0
        with contextlib.closing(self._rest(server, name)) as chunks:
            for chunk in chunks:
                if chunk.prompt_tokens is not None:
                    self._counts = chunk
                has_output = chunk.text or chunk.reasoning or chunk.calls
                is_over = bool(
                    has_output and answer.tokens >= self._max_tokens and not chunk.finish
                )
                frames = [] if is_over else list(filter(None, [reader.add(chunk)]))
                self._was_cut = is_over or answer.finish_reason is not None
                if not answer.finish_reason and (is_over or chunk.finish):
                    frames += reader.finish(chunk.finish or "length")
                if answer.finish_reason:
                    self._require_shape()
                    yield from frames
                    break
                if frames:
                    yield frames[0]
                elif chunk.is_reading or (chunk.tokens and self._is_progress_due()):
                    yield Progress(self._id, chunk.is_reading)
            if chunk.finish or self._counts.prompt_tokens is None:
                counts = stream.last_counts(chunks)
                answer.tokens += 0 if self._was_cut else counts.tokens
                self._counts = self._counts if counts.prompt_tokens is None else counts

    def _require_shape(self) -> None:
        """A server may take `tool_choice` or `response_format`, and ignore it."""
        answer = self._answer
        if answer.finish_reason == "length" or (answer.calls and answer.calls.written):
            return
        if self._toolbox.is_forced:
            problem = "no call, though tool_choice requires one"
        elif self._format and not self._format.fits(answer.text):
            problem = "an answer that does not fit response_format"
        else:
            return
        if answer.is_cut:
            raise invalid("stop", f"ended the answer too soon, which left {problem}")
        raise wrong_shape(problem)

    def _ask_again(
        self, server: Server, name: str, bad: WrittenCall
    ) -> Generator[Progress, None, WrittenCall | None]:
        """Force the call, so that the server's grammar writes it."""
        written = self._answer.calls.written if self._answer.calls else []
        # Asked for one of several calls of a tool, the model would write the first.
        is_alone = sum(call.name == bad.name for call in written) == 1
        route = server.dialect.chat
        can_force = route and "forced_call" not in route.lacks | server.info.chat_lacks
        if not (is_alone and can_force and bad.name in self._toolbox.names):
            return None
        job = replace(self._job, tool_choice="required", tool_name=bad.name, json_schema=None)
        # A grammar may allow endless white space.
        most = min(self._max_tokens, self._answer.tokens + bad.length + SPARE_TOKENS)
        if most < self._max_tokens:
            job = replace(job, sampling=replace(job.sampling, max_new_tokens=most, min_tokens=0))
        calls = Calls(Toolbox((), BoundedChecker()))  # It releases nothing.
        reader = ChatReader(Answer(self._id, {}, calls=calls), split_reasoning=True)
        try:
            with contextlib.closing(server.chat(job, name, self._model.has_vision)) as chunks:
                for chunk in chunks:
                    if chunk.finish == "length":
                        return None
                    reader.add(chunk)
                    yield Progress(self._id, chunk.is_reading)
        except ServerError as error:
            if error.kind is not Kind.REFUSAL:
                raise
            return None  # Such as of a schema that its grammars cannot express.
        for call in calls.written:
            call.close()
        return next((call for call in calls.written if call.name == bad.name), None)

    def _count_prompt(self, server: Server, name: str) -> None:
        """Ask again for one token, because no stream has given the usage of the prompt alone."""
        if self._prompt.ids and not self._instruction:
            return
        job = replace(
            self._job, sampling=replace(self._job.sampling, max_new_tokens=1, min_tokens=0)
        )
        way = way_for(server, job, Written())
        assert way
        with (
            contextlib.suppress(ServerError),
            gevent.Timeout(_COUNT_SECONDS, stream.Expired),
            contextlib.closing(
                go_on(server, job, name, Written(), way, self._model.has_vision)
            ) as chunks,
        ):
            events = (chunk for chunk in chunks if not chunk.is_reading)
            for chunk in itertools.islice(events, 3):  # The token, the end and the usage.
                self._counts.prompt_tokens = chunk.prompt_tokens or self._counts.prompt_tokens


def _without_limit(job: GenerateJob) -> GenerateJob:
    """vLLM refuses a `max_tokens` above what the prompt leaves, which only the server knows."""
    return replace(job, sampling=replace(job.sampling, max_new_tokens=0))


def _least_tokens(messages: list[Message], vocabulary: Vocabulary | None, cap: int) -> int:
    """The prompt has at least this many, whatever the server's template adds. Stops near `cap`."""
    count = 0
    for message in messages:
        text = message.content
        if message.role == "assistant":  # Templates leave earlier reasoning out.
            text = text.rpartition("</think>")[2]
        if vocabulary is None:
            count += len(text) // _MAX_CHARACTERS_PER_TOKEN
        elif count < cap:
            count += vocabulary.count(text.strip(), cap - count)
    return count


def _for_template(job: GenerateJob, model: Model) -> GenerateJob:
    """The server's template wants the same schemas and call ids as the worker's copy of it."""
    template = model.renderer and model.renderer.format
    if not isinstance(template, TemplateFormat):
        return job
    if not template.shows_whole_schemas:  # The server's grammar has to go on allowing each choice.
        job = replace(job, tools=[with_plain_schema(t, keeps_choices=True) for t in job.tools])
    if not any(message.tool_calls for message in job.messages):
        return job
    chat = [
        {key: value for key, value in asdict(message).items() if value is not None}
        for message in job.messages
    ]
    return replace(job, messages=[Message(**entry) for entry in template.with_own_ids(chat)])


def _defused(job: GenerateJob, defuser: Defuser) -> GenerateJob:
    return replace(
        job,
        messages=[_defused_message(message, defuser) for message in job.messages],
        tools=defuser.tree(job.tools),
        template_kwargs=defuser.tree(job.template_kwargs),
        reasoning_effort=defuser.tree(job.reasoning_effort),
    )


def _defused_message(message: Message, defuser: Defuser) -> Message:
    parts: list[str | Image] = []
    # Texts side by side are joined first, or a marker could be split between two.
    for is_text, run in itertools.groupby(message.parts, lambda part: isinstance(part, str)):
        alike: list[Any] = list(run)
        parts += [defuser.text("\n".join(alike))] if is_text else map(_checked, alike)
    return Message(
        message.role,
        defuser.text(message.content),
        defuser.tree(message.name),
        defuser.tree(message.reasoning_content),
        [_defused_call(call, defuser) for call in message.tool_calls or ()] or None,
        defuser.tree(message.tool_call_id),
        parts,
    )


def _checked(image: Image) -> Image:
    """TGI pastes the URL into its prompt, where anything but base64 could hold a second one."""
    if not _BASE64.fullmatch(image.url, image.url.index(",") + 1):
        raise invalid("image_url", "is not valid base64")
    return image


def _defused_call(call: dict[str, Any], defuser: Defuser) -> dict[str, Any]:
    """The server parses the arguments, which would turn an escaped marker into a real one."""
    defused: dict[str, Any] = defuser.tree(with_parsed_arguments(call))
    function = defused["function"]
    if not isinstance(function["arguments"], dict):  # The server would refuse a broken call.
        function["arguments"] = {"arguments": function["arguments"]}
    function["arguments"] = codec.encode(function["arguments"]).decode()
    return defused
