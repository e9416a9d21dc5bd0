"""One request of any client API, from its body to the last byte of its response."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Self

from aiohttp import web

from worker.coordinator.access.access_policy import AccessPolicy
from worker.coordinator.access.keys import KeyRules
from worker.coordinator.frontends.frontend import Frontend, ParsedRequest, ParseOptions
from worker.coordinator.http.answer_meter import AnswerMeter
from worker.coordinator.http.bodies import read_body
from worker.coordinator.http.budget import Share, body_budget, response_budget
from worker.coordinator.http.errors import HangUpError, RefusalError, problem_of
from worker.coordinator.http.event_stream import EventStream
from worker.coordinator.http.record import RECORD, RequestRecord, estimate_prompt_tokens
from worker.coordinator.http.whole_response import send_whole
from worker.coordinator.scheduler.scheduler import Scheduler
from worker.coordinator.service import Begun, Event, JobOptions, ServiceError, header_safe
from worker.coordinator.settings import CoordinatorSettings
from worker.coordinator.token_log import HeldToken
from worker.protocol.job import GenerateJob
from worker.protocol.to_coordinator import Token, Usage

# A stream with this request header is told where its job is. Others are not, as the first byte
# ends the time in which an error can be an HTTP status.
PLACEMENT_HEADER = "X-Show-Placement"

# Gets a finished answer's last chunks before its client does, and may amend them.
Keeper = Callable[[list[Any]], Awaitable[None]]


class RequestHandler:
    """Serves every endpoint: its frontend parses and writes, and this does all the waiting."""

    def __init__(
        self, scheduler: Scheduler, settings: CoordinatorSettings, policy: AccessPolicy
    ) -> None:
        self._scheduler = scheduler
        self._policy = policy
        self._keepalive_interval = settings.coordinator_keepalive_interval
        self.parse_options = ParseOptions(
            settings.coordinator_truncate, settings.coordinator_ignore_fields
        )
        self.bodies, self._responses = body_budget(), response_budget()

    async def serve(
        self, frontend: Frontend, request: web.Request, key: KeyRules
    ) -> web.StreamResponse:
        assert frontend.parse
        with Share(self.bodies, key.name) as share:
            parsed = frontend.parse(await read_body(request, share), self.parse_options)
            return await self.respond(frontend, request, parsed, key, share)

    def admit(self, request: web.Request, parsed: ParsedRequest, key: KeyRules) -> None:
        """Notes which model is meant. Raises RefusalError."""
        named = self._only_model(key) if parsed.model is None else parsed.model
        model = self._scheduler.full_name(self._policy.resolve(named))
        request[RECORD].stats.model = model
        if not key.allows(model):
            message = f"The key {key.name!r} may not use this model."
            raise RefusalError(403, "model_not_allowed", message, "model")

    def _only_model(self, key: KeyRules) -> str:
        models = list(filter(key.allows, self._scheduler.queues))
        if len(models) != 1:
            message = f"model is required, as there are {len(models)} to choose from"
            raise RefusalError(400, "invalid_request", message, "model")
        return models[0]

    async def respond(
        self,
        frontend: Frontend,
        request: web.Request,
        parsed: ParsedRequest,
        key: KeyRules,
        share: Share,
        keep: Keeper | None = None,
    ) -> web.StreamResponse:
        """`share` is the body's."""
        record = request[RECORD]
        self.admit(request, parsed, key)
        with Share(self._responses, key.name) as answers:
            share.grow_to(share.size * parsed.jobs_per_prompt)  # Each job is sent on its own.
            meter = AnswerMeter(answers, parsed.jobs)
            if parsed.stream:
                return await self._respond_streaming(frontend, request, parsed, key, meter, keep)
            with JobGroup(parsed, record, meter) as jobs:
                await jobs.start(self._scheduler, key)
                await jobs.wait()
                if keep:
                    await keep(jobs.chunks)
                # Inside the block, so that a drain waits for the last byte.
                return await send_whole(request, parsed.writer.fold(jobs.chunks), jobs.headers)

    async def _respond_streaming(
        self,
        frontend: Frontend,
        request: web.Request,
        parsed: ParsedRequest,
        key: KeyRules,
        meter: AnswerMeter,
        keep: Keeper | None,
    ) -> web.StreamResponse:
        record, backlog = request[RECORD], Share(self._responses, key.name)
        stream = EventStream(
            request, frontend, self._keepalive_interval, backlog, parsed.keep_alive
        )
        try:
            with JobGroup(
                parsed, record, meter, stream, PLACEMENT_HEADER in request.headers
            ) as jobs:
                await jobs.start(self._scheduler, key)
                stream.start()
                await jobs.wait()
                if keep:
                    await keep(jobs.chunks)
                last = b"".join(map(frontend.encode_event, jobs.chunks))
                await stream.end(last + frontend.end_of_stream)  # A drain waits for this too.
        except HangUpError as error:
            record.error = error
        except Exception as error:
            problem = problem_of(error)
            if not stream.is_open and problem.code not in frontend.streamed_errors:
                raise
            if not stream.is_open:
                stream.keep_alive()  # The stream's first events come before its last.
            record.error = error
            with suppress(HangUpError):
                await stream.end(frontend.encode_event(parsed.writer.fail(problem)))
        finally:
            stream.close()
        return stream.response


def job_options(
    parsed: ParsedRequest, record: RequestRecord, key: KeyRules, **others: Any
) -> JobOptions:
    assert record.span
    record.span.describe_call(parsed.jobs[0], record.stats.model)
    return JobOptions(
        parsed.affinity,
        request_id=record.id,
        trace_context=record.span.context,
        key_name=key.name,
        priority="low" if parsed.is_low_priority else key.priority,
        max_running=key.max_running,
        cache_salt=key.cache_salt(parsed.cache_salt),
        **others,
    )


