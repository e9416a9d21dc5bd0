"""One connected worker: what it can do, what it holds, and what its frames mean. No I/O."""

import re
import time
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from loguru import logger

from worker.coordinator.service import Begun, Finished, ServiceError, WorkerStatus
from worker.coordinator.workers import open_assistant
from worker.coordinator.workers.executor import Features, JobHandle, Setback
from worker.coordinator.workers.pace import Pace, median_ms
from worker.protocol import to_worker
from worker.protocol.to_coordinator import (
    Capability,
    Capacity,
    Error,
    GeneratedText,
    Pong,
    Progress,
    Response,
    SafePrompt,
    Started,
    Token,
    WorkerInfo,
)


@dataclass
class Attempt:
    """A job's stay on one worker. It fills a slot until the terminal frame, even if unwanted."""

    handle: JobHandle
    heard_at: float = field(default_factory=time.monotonic)
    texts: list[str] = field(default_factory=list)
    is_cancelled: bool = False


class ConnectedWorker:
    """The executor at the end of one websocket: jobs become frames, and frames become events."""

    def __init__(self, info: WorkerInfo, send: Callable[[object], None]) -> None:
        self.id = uuid.uuid4().hex
        # The name goes into a header, so it keeps only what is safe there.
        self.name = re.sub(r"[^!-~]+", "_", (info.name or "")[:64]) or f"worker-{self.id[:8]}"
        self.slots = info.config.max_parallel_requests
        self.capabilities = [known for known in Capability if known in info.capabilities]
        self.attempts: dict[str, Attempt] = {}  # By request id.
        self.is_draining = False
        self.pace = Pace()
        self._hardware = _describe_hardware(info.hardware_info)
        self._send = send
        takes_jobs = Capability.JOB in self.capabilities
        can_resume = takes_jobs and Capability.RESUME in self.capabilities
        self.features = Features(info.config.model_config, takes_jobs, can_resume)
        if info.capabilities:
            send(to_worker.Accept(self.id, list(self.capabilities)))

    @property
    def running(self) -> int:
        return len(self.attempts)

    def status(self) -> WorkerStatus:
        return WorkerStatus(
            name=self.name,
            state="draining" if self.is_draining else "serving" if self.slots > 0 else "paused",
            hardware=self._hardware,
            slots=max(self.slots, 0),
            running=self.running,
            tokens_per_second=self.pace.tokens_per_second(time.monotonic()),
            first_token_ms=median_ms(self.pace.first_token_delays),
        )

    def start(self, handle: JobHandle) -> None:
        # An id per attempt, so that no late frame can pass for part of a later one.
        request_id = str(uuid.uuid4())
        self.attempts[request_id] = Attempt(handle)
        if self.features.takes_jobs:
            self._send(to_worker.JobFrame(request_id, handle.job))
        else:
            self._send(open_assistant.work_frame(request_id, handle.job, self.features.config))

    def cancel(self, handle: JobHandle) -> None:
        for request_id, attempt in self.attempts.items():
            if attempt.handle is handle and not attempt.is_cancelled:
                attempt.is_cancelled = True
                if Capability.CANCEL in self.capabilities:
                    self._send(to_worker.Cancel(request_id))

    def receive(self, frame: Response) -> bool:
        """Return whether the worker's room may have changed."""
        match frame:
            case Pong():
                return False
            case Capacity():
                self.slots, self.is_draining = frame.slots, frame.draining
            case _ if frame.request_id not in self.attempts:
                logger.warning("Worker {} answered a request that it does not hold", self.name)
                return False
            case GeneratedText():
                self._finish(frame)
            case Error():
                self._fail(frame)
            case _:
                self._progress(frame)
                return False
        return True

    def disconnect(self) -> None:
        for attempt in self.attempts.values():
            self._interrupt(attempt.handle, "the link to its worker was lost")

    def longest_silence(self) -> float:
        now = time.monotonic()
        return max((now - attempt.heard_at for attempt in self.attempts.values()), default=0)

    def _progress(self, frame: Started | Progress | SafePrompt | Token) -> None:
        attempt = self.attempts[frame.request_id]
        if attempt.is_cancelled and Capability.CANCEL in self.capabilities:
            return  # Only the terminal frame is news now: a worker that runs on has stalled.
        attempt.heard_at = time.monotonic()
        handle = attempt.handle
        if isinstance(frame, Started):
            handle.begin(Begun(self.name, frame.truncated, frame.debug, frame.prompt_tokens))
        elif isinstance(frame, Token) and not handle.is_over:
            if not attempt.texts:
                self._begin_unannounced(handle)
                if handle.job.resume is None:
                    self.pace.first_token_delays.append(attempt.heard_at - handle.arrived_at)
            self.pace.count(frame.tokens, attempt.heard_at)
            attempt.texts.append(frame.text)
            handle.add(frame)
        if handle.is_over:
            self.cancel(handle)

    def _finish(self, frame: GeneratedText) -> None:
        attempt = self.attempts.pop(frame.request_id)
        handle = attempt.handle
        if handle.is_over:
            return
        self._begin_unannounced(handle)
        if self.features.takes_jobs and frame.text != "".join(attempt.texts):
            logger.error("Worker {} sent a final text that differs from its stream", self.name)
            handle.end(ServiceError("generation_failed", "The answer was damaged on its way."))
            return
        if frame.text and not attempt.texts:
            handle.add(Token(frame.request_id, frame.text, -1, None))
        handle.end(
            Finished(frame.finish_reason, frame.usage, frame.timings, frame.stop, frame.embeddings)
        )

    def _fail(self, frame: Error) -> None:
        attempt = self.attempts.pop(frame.request_id)
        handle = attempt.handle
        if handle.is_over:
            return
        if frame.code == "returned" and not attempt.texts:
            handle.give_back(Setback("returned", worker_id=self.id))
        elif frame.code in ("returned", "unavailable"):
            self._interrupt(handle, frame.error)
        elif frame.code == "invalid_request" or frame.code == "context_length_exceeded":
            handle.end(ServiceError(frame.code, frame.error, frame.param))
        else:
            logger.warning("A request failed on worker {}", self.name)
            logger.debug("Worker {} said: {}", self.name, frame.error)
            handle.end(ServiceError("generation_failed", frame.error, frame.param))

    def _interrupt(self, handle: JobHandle, reason: str) -> None:
        if not handle.is_over:
            logger.info("An answer was interrupted on worker {}", self.name)
            handle.give_back(Setback("interrupted", reason, self.id))

    def _begin_unannounced(self, handle: JobHandle) -> None:
        handle.begin(Begun(self.name, open_assistant.truncated(handle.job, self.features.config)))


def _describe_hardware(info: dict[str, Any]) -> str:
    match info:
        case {"gpus": [_, *_] as gpus}:
            names = Counter(str(gpu.get("name", "GPU")) for gpu in gpus if isinstance(gpu, dict))
            return ", ".join(f"{count} × {name}" for name, count in names.items())[:200]
        case {"cpu_count_logical": int(cores)}:
            return f"{cores} CPU threads"[:200]
    return ""
