"""A session's requests, each from its arrival to its terminal frame."""

import contextlib
from collections.abc import Callable
from time import monotonic

import gevent
from loguru import logger
from msgspec.structs import asdict

from worker.daemon import open_assistant
from worker.daemon.outbox import Outbox
from worker.daemon.worker import Worker
from worker.engine.attempt.pipeline import JobStats
from worker.protocol.codec import storable
from worker.protocol.job import Dispatch, Job, JobError, fault, takes_slot
from worker.protocol.to_coordinator import (
    Error,
    GeneratedText,
    Progress,
    SafePrompt,
    Started,
    Timings,
    Token,
)
from worker.protocol.to_worker import JobFrame, Work
from worker.runtime import logs, traces

_OUTCOMES = {
    "invalid_request": "refused",
    "declined": "refused",
    "context_length_exceeded": "refused",
    "refused": "refused",
    "cancelled": "cancelled",
    "returned": "returned",
}


class Request:
    """One job on this worker. It sends the job's frames, and then exactly one terminal frame."""

    def __init__(
        self, work: Work | JobFrame, worker: Worker, outbox: Outbox, size: int = 0
    ) -> None:
        self.id = work.id
        self.is_over = False
        self.size = size  # Of its job, in bytes of memory.
        self.takes_slot = isinstance(work, Work) or takes_slot(work.job)
        self._work, self._worker, self._outbox = work, worker, outbox
        self._stats = JobStats()
        self._has_sent_safe_prompt = self._has_waited = False
        self._span: traces.Span | None = None  # From its start.
        self._arrived_at = monotonic()
        self._started_at: float | None = None
        self._first_token_at: float | None = None

    def run(self) -> None:
        """Returns with the request over, or untouched for a coordinator that takes none back."""
        job = self._work.job if isinstance(self._work, JobFrame) else None
        self._span = self._span or self._begin_span(job)
        try:
            with self._worker.turn(job, self._report_waiting):
                self._started_at = monotonic()
                if self._has_waited:  # From here on it could kill the worker, so this goes first.
                    self._outbox.put(Progress(self.id, is_reading=True))
                    self._outbox.flush()
                self._relay()
        except JobError as error:
            if error.code != "returned" or isinstance(self._work, JobFrame):
                self.fail(error)
        except Exception as error:
            logs.log_bug("A request failed unexpectedly", error)
            self.fail(fault("failed", f"internal error in the worker: {type(error).__name__}"))

    def fail(self, error: JobError | None) -> None:
        """The caller has made sure that `run` is not running. None: there is nobody to tell."""
        if error is None:
            self._end("aborted" if self._first_token_at else "returned")
            return
        frame = Error(self.id, storable(str(error)), metrics=self._worker.hardware.load())
        if isinstance(self._work, JobFrame) or error.code == "returned":
            frame.code, frame.param = error.code, error.param
            frame.cause = error.cause and storable(error.cause)
            frame.retry_after, frame.tokens = error.retry_after, self._stats.completion_tokens
        self._outbox.put(frame)
        logger.debug("Request {} failed: {}", self.id, error)
        outcome = _OUTCOMES.get(error.code, "error")
        self._end(outcome, error=error.code, param=error.param, cause=error.cause)

    def _begin_span(self, job: Job | None) -> traces.Span:
        dispatch, model = job.dispatch if job else Dispatch(), self._worker.model.id
        parent = traces.context_of(dispatch.trace_context or {})
        span = traces.Span("request", parent, "CLIENT")
        span.describe_call(job, model)
        span.describe({"inference.request.id": dispatch.trace_id})
        traces.serve(dispatch.trace_id or self.id, span.context)
        return span

    def _report_waiting(self) -> None:
        if isinstance(self._work, JobFrame):
            self._has_waited = True
            self._outbox.put(Progress(self.id, is_reading=True, is_waiting=True))

    def _relay(self) -> None:
        outbox, work, pipeline = self._outbox, self._work, self._worker.pipeline
        if isinstance(work, JobFrame):
            frames = pipeline.run(self.id, work.job, self._stats)
        else:
            frames = open_assistant.answer(work, pipeline, self._stats)
        with contextlib.closing(frames):
            for frame in frames:
                if type(frame) is Token:
                    outbox.put_token(frame)
                    if self._first_token_at is None:
                        self._first_token_at = monotonic()
                        outbox.flush()
                elif isinstance(frame, GeneratedText):
                    self._finish(frame)
                elif isinstance(frame, Started) and frame.debug:  # It holds a whole prompt.
                    outbox.put_result(frame)
                elif isinstance(frame, SafePrompt):
                    if not self._has_sent_safe_prompt:
                        frame.safe_prompt = storable(frame.safe_prompt)
                        outbox.put(frame)
                    self._has_sent_safe_prompt = True
                else:
                    outbox.put(frame)

    def _finish(self, frame: GeneratedText) -> None:
        frame.metrics = self._worker.hardware.load()
        if isinstance(self._work, JobFrame):
            frame.timings = self._timings()
        self._outbox.put_result(frame)
        self._end("ok", finish_reason=frame.finish_reason)

    def _timings(self) -> Timings:
        def elapsed_ms(moment: float) -> float:
            return round(1000 * (moment - self._arrived_at), 1)

        now, first = monotonic(), self._first_token_at
        first_token_ms = None if first is None else elapsed_ms(first)
        return Timings(elapsed_ms(self._started_at or now), first_token_ms, elapsed_ms(now))

    def _end(self, outcome: str, **details: str | None) -> None:
        self.is_over = True
        metrics, stats, timings = self._worker.metrics, self._stats, self._timings()
        metrics.count(outcome, stats)
        if self._span:
            self._span.describe_usage(stats.prompt_tokens, stats.completion_tokens)
            if reason := details.get("finish_reason"):
                self._span.describe({"gen_ai.response.finish_reasons": [reason]})
            self._span.end(
                None if outcome in ("ok", "cancelled") else details.get("error") or outcome
            )
        if self._first_token_at is not None:
            metrics.first_token.observe(self._first_token_at - self._arrived_at)
            if stats.completion_tokens > 1:
                streaming = monotonic() - self._first_token_at
                metrics.per_token.observe(streaming / (stats.completion_tokens - 1))
        if isinstance(self._work, JobFrame):
            details["trace_id"] = (self._work.job.dispatch.trace_id or "")[:200]
        notable = {name: value for name, value in (vars(stats) | details).items() if value}
        fields = {
            "request_id": self.id[:200],
            "outcome": outcome,
            "prompt_tokens": stats.prompt_tokens,
            "completion_tokens": stats.completion_tokens,
        }
        logger.bind(**fields | asdict(timings) | notable).info("Request ended")


