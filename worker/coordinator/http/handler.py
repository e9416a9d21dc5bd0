"""One request of any client API, from its body to the last byte of its response."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress

from aiohttp import web

from worker.coordinator.access.keys import KeyRules
from worker.coordinator.access.policy import AccessPolicy
from worker.coordinator.frontends.frontend import Frontend, ParsedRequest, ParseOptions
from worker.coordinator.http.bodies import BodyBudget, BodyShare, read_body
from worker.coordinator.http.errors import HangUpError, RefusalError, problem_of
from worker.coordinator.http.record import RECORD, RequestRecord
from worker.coordinator.service import Begun, Event, JobOptions, Service, header_safe
from worker.coordinator.settings import CoordinatorSettings
from worker.protocol import codec
from worker.protocol.to_coordinator import Token, Usage

WRITE_TIMEOUT = 60
# The first chunk waits this long for a token, so that a generation server's refusal can still be
# an HTTP status.
REFUSAL_WINDOW = 0.5
# A stream with this request header is told where its job is. Others are not, as the first byte
# ends the time in which an error can be an HTTP status.
PLACEMENT_HEADER = "X-Show-Placement"

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Or nginx holds the stream back.
}


class RequestHandler:
    """Serves every endpoint: its frontend parses and writes, and this does all the waiting."""

    def __init__(
        self, service: Service, settings: CoordinatorSettings, policy: AccessPolicy
    ) -> None:
        self._service = service
        self._policy = policy
        self._keepalive_interval = settings.coordinator_keepalive_interval
        self._parse_options = ParseOptions(
            settings.coordinator_truncate, settings.coordinator_ignore_fields
        )
        self._budget = BodyBudget()

    async def serve(
        self, frontend: Frontend, request: web.Request, key: KeyRules
    ) -> web.StreamResponse:
        record = request[RECORD]
        stream = EventStream(request, frontend, self._keepalive_interval)
        try:
            async with AsyncExitStack() as cleanup:
                share = BodyShare(self._budget, key.name)
                cleanup.callback(share.release)
                parsed = frontend.parse(await read_body(request, share), self._parse_options)
                record.stats.model = model = self._policy.resolve(parsed.model)
                if not key.allows(model):
                    message = f"The key {key.name!r} may not use this model."
                    raise RefusalError(403, "model_not_allowed", message, "model")
                share.grow_to(share.size * parsed.jobs_per_prompt)  # Each job is sent on its own.
                jobs = JobGroup(parsed, record, cleanup)
                if parsed.stream and PLACEMENT_HEADER in request.headers:
                    jobs.placements = asyncio.Queue()
                    cleanup.callback(asyncio.create_task(stream.tell(jobs.placements)).cancel)
                await jobs.start(self._service, model, key)
                if not parsed.stream:
                    return await _respond_whole(jobs, parsed)
                cleanup.callback(asyncio.create_task(stream.keep_alive()).cancel)
                await _respond_streaming(jobs, stream)
                await stream.write(frontend.end_of_stream)
        except Exception as error:
            if not stream.is_open:
                raise
            record.error = error
            if not isinstance(error, HangUpError):
                with suppress(HangUpError):
                    await stream.send([parsed.writer.fail(problem_of(error))])
        return stream.response


class JobGroup:
    """A request's jobs, run side by side. Each event goes into the record, then to the writer."""

    def __init__(
        self, parsed: ParsedRequest, record: RequestRecord, cleanup: AsyncExitStack
    ) -> None:
        self.stats = record.stats
        self.headers: dict[str, str] = {}  # Complete by the first chunk.
        self.placements: asyncio.Queue[str | None] | None = None  # For a client that asks.
        self._parsed = parsed
        self._record = record
        self._cleanup = cleanup  # Cancels every job that still runs.
        self._events: list[AsyncIterator[Event]] = []
        self._usages: dict[int, Usage | None] = {}  # Of the finished jobs.
        # Short, so that a slow client's backlog stays with the service, which bounds it.
        self._merged: asyncio.Queue[tuple[int, Event] | Exception] = asyncio.Queue(len(parsed.jobs))

    async def start(self, service: Service, model: str, key: KeyRules) -> None:
        """Raises ServiceError."""
        options = JobOptions(
            self._parsed.affinity,
            request_id=self._record.id,
            key_name=key.name,
            priority="low" if self._parsed.is_low_priority else key.priority,
            max_running=key.max_running,
            is_streamed=self._parsed.stream,
            on_placed=self._note_placement,
        )
        for job in self._parsed.jobs:
            run = service.run(model, job, options)
            self._events.append(await self._cleanup.enter_async_context(run))

    async def first_chunks(self) -> list[object]:
        """Waits until a worker takes the first job. Raises ServiceError."""
        begun = await anext(self._events[0])
        assert isinstance(begun, Begun)
        self.headers["X-Worker-Name"] = header_safe(begun.worker_name)
        self.stats.wait_ms = self.stats.elapsed_ms()
        if len(self._events) > 1:  # A single job is spared the detour.
            for index in range(len(self._events)):
                self._cleanup.callback(asyncio.create_task(self._pump(index)).cancel)
        return self._write(0, begun)

    async def next_chunks(self) -> list[object]:
        """Of any job's next event. Raises ServiceError. Cancelling the wait loses nothing."""
        if len(self._events) == 1:
            return self._write(0, await anext(self._events[0]))
        item = await self._merged.get()
        if isinstance(item, Exception):
            raise item
        return self._write(*item)

    def _note_placement(self, worker_name: str | None) -> None:
        if worker_name is not None:
            self._record.workers[worker_name] = None
        if self.placements is not None:
            self.placements.put_nowait(worker_name)

    def _write(self, index: int, event: Event) -> list[object]:
        record, stats = self._record, self.stats
        if isinstance(event, Token):
            record.completion_tokens += event.tokens
            if stats.first_token_ms is None:
                stats.first_token_ms = stats.elapsed_ms()
        elif isinstance(event, Begun):
            record.workers[event.worker_name] = None
            if self._opens_prompt(index) and not self._parsed.jobs[index].render_only:
                record.prompt_tokens += event.prompt_tokens or 0
        else:
            self._usages[index] = None if self._parsed.jobs[index].render_only else event.usage
            if len(self._usages) == len(self._events):
                stats.is_finished, stats.usage = True, self._total_usage()
                if stats.usage:
                    record.prompt_tokens = stats.usage.prompt_tokens
                    record.completion_tokens = stats.usage.completion_tokens
        return self._parsed.writer.write(index, event, stats)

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
        )

    async def _pump(self, index: int) -> None:
        try:
            async for event in self._events[index]:
                await self._merged.put((index, event))
        except Exception as error:
            await self._merged.put(error)


