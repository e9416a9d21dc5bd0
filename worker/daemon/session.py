"""The life of one link: it takes work, pauses while the worker has a problem, and drains."""

from time import monotonic

import gevent
from gevent.event import Event
from loguru import logger
from msgspec.structs import replace

from worker.daemon import memory
from worker.daemon.link import Link, LinkError, raise_if_refusal
from worker.daemon.open_assistant import NoPause
from worker.daemon.request import Request, Slots
from worker.daemon.shutdown import Shutdown
from worker.daemon.worker import Worker
from worker.protocol import to_worker
from worker.protocol.job import Job, JobError
from worker.protocol.to_coordinator import Capability, Capacity, Pong

_MAX_HELD = 4096
_SETTLE_SECONDS = 0.2  # For work that the coordinator sent in reply to our last terminal frame.
_MAX_LAG_SECONDS = 2
_GOODBYE_SECONDS = 1  # Even past the drain deadline, so that the last errors get out.
_TICK_SECONDS = 0.05


class Session:
    """Reads the coordinator's frames, and starts as many requests as the replicas can carry."""

    def __init__(self, link: Link, worker: Worker, shutdown: Shutdown) -> None:
        self._link = link
        self._worker = worker
        self._shutdown = shutdown
        self._capabilities: set[str] = set()
        self._no_pause = NoPause(worker.slots, worker.settings.server_down_timeout)
        self.slots = Slots(on_free=self._schedule)
        self._advertised = worker.slots
        self._announced = Capacity(self._advertised)
        self._features = worker.features()  # As the coordinator last heard them.
        self._is_closing = False
        self._ended = Event()
        self._error: Exception | None = None

    def run(self) -> None:
        """Returns after a drain. Raises LinkError, or ConfigError for an outdated protocol."""
        self._link.outbox.put(self._worker.info())
        self._worker.tell(on_change=self._schedule, on_check=self._update_features)
        reader = gevent.spawn(self._read)
        try:
            self._serve()
            if self._shutdown.is_requested:
                self._drain()
            self._is_closing = True
            self._link.say_goodbye()
            self._ended.wait(max(_GOODBYE_SECONDS, self._shutdown.seconds_left))
            if not self._shutdown.is_requested:
                raise LinkError("closed it, because the worker cannot take work")
        finally:
            self._is_closing = True
            reader.kill()
            self.slots.end_all([*self.slots.running, *self.slots.held], None)
            self._link.close()

    def _serve(self) -> None:
        """Until shutdown, or until a coordinator that cannot pause has waited long enough."""
        while not self._shutdown.is_requested:
            can_stay = self.can_pause or not self._worker.problem
            if self._no_pause.has_waited_enough(can_stay) and not self.slots.running:
                return
            self._wait(_TICK_SECONDS)

    def _drain(self) -> None:
        slots, shutdown = self.slots, self._shutdown
        logger.info("Draining: {} running, {} held", len(slots.running), len(slots.held))
        self._schedule()
        while True:
            while slots.running and shutdown.seconds_left > 0:
                self._wait(_TICK_SECONDS)
            if slots.running:
                logger.warning("DRAIN_TIMEOUT has passed: failing {}", len(slots.running))
                error = JobError("unavailable", "the worker shut down before the answer was done")
                slots.end_all(list(slots.running), error)
            self._settle()
            # Work is only still held if the coordinator cannot pause.
            if self._worker.problem or not self._no_pause.must_serve(len(slots.held), shutdown):
                return
            slots.fill(self._advertised)

    def _settle(self) -> None:
        """Until the coordinator has read our last frames, and has stopped replying with work."""
        shutdown, began_at, has_caught_up = self._shutdown, monotonic(), self._link.mark()
        while not has_caught_up.is_set() and shutdown.seconds_left > 0:
            self._wait(_TICK_SECONDS / 5)
        # Its websocket library reads some frames ahead of it, so one that lags gets longer.
        quiet = _SETTLE_SECONDS + min(monotonic() - began_at, _MAX_LAG_SECONDS)
        held = None
        while held != len(self.slots.held) and shutdown.seconds_left > 0:
            held = len(self.slots.held)
            self._wait(min(quiet, shutdown.seconds_left))

    def _wait(self, seconds: float) -> None:
        if self._ended.wait(seconds) and self._error:
            raise self._error

    @property
    def can_pause(self) -> bool:
        return Capability.CAPACITY in self._capabilities

    def _schedule(self) -> None:
        """Called whenever work arrives or ends, or a server's state changes."""
        if self._is_closing:
            return
        is_draining = self._shutdown.is_requested
        usable = 0 if is_draining else min(self._advertised, self._worker.capacity)
        self.slots.fill(usable)
        if not self.can_pause:
            return
        capacity = Capacity(usable, is_draining)
        if usable == 0 and Capability.FEATURES in self._capabilities:
            capacity.reason = self._worker.problem
        if capacity != self._announced:
            self._announced = capacity
            self._link.outbox.put(capacity)
        if usable == 0:
            self.slots.return_held()

    def _update_features(self) -> None:
        """A server may have come back with another context length, or as another kind."""
        if self._is_closing or not (self.can_pause and Capability.FEATURES in self._capabilities):
            return
        if (features := self._worker.features()) != self._features:
            self._features = features
            self._link.outbox.put(replace(self._announced, features=features))

    def _read(self) -> None:
        try:
            while True:
                data = self._link.receive()
                if not self._is_closing:
                    self._handle(data)
        except Exception as error:
            self._error = error
            self._is_closing = True
            self._ended.set()

    def _handle(self, data: bytes) -> None:
        try:
            frame = to_worker.parse(data)
        except to_worker.UnreadableError as error:
            if error.work_id is None:
                logger.warning("Ignoring a frame: {}", error)
            elif error.work_id not in self.slots:
                unread = self._request(to_worker.JobFrame(error.work_id, Job()))
                is_newer = "unknown field" in str(error)  # A later release may know it.
                unread.fail(JobError("invalid_request", str(error), declined=is_newer))
            return
        match frame:
            case to_worker.Work() | to_worker.JobFrame():
                self._admit(frame, memory.size_of(frame, len(data)))
            case to_worker.Cancel():
                self.slots.end(frame.id, JobError("cancelled", "the request was cancelled"))
            case to_worker.Proceed():
                if running := self.slots.running.get(frame.id):
                    running[0].proceed()
            case to_worker.Ping():
                self._link.outbox.put(Pong(frame.id, self._worker.hardware.load()))
            case to_worker.Accept():
                self._capabilities.update(set(frame.capabilities) & set(Capability))
                self._link.outbox.may_batch = Capability.BATCH in self._capabilities
                self._update_features()
                self._schedule()
            case to_worker.Terminate():
                self._shutdown.request("The coordinator asked this worker to stop")
            case _:
                raise_if_refusal(frame)

    def _request(self, work: to_worker.Work | to_worker.JobFrame) -> Request:
        return Request(work, self._worker, self._link.outbox, self._capabilities)

    def _admit(self, work: to_worker.Work | to_worker.JobFrame, size: int) -> None:
        if work.id in self.slots:
            logger.warning("Ignoring a second request with the id {}", work.id[:200])
        elif len(self.slots.held) >= max(_MAX_HELD, self._advertised):
            self._request(work).fail(JobError("unavailable", "the worker's queue is full"))
        elif size and size + self.slots.size > memory.BUDGET_BYTES:
            problem = "the worker holds too many large requests"
            self._request(work).fail(JobError("unavailable", problem))
        else:
            request = self.slots.held[work.id] = self._request(work)
            request.size = size
            self._schedule()
