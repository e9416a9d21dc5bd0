"""One request on one link, from its arrival to its terminal frame."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass
from time import monotonic
from typing import Any

from loguru import logger
from msgspec.structs import asdict

from worker.daemon.hardware import Hardware
from worker.daemon.metrics import WorkerMetrics
from worker.daemon.open_assistant import to_job
from worker.daemon.outbox import Outbox
from worker.engine.generation import JobStats
from worker.engine.pipeline import Pipeline
from worker.protocol.codec import storable
from worker.protocol.job import JobError
from worker.protocol.to_coordinator import (
    Capability,
    Error,
    GeneratedText,
    SafePrompt,
    Timings,
    Token,
)
from worker.protocol.to_worker import JobFrame, Work
from worker.runtime import logs

_OUTCOMES = {
    "invalid_request": "refused",
    "context_length_exceeded": "refused",
    "cancelled": "cancelled",
    "returned": "returned",
}
_NO_PLUGINS = "Plugins are not supported by this worker, so the answer was made without them."


@dataclass(frozen=True)
class Channel:
    """What all requests on a link share."""

    pipeline: Pipeline
    outbox: Outbox
    capabilities: Collection[str]  # Those that the coordinator has accepted.
    hardware: Hardware
    metrics: WorkerMetrics


class Request:
    def __init__(self, request_id: str, channel: Channel) -> None:
        self.id = request_id
        self.is_over = False
        self._channel = channel
        self._stats = JobStats()
        self._has_sent_safe_prompt = False
        self._arrived_at = monotonic()
        self._started_at: float | None = None
        self._first_token_at: float | None = None

    def run(self, work: Work | JobFrame) -> None:
        """Returns with the request over, or else untouched because no server could take it."""
        self._started_at = monotonic()
        try:
            self._relay(work)
        except JobError as error:
            if error.code != "returned":
                self.fail(error)
        except Exception as error:
            logs.log_bug("A request failed unexpectedly", error)
            self.fail(JobError("failed", f"internal error in the worker: {type(error).__name__}"))

    def fail(self, error: JobError) -> None:
        """The caller has made sure that `run` is not running."""
        frame = Error(self.id, storable(str(error)), metrics=self._channel.hardware.load())
        if self._channel.capabilities:
            frame.code, frame.param = error.code, error.param
        self._channel.outbox.put(frame)
        logger.debug("Request {} failed: {}", self.id, error)
        self._end(_OUTCOMES.get(error.code, "error"), error=error.code, param=error.param)

    def abandon(self) -> None:
        """The link is gone, so there is nobody to tell."""
        self._end("aborted" if self._first_token_at else "returned")

    def _relay(self, work: Work | JobFrame) -> None:
        job = work.job if isinstance(work, JobFrame) else to_job(work)
        outbox = self._channel.outbox
        is_plain = isinstance(work, Work) and Capability.RESUME not in self._channel.capabilities
        with contextlib.closing(self._channel.pipeline.run(self.id, job, self._stats)) as frames:
            for frame in frames:
                if type(frame) is Token:
                    if self._first_token_at is None:
                        self._first_token_at = monotonic()
                    if is_plain:
                        frame.raw, frame.tokens, frame.finish_reason = None, 1, None
                    outbox.put_token(frame)
                elif isinstance(frame, GeneratedText):
                    self._finish(frame, work)
                elif isinstance(frame, SafePrompt):
                    if not self._has_sent_safe_prompt:
                        frame.safe_prompt = storable(frame.safe_prompt)
                        outbox.put(frame)
                    self._has_sent_safe_prompt = True
                elif isinstance(work, JobFrame):
                    outbox.put(frame)

    def _finish(self, frame: GeneratedText, work: Work | JobFrame) -> None:
        frame.metrics = self._channel.hardware.load()
        frame.used_plugin = _declined_plugin(work) if isinstance(work, Work) else None
        if Capability.USAGE in self._channel.capabilities:
            frame.timings = self._timings()
        else:
            frame.usage = None
        self._channel.outbox.put(frame)
        self._end("ok", finish_reason=frame.finish_reason)

    def _timings(self) -> Timings:
        def elapsed_ms(moment: float) -> float:
            return round(1000 * (moment - self._arrived_at), 1)

        now, first = monotonic(), self._first_token_at
        first_token_ms = None if first is None else elapsed_ms(first)
        return Timings(elapsed_ms(self._started_at or now), first_token_ms, elapsed_ms(now))

    def _end(self, outcome: str, **details: str | None) -> None:
        self.is_over = True
        metrics, stats, timings = self._channel.metrics, self._stats, self._timings()
        metrics.count(outcome, stats)
        if self._first_token_at is not None:
            metrics.first_token.observe(self._first_token_at - self._arrived_at)
            if stats.completion_tokens > 1:
                streaming = monotonic() - self._first_token_at
                metrics.per_token.observe(streaming / (stats.completion_tokens - 1))
        notable = {name: value for name, value in (vars(stats) | details).items() if value}
        fields = {
            "request_id": self.id[:200],
            "outcome": outcome,
            "prompt_tokens": stats.prompt_tokens,
            "completion_tokens": stats.completion_tokens,
        }
        logger.bind(**fields | asdict(timings) | notable).info("Request ended")


def _declined_plugin(work: Work) -> dict[str, Any] | None:
    plugin = next((plugin for plugin in work.parameters.plugins or () if plugin.enabled), None)
    if plugin is None:
        return None
    details = {
        "inner_monologue": [],
        "final_tool_output": "",
        "final_prompt": "",
        "final_generation_assisted": False,
        "error_message": _NO_PLUGINS,
        "status": "failure",
    }
    return {"url": plugin.url and storable(plugin.url), "execution_details": details}