class Slots:
    """The requests that run, each in a greenlet, and those held untouched until a slot is free."""

    def __init__(self, on_free: Callable[[], None]) -> None:
        self.held: dict[str, Request] = {}
        self.running: dict[str, tuple[Request, gevent.Greenlet[..., None]]] = {}
        self._on_free = on_free

    def __contains__(self, request_id: str) -> bool:
        return request_id in self.held or request_id in self.running

    @property
    def size(self) -> int:
        running = (request for request, _ in self.running.values())
        return sum(request.size for request in (*self.held.values(), *running))

    def fill(self, slots: int) -> None:
        """Start held requests, oldest first, until `slots` are taken. Some requests take none."""
        if not (self.held and slots):
            return
        free = slots - sum(request.takes_slot for request, _ in self.running.values())
        for request in list(self.held.values()):
            if free > 0 or not request.takes_slot:
                free -= request.takes_slot
                del self.held[request.id]
                self.running[request.id] = (request, gevent.spawn(self._run, request))

    def end(self, request_ids: list[str], error: JobError | None) -> None:
        """Abort those requests that are not over, and report the error, if any."""
        running = [self.running[id] for id in request_ids if id in self.running]
        held = [self.held.pop(id) for id in request_ids if id in self.held]
        gevent.killall([greenlet for _, greenlet in running])  # So that no token follows the error.
        for request in [*held, *(request for request, _ in running)]:
            self.running.pop(request.id, None)
            self.held.pop(request.id, None)
            if not request.is_over:
                request.fail(error)
        self._on_free()

    def _run(self, request: Request) -> None:
        request.run()
        del self.running[request.id]
        if not request.is_over:
            self.held = {request.id: request} | self.held
        self._on_free()
