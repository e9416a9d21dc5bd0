"""One connected worker: what it can do, what it holds, and what its frames mean. No I/O."""

import time
import uuid
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from loguru import logger
from msgspec.structs import replace

from worker.coordinator.service import Begun, Finished, ServiceError, WorkerStatus, plain_error
from worker.coordinator.workers import open_assistant
from worker.coordinator.workers.executor import JobHandle, Opening, Setback, WorkerKind
from worker.coordinator.workers.pace import Pace, median_ms
from worker.protocol import to_worker
from worker.protocol.features import KNOWN, Features
from worker.protocol.job import MAX_DEATHS
from worker.protocol.to_coordinator import (
    Capability,
    Capacity,
    Error,
    GeneratedText,
    ModelConfig,
    Pong,
    Progress,
    Response,
    Retry,
    Started,
    Token,
    WorkerInfo,
)

# What a worker says is cut to these.
MAX_NAME_LENGTH = 128
MAX_REASON_LENGTH = 500
MAX_ERROR_LENGTH = 4000
MAX_COUNT = 2**31  # Of slots or tokens.

_SERVER_FAILED = "the generation server failed"  # From workers that do not count deaths.


@dataclass
class Attempt:
    """A job's stay on one worker. It fills a slot until the terminal frame, even if unwanted."""

    handle: JobHandle | None  # None once it is cancelled.
    is_suspect: bool
    heard_at: float = field(default_factory=time.monotonic)
    has_begun: bool = False
    has_tokens: bool = False
    checksum: int = 0  # Of their text. Keeping that would cost a peer's job memory here too.


