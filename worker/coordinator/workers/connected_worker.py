"""One worker's session: what it can do, what it holds, and what its frames mean. No I/O."""

import asyncio
import math
import time
import uuid
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from loguru import logger
from msgspec.structs import replace

from worker.coordinator.service import WorkerStatus, process_id
from worker.coordinator.workers import open_assistant
from worker.coordinator.workers.executor import JobHandle, Trouble, WorkerKind
from worker.coordinator.workers.pace import Pace, Speed, median_ms
from worker.protocol import to_worker
from worker.protocol.features import FEATURES, Features
from worker.protocol.fingerprint import Fingerprint
from worker.protocol.job import (
    MAX_DEATHS,
    PROMPT_SECONDS,
    EmbedJob,
    ErrorCode,
    GenerateJob,
    RerankJob,
    takes_slot,
)
from worker.protocol.to_coordinator import (
    Capacity,
    Error,
    GeneratedText,
    ModelConfig,
    Pong,
    Progress,
    Response,
    Resumed,
    Started,
    Token,
    WorkerInfo,
)

SLOW_SECONDS = 120  # A prompt that is silent for so long may move to a free worker.
STALL_SECONDS = 600  # Workers have deadlines of their own, so one that outlasts this lost track.
SUSPECTS_AT_ONCE = 8  # Or half of the slots, if that is more.
SETTLING_SECONDS = 5  # An answer that has been written for so long is not about to kill its server.

# What a worker says is cut to these.
MAX_NAME_LENGTH = 128
MAX_REASON_LENGTH = 500
MAX_ERROR_LENGTH = 4000
MAX_COUNT = 2**31  # Of slots or tokens.


@dataclass(eq=False)
class Attempt:
    """A job's stay on one worker. It fills a slot until the terminal frame, even if unwanted."""

    id: str  # New for each, so that no late frame can pass for part of a later one.
    handle: JobHandle | None  # None once it has heard the end.
    heard_at: float
    is_loading: bool = False  # Its model was not loaded, so its first token says nothing of speed.
    is_cancelled: bool = False
    is_slow: bool = False
    started: Started | None = None
    started_at: float = 0
    is_writing: bool = False  # The server is past the prompt.
    settled_at: float = math.inf  # From then on, a death beside it is hardly its doing.
    has_tokens: bool = False
    checksum: int = 0  # Of their text. Keeping that would cost a peer's job memory here too.