class JobGroup:
    """A request's jobs, run side by side. Leaving its block cancels those that still run.

    Each event goes by plain calls into the record, through the writer, and to the stream.
    """

    def __init__(
        self,
        parsed: ParsedRequest,
        record: RequestRecord,
        meter: AnswerMeter,
        stream: EventStream | None = None,
        shows_placement: bool = False,
    ) -> None:
        self.headers: dict[str, str] = {}  # Complete by the first chunk.
        self.chunks: list[object] = []  # All that no stream has taken: it leaves the last.
        self._parsed = parsed
        self._record = record
        self._meter = meter
        self._stream = stream
        self._shows_placement = shows_placement
        self._withdrawals: list[Callable[[], None]] = []
        self._has_begun = False  # The first job has.
        self._early: list[tuple[int, Event]] = []  # The others' events until then.
        self._usages: dict[int, Usage | None] = {}  # Of the finished jobs.
        self._error: Exception | None = None
        self._ended = asyncio.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        while self._withdrawals:
            self._withdrawals.pop()()

    async def start(self, scheduler: Scheduler, key: KeyRules) -> None:
        """Raises ServiceError."""
        model = self._record.stats.model
        options = job_options(
            self._parsed,
            self._record,
            key,
            is_streamed=self._parsed.stream,
            on_placed=self._note_placement,
            models=scheduler.models_for(model, self._parsed.jobs, key.allows),
        )
        for index, job in enumerate(self._parsed.jobs):
            listener, is_repeat = partial(self._hear, index), not self._opens_prompt(index)
            self._withdrawals.append(
                await scheduler.submit(model, job, options, listener, is_repeat)
            )

    async def wait(self) -> None:
        """Until every job has finished. Raises the first error of any."""
        await self._ended.wait()
        if self._error:
            raise self._error

    def _note_placement(self, worker_name: str | None) -> None:
        if worker_name is not None:
            self._record.workers[worker_name] = None
        if self._stream and self._shows_placement and not self._ended.is_set():
            self._stream.tell_placement(worker_name)

    def _hear(self, index: int, event: Event | ServiceError) -> None:
        """A worker's link calls this, so whatever goes wrong ends this request alone."""
        if self._ended.is_set():
            return
        try:
            if isinstance(event, ServiceError):
                raise event
            self._meter.count(index, event)
            if self._has_begun:
                self._pass_on(index, event)
            elif index == 0:
                self._begin(event)
            else:
                self._meter.count_unpacked(event)
                self._early.append((index, event))
        except Exception as error:
            self._error = error
            self._ended.set()

    def _begin(self, begun: Event) -> None:
        assert isinstance(begun, Begun)
        self._has_begun = True
        self._record.stats.model = begun.fallback or self._record.stats.model
        self.headers["X-Worker-Name"] = header_safe(begun.worker_name)
        self._record.stats.wait_ms = self._record.stats.elapsed_ms()
        if self._stream:
            self._stream.begin(self._write(0, begun), self.headers)
        else:
            self.chunks += self._write(0, begun)
        for index, event in self._early:
            self._pass_on(index, event)
        self._early.clear()

    def _pass_on(self, index: int, event: Event) -> None:
        chunks = self._write(index, event)
        if not self._stream or self._record.stats.is_finished:
            self.chunks += chunks
        elif chunks or not isinstance(event, Begun):  # A server may still refuse a job that began.
            self._stream.send(chunks)
        if self._record.stats.is_finished:
            self._ended.set()
            if self._stream:
                self._stream.expect_end()

    def _write(self, index: int, event: Event) -> list[object]:
        record, stats = self._record, self._record.stats
        if isinstance(event, Token):
            if stats.first_token_ms is None:
                stats.first_token_ms = stats.elapsed_ms()
            if isinstance(event, HeldToken):  # It comes again at the end.
                record.completion_tokens += event.tokens
                return []
            if self._stream:
                record.completion_tokens += event.tokens
        elif isinstance(event, Begun):
            record.workers[event.worker_name] = None
            if self._opens_prompt(index) and not self._only_renders(index):
                job = self._parsed.jobs[index]
                record.prompt_tokens += event.prompt_tokens or estimate_prompt_tokens(job)
        else:
            self._usages[index] = None if self._only_renders(index) else event.usage
            if len(self._usages) == len(self._parsed.jobs):
                stats.is_finished, stats.usage = True, self._total_usage()
                if stats.usage:
                    record.prompt_tokens = stats.usage.prompt_tokens
                    record.completion_tokens = stats.usage.completion_tokens
        return self._parsed.writer.write(index, event, stats)

    def _only_renders(self, index: int) -> bool:
        job = self._parsed.jobs[index]
        return isinstance(job, GenerateJob) and job.render_only

    def _opens_prompt(self, index: int) -> bool:
        """Of the jobs that share a prompt, only the first counts its tokens."""
        return index % self._parsed.jobs_per_prompt == 0

    def _total_usage(self) -> Usage | None:
        usages = {index: usage for index, usage in self._usages.items() if usage}
        if len(usages) < len(self._usages):
            return None
        prompts = [usage for index, usage in usages.items() if self._opens_prompt(index)]
        cached = [usage.cached_tokens for usage in prompts if usage.cached_tokens is not None]
        return Usage(
            sum(usage.prompt_tokens for usage in prompts),
            sum(usage.completion_tokens for usage in usages.values()),
            sum(cached) if cached else None,
            sum(usage.reasoning_tokens for usage in usages.values()),
        )