class ConnectedWorker:
    """The executor at the end of one websocket: jobs become frames, and frames become events."""

    is_remote = False

    def __init__(self, info: WorkerInfo, send: Callable[[object], None]) -> None:
        self.id = uuid.uuid4().hex
        self.name = readable_name(info.name or "") or f"worker-{self.id[:8]}"
        self.key_name: str | None = None
        self.address: str | None = None
        self.attempts: dict[str, Attempt] = {}  # By request id.
        self.pace = Pace()
        self.slots = 0
        self.joined_at = time.time()
        self.kept_out: str | None = None  # Why its model may not serve under its name.
        self._capabilities = [known for known in Capability if known in info.capabilities]
        config = info.config.model_config
        lengths = Features(config.max_input_length, config.max_total_length)
        self.kind = self._kind_with(config, info.features or lengths)
        self._capacity = Capacity(info.config.max_parallel_requests)
        self._hardware = _describe_hardware(info.hardware_info)
        self._send = send
        self.set_drained(False)
        if info.capabilities:
            send(to_worker.Accept(self.id, list(self._capabilities)))

    @property
    def running(self) -> int:
        return len(self.attempts)

    @property
    def has_suspect(self) -> bool:
        return any(attempt.is_suspect for attempt in self.attempts.values())

    def set_drained(self, is_drained: bool) -> None:
        """By an admin's order. The worker is not told: it just gets no new jobs."""
        self._is_drained = is_drained
        self.slots = 0 if is_drained or self.kept_out else _count(self._capacity.slots)

    def keep_out(self, reason: str | None) -> None:
        """None lets it in."""
        self.kept_out = reason
        self.set_drained(self._is_drained)

    def status(self) -> WorkerStatus:
        is_draining = self._is_drained or self._capacity.draining
        return WorkerStatus(
            name=self.name,
            state="draining" if is_draining else "serving" if self.slots else "paused",
            hardware=self._hardware,
            slots=self.slots,
            running=self.running,
            tokens_per_second=self.pace.tokens_per_second(time.monotonic()),
            first_token_ms=median_ms(self.pace.first_token_delays),
            reason=self.kept_out or self._capacity.reason,
            is_drained=self._is_drained,
            key_name=self.key_name,
            address=self.address,
        )

    def start(self, handle: JobHandle) -> None:
        # An id per attempt, so that no late frame can pass for part of a later one.
        request_id = str(uuid.uuid4())
        self.attempts[request_id] = Attempt(handle, is_suspect=handle.dispatch.deaths > 0)
        job = handle.job
        if Capability.JOB not in self._capabilities:
            self._send(open_assistant.work_frame(request_id, job, self.kind.config))
            return
        if Capability.FEATURES in self._capabilities:
            job = replace(job, dispatch=handle.dispatch)
        self._send(to_worker.JobFrame(request_id, job))

    def proceed(self, handle: JobHandle) -> None:
        for request_id, attempt in self.attempts.items():
            if attempt.handle is handle:
                self._send(to_worker.Proceed(request_id))

    def cancel(self, handle: JobHandle) -> None:
        for request_id, attempt in self.attempts.items():
            if attempt.handle is handle:
                attempt.handle, attempt.heard_at = None, time.monotonic()
                if Capability.CANCEL in self._capabilities:
                    self._send(to_worker.Cancel(request_id))

    def receive(self, frame: Response) -> bool:
        """Return whether the jobs that the worker can take may have changed."""
        if isinstance(frame, Token) and (attempt := self.attempts.get(frame.request_id)):
            return self._advance(attempt, frame)  # Nearly every frame, so it is spared the match.
        match frame:
            case Pong():
                return False
            case Capacity():
                self._resize(frame)
            case _ if frame.request_id not in self.attempts:
                logger.warning("Worker {} answered a request that it does not hold", self.name)
                return False
            case GeneratedText():
                self._finish(frame)
            case Error():
                self._fail(frame)
            case _:
                return self._note(self.attempts[frame.request_id], frame)
        return True

    def disconnect(self, was_dismissed: bool, was_silent: bool = False) -> None:
        """A worker that was neither dismissed nor draining may have died of one of its jobs."""
        is_expected = was_dismissed or self._capacity.draining
        says_started = Capability.JOB in self._capabilities
        for attempt in self.attempts.values():
            # A dead link takes jobs until its heartbeat runs out. Only the first such counts.
            is_unread = was_silent and attempt.is_suspect and says_started and not attempt.has_begun
            kind: Literal["moved", "cut_off"] = "moved" if is_expected or is_unread else "cut_off"
            if attempt.handle:
                self._interrupt(attempt.handle, Setback(kind, "the link to its worker was lost"))

    def end_stalls(self, timeout: float) -> float:
        """Move on the jobs that have been silent for so long.

        Returns the time until the next might stall, which is 0 or less if a cancel was ignored.
        """
        now = time.monotonic()
        for attempt in list(self.attempts.values()):
            if (handle := attempt.handle) and now - attempt.heard_at >= timeout:
                self.cancel(handle)
                self._interrupt(handle, Setback("lost", f"it made no progress for {timeout:g} s"))
        return min((each.heard_at for each in self.attempts.values()), default=now) + timeout - now

    def _kind_with(self, config: ModelConfig, features: Features) -> WorkerKind:
        bounded = Features(
            _count(features.max_input_length),
            _count(features.max_total_length),
            features.knows & KNOWN,
            {
                name: why[:MAX_REASON_LENGTH]
                for name, why in features.lacks.items()
                if name in KNOWN
            },
            features.task,
            _count(features.replicas),
            features.fingerprint,
            salts_cache=features.salts_cache,
        )
        return WorkerKind.of(config, bounded, self._capabilities)

    def _resize(self, frame: Capacity) -> None:
        reason = frame.reason and frame.reason[:MAX_REASON_LENGTH]
        self._capacity = Capacity(frame.slots, frame.draining, reason)
        self.set_drained(self._is_drained)
        if frame.features:
            self.kind = self._kind_with(self.kind.config, frame.features)

    def _note(self, attempt: Attempt, frame: Response) -> bool:
        """For a frame that neither has output nor ends the job. Returns if suspicion changed."""
        if attempt.handle or Capability.CANCEL not in self._capabilities:
            attempt.heard_at = time.monotonic()
        was_suspect = attempt.is_suspect
        if isinstance(frame, Started):
            self._begin(attempt, frame)
        elif isinstance(frame, Progress | Retry):
            attempt.is_suspect = isinstance(frame, Retry) and frame.deaths > 0
            if attempt.handle:
                attempt.handle.note(frame)
        return attempt.is_suspect != was_suspect

    def _advance(self, attempt: Attempt, frame: Token) -> bool:
        """Return whether this cleared a suspect."""
        # After a cancel only the terminal frame is news: a worker that runs on has stalled.
        if attempt.handle or Capability.CANCEL not in self._capabilities:
            attempt.heard_at = time.monotonic()
        if not attempt.has_begun:
            self._begin(attempt, None)
        if handle := attempt.handle:
            if not attempt.has_tokens and handle.job.resume is None:
                self.pace.first_token_delays.append(attempt.heard_at - handle.arrived_at)
            if not 0 <= frame.tokens <= MAX_COUNT:
                frame.tokens = _count(frame.tokens)
            self.pace.count(frame.tokens, attempt.heard_at)
            attempt.has_tokens = True
            attempt.checksum = zlib.crc32(frame.text.encode(), attempt.checksum)
            handle.add(frame)
        if attempt.is_suspect and frame.tokens:
            attempt.is_suspect = False
            return True
        return False

    def _begin(self, attempt: Attempt, frame: Started | None) -> None:
        """A plain worker sends no such frame."""
        if attempt.has_begun or not (handle := attempt.handle):
            return
        attempt.has_begun = True
        can_continue = self.kind.can_continue(handle.job)
        if frame:
            begun = Begun(self.name, frame.truncated, frame.debug, _count(frame.prompt_tokens))
            handle.begin(Opening(begun, frame.prompt, can_continue and frame.can_continue))
        else:
            begun = Begun(self.name, open_assistant.truncated(handle.job, self.kind.config))
            handle.begin(Opening(begun, None, can_continue))

    def _finish(self, frame: GeneratedText) -> None:
        attempt = self.attempts[frame.request_id]
        if frame.text and not attempt.has_tokens and Capability.JOB not in self._capabilities:
            self._advance(attempt, Token(frame.request_id, frame.text, -1, None))
        self._begin(attempt, None)
        del self.attempts[frame.request_id]
        if not (handle := attempt.handle):
            return
        inputs = handle.job.embedding.inputs if handle.job.embedding else []
        matches_stream = zlib.crc32(frame.text.encode()) == attempt.checksum
        is_whole = matches_stream or Capability.JOB not in self._capabilities
        if is_whole and len(frame.embeddings or ()) == len(inputs):
            reason = frame.finish_reason
            handle.end(Finished(reason, frame.usage, frame.timings, frame.stop, frame.embeddings))
        else:
            logger.error("Worker {} sent a result that does not match its stream or job", self.name)
            handle.end(plain_error("generation_failed", "The answer was damaged on its way."))

    def _fail(self, frame: Error) -> None:
        attempt = self.attempts.pop(frame.request_id)
        if not (handle := attempt.handle):
            return
        reason, param = frame.error[:MAX_ERROR_LENGTH], frame.param and frame.param[:200]
        deaths = _count(frame.deaths) if Capability.FEATURES in self._capabilities else None
        if frame.code == "context_length_exceeded":
            handle.give_back(Setback("too_long", reason, param))
        elif frame.declined:
            handle.give_back(Setback("declined", reason, param))
        elif frame.code == "invalid_request":
            handle.end(ServiceError(frame.code, reason, param))
        elif frame.code == "returned" and not attempt.has_tokens:
            handle.give_back(Setback("returned"))
        elif frame.code in ("returned", "unavailable") or frame.deaths >= MAX_DEATHS:
            if deaths is None and reason.startswith(_SERVER_FAILED):
                self._interrupt(handle, Setback("lost", reason))
            else:
                kind: Literal["moved", "failed"] = "moved" if self._capacity.draining else "failed"
                self._interrupt(handle, Setback(kind, reason, None, deaths, _count(frame.furthest)))
        else:
            logger.warning("Request {} failed on worker {}", handle.dispatch.trace_id, self.name)
            logger.debug("Worker {} said: {}", self.name, reason)
            handle.end(ServiceError("generation_failed", reason, param))

    def _interrupt(self, handle: JobHandle, setback: Setback) -> None:
        trace_id = handle.dispatch.trace_id
        logger.info("An answer was interrupted on worker {} (request {})", self.name, trace_id)
        handle.give_back(setback)


def readable_name(name: str) -> str:
    """One visible word of bounded length. A checksum keeps names apart that were cut."""
    shown = "".join(c if c.isprintable() and c != " " else "_" for c in name[:MAX_NAME_LENGTH])
    if len(name) > MAX_NAME_LENGTH:
        return f"{shown[:-9]}~{zlib.crc32(name.encode()):08x}"
    return shown


def _count(number: int) -> int:
    return min(max(number, 0), MAX_COUNT)


def _describe_hardware(info: dict[str, Any]) -> str:
    match info:
        case {"gpus": [_, *_] as gpus}:
            names = Counter(str(gpu.get("name", "GPU")) for gpu in gpus if isinstance(gpu, dict))
            return ", ".join(f"{count} × {name}" for name, count in names.items())[:200]
        case {"cpu_count_logical": int(cores)}:
            return f"{cores} CPU threads"[:200]
    return ""