class EventStream:
    """Server-sent events to one client. Until the first, an error can still be an HTTP status."""

    def __init__(self, request: web.Request, frontend: Frontend, keepalive_interval: float) -> None:
        self.response = web.StreamResponse(headers=_STREAM_HEADERS)
        self.is_open = False
        self._request = request
        self._frontend = frontend
        self._keepalive_interval = keepalive_interval
        self._written_at = 0.0

    async def send(self, chunks: list[object]) -> None:
        if chunks:
            await self.write(b"".join(map(self._frontend.encode_event, chunks)))

    async def keep_alive(self) -> None:
        """Runs until it is cancelled."""
        self._written_at = time.monotonic()
        with suppress(HangUpError):
            while True:
                if (wait := self._written_at + self._keepalive_interval - time.monotonic()) > 0:
                    await asyncio.sleep(wait)
                else:
                    await self.write(self._frontend.keep_alive)

    async def tell(self, placements: asyncio.Queue[str | None]) -> None:
        """Writes each as a comment. Runs until it is cancelled."""
        with suppress(HangUpError):
            while True:
                await self.write(b": worker %b\n\n" % codec.encode(await placements.get()))

    async def write(self, data: bytes) -> None:
        """Raises HangUpError."""
        self._written_at = time.monotonic()
        try:
            if not self.is_open:
                self.is_open = True
                await self.response.prepare(self._request)
            async with asyncio.timeout(WRITE_TIMEOUT):
                await self.response.write(data)
        except (TimeoutError, ConnectionError):
            if self._request.transport:
                self._request.transport.abort()
            raise HangUpError from None


async def _respond_whole(jobs: JobGroup, parsed: ParsedRequest) -> web.Response:
    chunks = await jobs.first_chunks()
    while not jobs.stats.is_finished:
        chunks += await jobs.next_chunks()
    return web.json_response(body=codec.encode(parsed.writer.fold(chunks)), headers=jobs.headers)


async def _respond_streaming(jobs: JobGroup, stream: EventStream) -> None:
    chunks = await jobs.first_chunks()
    stream.response.headers.update(jobs.headers)  # Too late if a keep-alive has left.
    with suppress(TimeoutError):
        async with asyncio.timeout(REFUSAL_WINDOW):
            chunks += await jobs.next_chunks()
    await stream.send(chunks)
    while not jobs.stats.is_finished:
        await stream.send(await jobs.next_chunks())