class ConnectedWorker:
    """The executor at the end of a link: jobs become frames, and frames become reports."""

    is_remote = False

    def __init__(
        self,
        info: WorkerInfo,
        on_change: Callable[["ConnectedWorker"], None],
        model: str | None = None,
    ) -> None:
        """`on_change` hears when its link, its room or its kind may have changed.

        `model` is the coordinator's id for the model that it offers.
        """
        self.id = uuid.uuid4().hex
        self.identity = (info.identity or self.id)[:MAX_NAME_LENGTH]
        self.name = readable_name(info.name or "") or f"worker-{self.id[:8]}"
        self.key_name: str | None = None
        self.address: str | None = None
        self.pace = Pace()
        self.slots = 0
        self.warmth = info.warmth
        self.joined_at = self._connected_at = time.time()
        self.progressed_at = -math.inf
        self.is_linked = False
        self.offered = info.config.model_config
        config = replace(self.offered, model_id=model or self.offered.model_id)
        features = info.features or Features(config.max_input_length, config.max_total_length)
        self.kind = _kind(config, features, readable_name(info.version) if info.protocol else None)
        self._capacity = Capacity(info.config.max_parallel_requests)
        self._hardware = _describe_hardware(info.hardware_info)
        self._prompt_seconds = max(PROMPT_SECONDS, info.first_token_timeout)
        self._on_change = on_change
        self._now = asyncio.get_running_loop().time
        self._send: Callable[[object], None] = lambda frame: None
        self._link_id = ""
        self._attempts: dict[str, Attempt] = {}
        self._slotless: set[Attempt] = set()
        self._suspects: dict[Attempt, int] = {}  # With their deaths, until they advance.
        self._unsent: Attempt | None = None  # A suspect that waits to be alone.
        self.set_drained(False)

    @property
    def speed(self) -> Speed:
        return self.pace.speed

    @property
    def running(self) -> int:
        return len(self._attempts)

    @property
    def room(self) -> int:
        """Suspects are tried in groups, and alone where one more death would stop them."""
        if self._suspects:
            is_last_chance = max(self._suspects.values()) >= MAX_DEATHS - 1
            if is_last_chance or len(self._suspects) >= max(SUSPECTS_AT_ONCE, self.slots // 2):
                return 0
        return self.slots - len(self._attempts) + len(self._slotless)

    def set_drained(self, is_drained: bool) -> None:
        """By an admin's order. The worker is not told: it just gets no new jobs."""
        self._is_drained = is_drained
        self.slots = 0 if is_drained else _count(self._capacity.slots)

    def status(self) -> WorkerStatus:
        is_draining = self._is_drained or self._capacity.draining
        return WorkerStatus(
            name=self.name,
            state="draining" if is_draining else "serving" if self.slots else "paused",
            hardware=self._hardware,
            slots=self.slots,
            running=self.running,
            tokens_per_second=self.pace.tokens_per_second(self._now()),
            first_token_ms=median_ms(self.pace.first_token_delays),
            reason=self._capacity.reason,
            is_drained=self._is_drained,
            key_name=self.key_name,
            address=self.address,
            version=self.kind.version,
            warmth=self.warmth,
            prompt_rate=_rate(self.speed.reading),
            answer_rate=_rate(self.speed.writing),
            can_continue=not self.kind.is_plain and "continuation" not in self.kind.features.lacks,
            process=process_id(self.identity),
            connected_at=self._connected_at,
        )

    # Its link

    def link(self, send: Callable[[object], None], received: int | None = None) -> None:
        """`received` counts the messages of a session that goes on."""
        self._send, self._link_id = send, uuid.uuid4().hex
        if not self.kind.is_plain:
            send(to_worker.Accept(self._link_id, to_worker.PROTOCOL, self.id, received))
        for attempt in self._attempts.values():
            attempt.heard_at, attempt.is_slow = self._now(), False
            if attempt.handle and not attempt.is_cancelled:
                attempt.handle.hear(Trouble(None))
        if received is None:  # Otherwise it first sends what is missing, up to Resumed.
            self.is_linked = True
            self._on_change(self)

    def unlink(self) -> None:
        """Its jobs go on, for all that anyone knows."""
        self._send, self.is_linked = lambda frame: None, False
        self._on_change(self)
        if self._unsent:
            self._fail(self._unsent, "returned", "its link was lost")
        for attempt in self._attempts.values():
            if attempt.handle and not attempt.is_cancelled:
                attempt.handle.hear(Trouble("link_lost"))

    def end(self, code: ErrorCode, cause: str) -> None:
        """The session is over, and its jobs with it."""
        for attempt in list(self._attempts.values()):
            self._fail(attempt, code, cause)

    def check_for_stalls(self, limit: float | None) -> bool:
        """`limit` is the operator's. Returns False if the worker has ignored a cancel."""
        for attempt in [each for each in self._attempts.values() if each is not self._unsent]:
            silence = self._now() - attempt.heard_at
            is_reading = not (attempt.is_writing or attempt.is_cancelled)
            most = limit or (STALL_SECONDS + self._prompt_seconds * is_reading)
            if attempt.is_cancelled or not (handle := attempt.handle):
                if silence >= most:
                    return False
            elif silence >= most:
                self.cancel(handle)
                attempt.handle = None
                handle.hear(Error.found("server_died", f"it made no progress for {most:g} s"))
            elif is_reading and silence >= SLOW_SECONDS and not attempt.is_slow:
                attempt.is_slow = True
                handle.hear(Trouble("slow"))
            if is_reading and (attempt.started or self.kind.is_plain) and self.slots:
                self.progressed_at = self._now()  # For all that is known, its server is at work.
        self._send_if_alone()
        return True

    # Its jobs

    def start(self, handle: JobHandle) -> None:
        attempt = Attempt(str(uuid.uuid4()), handle, self._now(), self.warmth != "loaded")
        self._attempts[attempt.id] = attempt
        if not takes_slot(handle.job):  # It comes whatever the room, so it cannot wait to be alone.
            self._slotless.add(attempt)
        elif deaths := handle.job.dispatch.deaths:
            self._suspects[attempt] = deaths
        if self._suspects.get(attempt, 0) >= MAX_DEATHS - 1:
            self._unsent = attempt
            self._send_if_alone()
        else:
            self._send_job(attempt)

    def cancel(self, handle: JobHandle) -> None:
        for attempt in [each for each in self._attempts.values() if each.handle is handle]:
            attempt.is_cancelled, attempt.heard_at = True, self._now()
            if attempt is self._unsent:
                self._fail(attempt, "cancelled", "it was cancelled")
            elif not self.kind.is_plain:
                self._send(to_worker.Cancel(attempt.id))

    def receive(self, frame: Response) -> None:
        if isinstance(frame, Token) and (attempt := self._attempts.get(frame.request_id)):
            self._relay(attempt, frame)  # Nearly every frame, so it is spared the match.
            return
        match frame:
            case Pong():
                pass
            case Capacity():
                self._resize(frame)
            case Resumed():
                self._catch_up(frame)
            case _ if not (attempt := self._attempts.get(frame.request_id)):
                logger.warning("Worker {} answered a request that it does not hold", self.name)
            case Started():
                self._begin(attempt, frame)
            case Progress():
                if handle := self._note_progress(attempt, is_writing=not frame.is_reading):
                    handle.hear(frame)
            case GeneratedText():
                self._finish(attempt, frame)
            case Error():
                frame.error, frame.metrics = frame.error[:MAX_ERROR_LENGTH], None
                frame.param, frame.tokens = frame.param and frame.param[:200], _count(frame.tokens)
                frame.cause = frame.cause and frame.cause[:MAX_REASON_LENGTH]
                self._close(attempt, frame)

    def _send_job(self, attempt: Attempt) -> None:
        assert attempt.handle
        job = attempt.handle.job
        if self.kind.is_plain and isinstance(job, GenerateJob):
            self._send(open_assistant.work_frame(attempt.id, job, self.offered))
        else:
            self._send(to_worker.JobFrame(attempt.id, job))

    def _send_if_alone(self) -> None:
        """The next death has to be its own doing, so it runs only beside answers under way."""
        if not self._unsent:
            return
        others = (each for each in self._attempts.values() if each is not self._unsent)
        if all(each.settled_at <= self._now() and each not in self._suspects for each in others):
            attempt, self._unsent = self._unsent, None
            attempt.heard_at = self._now()
            self._send_job(attempt)

    def _resize(self, frame: Capacity) -> None:
        reason = frame.reason and frame.reason[:MAX_REASON_LENGTH]
        self._capacity = Capacity(frame.slots, frame.draining, reason)
        self.warmth = frame.warmth
        if frame.warmth != "loaded":
            for attempt in self._attempts.values():
                attempt.is_loading = True
        self.set_drained(self._is_drained)
        if frame.features:
            if self.kind.features.fingerprint == Fingerprint() != frame.features.fingerprint:
                self.joined_at = time.time()  # Only now is it known which model has joined.
            self.kind = _kind(self.kind.config, frame.features, self.kind.version)
        self._on_change(self)

    def _catch_up(self, frame: Resumed) -> None:
        """Jobs and cancels are not sent again like the worker's frames. Its list shows the lost."""
        if frame.link_id != self._link_id or self.is_linked:
            return
        held = set(frame.request_ids)
        for attempt in list(self._attempts.values()):
            if attempt.id not in held:
                self._fail(attempt, "returned", "its link was lost")
            elif attempt.is_cancelled:
                self._send(to_worker.Cancel(attempt.id))
        self.is_linked = True
        self._on_change(self)

    def _begin(self, attempt: Attempt, frame: Started | None) -> None:
        """A plain worker sends no such frame."""
        if attempt.started or attempt.is_cancelled or not (handle := attempt.handle):
            return
        if frame is None:
            truncated = open_assistant.truncated(handle.job, self.kind.config)
            frame = Started(attempt.id, None, truncated, can_continue=False)
        frame.prompt_tokens = frame.prompt_tokens and _count(frame.prompt_tokens)
        attempt.started, attempt.heard_at = replace(frame, debug=None), self._now()
        attempt.started_at = attempt.heard_at
        handle.hear(frame)

    def _note_progress(self, attempt: Attempt, is_writing: bool = True) -> JobHandle | None:
        """Returns the handle, if it still wants to hear."""
        # After a cancel only the terminal frame is news. A plain worker cannot be cancelled.
        if not attempt.is_cancelled or self.kind.is_plain:
            attempt.heard_at = self.progressed_at = self._now()
        if is_writing and not attempt.is_writing:
            attempt.is_writing, attempt.settled_at = True, self._now() + SETTLING_SECONDS
            self._time_prompt(attempt)
            self.pace.begin_writing(self._now())
        handle = None if attempt.is_cancelled else attempt.handle
        if handle and attempt.is_slow:
            attempt.is_slow = False
            handle.hear(Trouble(None))
        return handle

    def _time_prompt(self, attempt: Attempt) -> None:
        is_telling = self.is_linked and not (attempt.is_loading or self.kind.is_plain)
        if is_telling and attempt.started and attempt.handle and takes_slot(attempt.handle.job):
            now = self._now()
            self.pace.note_prompt(attempt.handle.unread_tokens, now - attempt.started_at, now)

    def _relay(self, attempt: Attempt, frame: Token) -> None:
        if not attempt.started:
            self._begin(attempt, None)
        if not 0 <= frame.tokens <= MAX_COUNT:
            frame.tokens = _count(frame.tokens)
        if not (handle := self._note_progress(attempt, is_writing=frame.tokens > 0)):
            self.pace.count(frame.tokens, self._now())
            return
        if not attempt.has_tokens and not handle.job.dispatch.is_retry:
            self.pace.first_token_delays.append(time.monotonic() - handle.arrived_at)
        self.pace.count(frame.tokens, attempt.heard_at)
        if frame.tokens and not (attempt.has_tokens or getattr(handle.job, "resume", None)):
            attempt.settled_at = attempt.heard_at  # A continued answer may be one that kills.
            self._send_if_alone()
        attempt.has_tokens = True
        attempt.checksum = zlib.crc32(frame.text.encode(), attempt.checksum)
        handle.hear(frame)
        can_continue = attempt.started and attempt.started.can_continue
        if frame.tokens and can_continue and self._suspects.pop(attempt, None):
            self._send_if_alone()
            self._on_change(self)

    def _finish(self, attempt: Attempt, frame: GeneratedText) -> None:
        if self.kind.is_plain and frame.text and not attempt.has_tokens:
            self._relay(attempt, Token(attempt.id, frame.text, -1, None))
        if not attempt.is_writing:
            self._time_prompt(attempt)
        self._begin(attempt, None)
        self.progressed_at = self._now()
        job = attempt.handle and attempt.handle.job
        vectors = len(job.inputs) if isinstance(job, EmbedJob) else 0
        scores = len(job.documents) if isinstance(job, RerankJob) else 0
        has_all = len(frame.embeddings or ()) == vectors and len(frame.scores or ()) == scores
        is_whole = self.kind.is_plain or zlib.crc32(frame.text.encode()) == attempt.checksum
        if attempt.is_cancelled:
            self._fail(attempt, "cancelled", "it was cancelled")
        elif is_whole and has_all:
            frame.text, frame.metrics, frame.timings = "", None, None  # Peers need none of them.
            self._close(attempt, frame)
        else:
            logger.error("Worker {} sent a result that does not match its stream or job", self.name)
            self._fail(attempt, "failed", "the answer was damaged on its way")

    def _fail(self, attempt: Attempt, code: ErrorCode, cause: str) -> None:
        self._close(attempt, Error.found(code, cause))

    def _close(self, attempt: Attempt, frame: GeneratedText | Error) -> None:
        if self._attempts.pop(attempt.id, None) and attempt.is_writing:
            self.pace.end_writing(self._now())
        self._slotless.discard(attempt)
        self._suspects.pop(attempt, None)
        if attempt is self._unsent:
            self._unsent = None
        self._send_if_alone()
        if handle := attempt.handle:
            attempt.handle = None
            handle.hear(frame)
        self._on_change(self)


def readable_name(name: str) -> str:
    """One visible word of bounded length. A checksum keeps names apart that were cut."""
    shown = "".join(c if c.isprintable() and c != " " else "_" for c in name[:MAX_NAME_LENGTH])
    if len(name) > MAX_NAME_LENGTH:
        return f"{shown[:-9]}~{zlib.crc32(name.encode()):08x}"
    return shown


def _kind(config: ModelConfig, features: Features, version: str | None) -> WorkerKind:
    lacks = features.lacks.items()
    bounded = replace(
        features,
        max_input_length=_count(features.max_input_length),
        max_total_length=_count(features.max_total_length),
        lacks={name: why[:MAX_REASON_LENGTH] for name, why in lacks if name in FEATURES},
    )
    return WorkerKind.of(config, bounded, version)


def _rate(seconds_per_token: float) -> float | None:
    return round(1 / seconds_per_token, 1) if seconds_per_token else None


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
