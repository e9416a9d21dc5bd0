"""One request of any client API, from its body to the last byte of its response."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress

from aiohttp import web

from worker.coordinator.frontends.frontend import Frontend, ParsedRequest, RequestStats
from worker.coordinator.http.errors import HangUpError, problem_of
from worker.coordinator.http.metrics import CoordinatorMetrics
from worker.coordinator.service import Begun, Event, Service
from worker.coordinator.settings import CoordinatorSettings
from worker.protocol import codec
from worker.protocol.to_coordinator import Token, Usage

BODY_TIMEOUT = 60
WRITE_TIMEOUT = 60
# The first chunk waits this long for a token, so that a generation server's refusal can still be
# an HTTP status.
REFUSAL_WINDOW = 0.5

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Or nginx holds the stream back.
}


class RequestHandler:
    """Serves every endpoint: its frontend parses and writes, and this does all the waiting."""

    def __init__(
        self, service: Service, metrics: CoordinatorMetrics, settings: CoordinatorSettings
    ) -> None:
        self._service = service
        self._metrics = metrics
        self._settings = settings

    async def serve(self, frontend: Frontend, request: web.Request) -> web.StreamResponse:
        stream = EventStream(request, frontend, self._settings.coordinator_keepalive_interval)
        try:
            with self._metrics.count_request() as stats:
                truncate = self._settings.coordinator_truncate
                parsed = frontend.parse(await _read_body(request), truncate)
                stats.model = parsed.model
                async with AsyncExitStack() as cleanup:
                    jobs = JobGroup(parsed, stats, cleanup)
                    await jobs.start(self._service)
                    if not parsed.stream:
                        return await _respond_whole(jobs, parsed)
                    cleanup.callback(asyncio.create_task(stream.keep_alive()).cancel)
                    await _respond_streaming(jobs, stream)
                    await stream.write(frontend.end_of_stream)
        except Exception as error:
            if not stream.is_open:
                raise
            if not isinstance(error, HangUpError):
                with suppress(HangUpError):
                    await stream.send([parsed.writer.fail(problem_of(error))])
        return stream.response


class JobGroup:
    """A request's jobs, run side by side. Each event goes into the stats, then to the writer."""

    def __init__(self, parsed: ParsedRequest, stats: RequestStats, cleanup: AsyncExitStack) -> None:
        self.stats = stats
        self.headers: dict[str, str] = {}  # Complete by the first chunk.
        self._parsed = parsed
        self._cleanup = cleanup  # Cancels every job that still runs.
        self._events: list[AsyncIterator[Event]] = []
        self._usages: dict[int, Usage | None] = {}  # Of the finished jobs.
        # Short, so that a slow client's backlog stays with the service, which bounds it.
        self._merged: asyncio.Queue[tuple[int, Event] | Exception] = asyncio.Queue(len(parsed.jobs))

    async def start(self, service: Service) -> None:
        """Raises ServiceError."""
        for job in self._parsed.jobs:
            run = service.run(self._parsed.model, job, self._parsed.affinity)
            self._events.append(await self._cleanup.enter_async_context(run))

    async def first_chunks(self) -> list[object]:
        """Waits until a worker takes the first job. Raises ServiceError."""
        begun = await anext(self._events[0])
        assert isinstance(begun, Begun)
        self.headers["X-Worker-Name"] = begun.worker_name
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

    def _write(self, index: int, event: Event) -> list[object]:
        stats = self.stats
        if isinstance(event, Token):
            if stats.first_token_ms is None:
                stats.first_token_ms = stats.elapsed_ms()
        elif not isinstance(event, Begun):
            self._usages[index] = None if self._parsed.jobs[index].render_only else event.usage
            if len(self._usages) == len(self._events):
                stats.is_finished, stats.usage = True, self._total_usage()
        return self._parsed.writer.write(index, event, stats)

    def _total_usage(self) -> Usage | None:
        prompt = completion = 0
        for index, usage in self._usages.items():
            if usage is None:
                return None
            prompt += 0 if index % self._parsed.jobs_per_prompt else usage.prompt_tokens
            completion += usage.completion_tokens
        return Usage(prompt, completion)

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


async def _read_body(request: web.Request) -> bytes:
    try:
        async with asyncio.timeout(BODY_TIMEOUT):
            return await request.read()
    except TimeoutError:
        raise web.HTTPRequestTimeout(text=f"The body took over {BODY_TIMEOUT} s.") from None
    except (web.RequestPayloadError, ConnectionError):
        raise web.HTTPBadRequest(text="The body could not be read.") from None
