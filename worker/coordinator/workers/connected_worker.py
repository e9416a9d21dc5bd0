"""One connected worker: what it can do, what it holds, and what its frames mean. No I/O."""

import re
import time
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from loguru import logger
from msgspec import Struct

from worker.coordinator.scheduler.pending_job import PendingJob
from worker.coordinator.service import Begun, Finished, ServiceError, WorkerStatus
from worker.coordinator.workers import open_assistant
from worker.coordinator.workers.pace import Pace, median_ms
from worker.protocol import to_worker
from worker.protocol.job import Job
from worker.protocol.models import ModelConfig
from worker.protocol.to_coordinator import (
    Capability,
    Error,
    GeneratedText,
    SafePrompt,
    Started,
    Token,
    WorkerInfo,
)


@dataclass
class Attempt:
    """A ticket's stay on one worker. It fills a slot until the terminal frame, even if unwanted."""

    ticket: PendingJob
    heard_at: float = field(default_factory=time.monotonic)
    texts: list[str] = field(default_factory=list)
    is_cancelled: bool = False


class Ability(Struct, frozen=True):
    config: ModelConfig
    takes_jobs: bool
    can_resume: bool

    def cannot_honour(self, job: Job) -> str | None:
        """Name the parameter that rules such a worker out, if one does."""
        if not self.takes_jobs:
            return open_assistant.inexpressible(job, self.config)
        return "resume" if job.resume and not self.can_resume else None


class ConnectedWorker:
    def __init__(self, info: WorkerInfo, send: Callable[[object], None]) -> None:
        self.id = uuid.uuid4().hex
        # The name goes into a header, so it keeps only what is safe there.
        self.name = re.sub(r"[^!-~]+", "_", (info.name or "")[:64]) or f"worker-{self.id[:8]}"
        self.config = info.config.model_config
        self.slots = info.config.max_parallel_requests
        self.capabilities = [known for known in Capability if known in info.capabilities]
        self.attempts: dict[str, Attempt] = {}  # By request id.
        self.last_started_at = 0.0
        self.is_draining = False
        self.pace = Pace()
        self._hardware = _describe_hardware(info.hardware_info)
        self._send = send
        takes_jobs = Capability.JOB in self.capabilities
        can_resume = takes_jobs and Capability.RESUME in self.capabilities
        self.ability = Ability(self.config, takes_jobs, can_resume)
        if info.capabilities:
            send(to_worker.Accept(self.id, list(self.capabilities)))

    @property
    def room(self) -> int:
        return max(self.slots - len(self.attempts), 0)

    def status(self) -> WorkerStatus:
        return WorkerStatus(
            name=self.name,
            state="draining" if self.is_draining else "serving" if self.slots > 0 else "paused",
            hardware=self._hardware,
            slots=max(self.slots, 0),
            running=len(self.attempts),
            tokens_per_second=self.pace.tokens_per_second(time.monotonic()),
            first_token_ms=median_ms(self.pace.first_token_delays),
        )

    def start(self, ticket: PendingJob) -> None:
        # An id per attempt, so that no late frame can pass for part of a later one.
        request_id = str(uuid.uuid4())
        self.attempts[request_id] = Attempt(ticket)
        self.last_started_at = time.monotonic()
        if self.ability.takes_jobs:
            self._send(to_worker.JobFrame(request_id, ticket.job))
        else:
            self._send(open_assistant.work_frame(request_id, ticket.job, self.config))

    def cancel(self, ticket: PendingJob) -> None:
        for request_id, attempt in self.attempts.items():
            if attempt.ticket is ticket and not attempt.is_cancelled:
                attempt.is_cancelled = True
                if Capability.CANCEL in self.capabilities:
                    self._send(to_worker.Cancel(request_id))

    def progress(self, frame: Started | SafePrompt | Token) -> None:
        attempt = self.attempts[frame.request_id]
        if attempt.is_cancelled and Capability.CANCEL in self.capabilities:
            return  # Only the terminal frame is news now: a worker that runs on has stalled.
        attempt.heard_at = time.monotonic()
        ticket = attempt.ticket
        if isinstance(frame, Started):
            ticket.begin(Begun(self.name, frame.truncated, frame.debug))
        elif isinstance(frame, Token) and not ticket.is_over:
            if not attempt.texts:
                self._begin_unannounced(ticket)
                if ticket.job.resume is None:
                    self.pace.first_token_delays.append(attempt.heard_at - ticket.arrived_at)
            self.pace.count(frame.tokens, attempt.heard_at)
            attempt.texts.append(frame.text)
            ticket.add(frame)
        if ticket.is_over:
            self.cancel(ticket)

    def finish(self, frame: GeneratedText) -> None:
        attempt = self.attempts.pop(frame.request_id)
        ticket = attempt.ticket
        if ticket.is_over:
            return
        self._begin_unannounced(ticket)
        if self.ability.takes_jobs and frame.text != "".join(attempt.texts):
            logger.error("Worker {} sent a final text that differs from its stream", self.name)
            ticket.end(ServiceError("generation_failed", "The answer was damaged on its way."))
            return
        if frame.text and not attempt.texts:
            ticket.add(Token(frame.request_id, frame.text, -1, None))
        ticket.end(Finished(frame.finish_reason, frame.usage, frame.timings))

    def fail(self, frame: Error) -> None:
        ticket = self.attempts.pop(frame.request_id).ticket
        if frame.code == "invalid_request" or frame.code == "context_length_exceeded":
            ticket.end(ServiceError(frame.code, frame.error, frame.param))
        elif not ticket.is_over:
            logger.warning("A request failed on worker {}", self.name)
            logger.debug("Worker {} said: {}", self.name, frame.error)
            ticket.end(ServiceError("generation_failed", frame.error, frame.param))

    def longest_silence(self) -> float:
        now = time.monotonic()
        return max((now - attempt.heard_at for attempt in self.attempts.values()), default=0)

    def _begin_unannounced(self, ticket: PendingJob) -> None:
        is_whole = not ticket.job.truncate or open_assistant.surely_fits(ticket.job, self.config)
        ticket.begin(Begun(self.name, truncated=False if is_whole else None))


def _describe_hardware(info: dict[str, Any]) -> str:
    match info:
        case {"gpus": [_, *_] as gpus}:
            names = Counter(str(gpu.get("name", "GPU")) for gpu in gpus if isinstance(gpu, dict))
            return ", ".join(f"{count} × {name}" for name, count in names.items())[:200]
        case {"cpu_count_logical": int(cores)}:
            return f"{cores} CPU threads"[:200]
    return ""
