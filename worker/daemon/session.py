"""A worker's dealings with a coordinator: it takes work, pauses with a problem, and drains.

With our own coordinator, a session outlives its link. Requests go on for a while after a drop, and
their frames wait for the next link.
"""

import math
import uuid
from collections.abc import Callable
from time import monotonic

import gevent
from gevent.event import Event
from loguru import logger

from worker.daemon import memory
from worker.daemon.link import ClosedError, Link, LinkError, raise_if_refusal
from worker.daemon.open_assistant import NoPause
from worker.daemon.outbox import Outbox
from worker.daemon.request import Request, Slots
from worker.daemon.shutdown import Shutdown
from worker.daemon.worker import Worker
from worker.protocol import to_worker
from worker.protocol.job import GenerateJob, JobError, fault
from worker.protocol.replay import GRACE_SECONDS, MiscountError
from worker.protocol.to_coordinator import Capacity, Pong, Resumed

_IDENTITY = uuid.uuid4().hex  # Of the process, which has a session for each model.
_MAX_HELD = 4096
_SETTLE_SECONDS = 0.2  # For work that the coordinator sent in reply to our last terminal frame.
_MAX_LAG_SECONDS = 2
_GOODBYE_SECONDS = 1  # Even past the drain deadline, so that the last errors get out.
_TICK_SECONDS = 0.05
_OUTDATED = "The coordinator's release is older than this worker's: upgrade the coordinator"
_OUTDATED_SECONDS = 10  # So long its status page shows that, before the next address is tried.


class Session:
    """Reads the coordinator's frames, and starts as many requests as the servers can carry."""

    def __init__(self, worker: Worker, shutdown: Shutdown, held_bytes: Callable[[], int]) -> None:
        """`held_bytes` gives the size of the requests of all sessions."""
        self.outbox = Outbox()
        self.slots = Slots(on_free=self._schedule)
        self.link: Link | None = None
        self.problem: str | None = None  # With this coordinator.
        # Open-Assistant's coordinator, which named configs are for, cannot. Each link shows anew.
        self.can_pause = worker.settings.model_config_name is None
        self.has_work_to_deliver = False  # A link was lost under running requests.
        self.id: str | None = None  # From the coordinator, if the session can outlive its link.
        self.leaving = Event()  # Set once the coordinator drains.
        self.has_successor = False  # Another coordinator has taken over its address.
        self._worker = worker
        self._shutdown = shutdown
        self._held_bytes = held_bytes
        self._offer = uuid.uuid4().hex
        self._grace: gevent.Greenlet[..., None] | None = None
        self._is_open = False  # The link takes work.

    def serve(self, link: Link) -> None:
        """Returns after a drain. Raises LinkError, or ConfigError for an outdated protocol."""
        info = self._worker.info(_IDENTITY, self._offer, self.id)
        self.link, self.problem, self.can_pause, self._is_open = link, None, False, True
        self._advertised, self._features = info.config.max_parallel_requests, info.features
        self._no_pause = NoPause(self._advertised, self._worker.settings.server_down_timeout)
        self._announced: Capacity | None = None
        self._ended, self._leave_at = Event(), math.inf
        self._error: Exception | None = None
        self.outbox.greet(info)
        if not self.leaving.is_set():  # Or the session that follows it has the worker's ear.
            self._worker.tell(on_change=self._schedule, on_check=self._update_features)
        reader, may_resume = gevent.spawn(self._read, link), False
        try:
            self._take_work()
            if self._shutdown.is_requested:
                self._drain(link)
            self._is_open = False
            link.say_goodbye()
            self._ended.wait(max(_GOODBYE_SECONDS, self._shutdown.seconds_left))
            if not self._shutdown.is_requested:
                raise ClosedError(self.problem or "closed it, because the worker cannot take work")
        except LinkError as error:
            is_final = self.has_successor or isinstance(error, ClosedError)
            may_resume = self.id is not None and not is_final
            raise
        finally:
            self.link, self._is_open = None, False
            reader.kill()
            link.close()
            if not may_resume:
                self._abandon()
            elif not self._grace:
                self.has_work_to_deliver = bool(self.slots.running)
                self._grace = gevent.spawn_later(GRACE_SECONDS, self._abandon)
            self.can_pause |= may_resume

    def _abandon(self) -> None:
        self.id, self.has_work_to_deliver = None, False
        self.slots.end([*self.slots.running, *self.slots.held], None)

    def _take_work(self) -> None:
        """Until shutdown, or until a coordinator that cannot pause has waited long enough."""
        while not self._shutdown.is_requested and monotonic() < self._leave_at:
            can_stay = self.can_pause or not self._worker.problem
            if self._no_pause.has_waited_enough(can_stay) and not self.slots.running:
                return
            self._wait(_TICK_SECONDS)
            # Nobody tells it of other models' jobs, nor of anything once another session follows.
            if self._worker.seat or self.leaving.is_set():
                self._schedule()

    def _drain(self, link: Link) -> None:
        slots, shutdown = self.slots, self._shutdown
        logger.info("Draining: {} running, {} held", len(slots.running), len(slots.held))
        self._schedule()
        while True:
            while (slots.running or self.has_work_to_deliver) and shutdown.seconds_left > 0:
                self._wait(_TICK_SECONDS)
            if slots.running:
                logger.warning("DRAIN_TIMEOUT has passed: failing {}", len(slots.running))
                error = fault("interrupted", "the worker shut down before the answer was done")
                slots.end(list(slots.running), error)
            self._settle(link)
            # Work is only still held if the coordinator cannot pause.
            if self._worker.problem or not self._no_pause.must_serve(len(slots.held), shutdown):
                return
            slots.fill(self._advertised)

    def _settle(self, link: Link) -> None:
        """Until the coordinator has read our last frames, and has stopped replying with work."""
        shutdown, began_at, has_caught_up = self._shutdown, monotonic(), link.mark()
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

    def _schedule(self) -> None:
        """Called whenever work arrives or ends, or a server's state changes."""
        if not self._is_open:
            return
        is_draining = self._shutdown.is_requested
        usable = 0 if is_draining or self.problem else self._worker.capacity
        if not self.can_pause:
            self.slots.fill(min(usable, self._advertised))
            return
        self.slots.fill(usable)
        reason = None if usable else self.problem or self._worker.problem
        share, warmth = self._worker.share_of(usable), self._worker.warmth
        capacity = Capacity(share, is_draining, reason, self._features, warmth)
        if capacity != self._announced:
            self._announced = capacity
            self.outbox.put(capacity)
        if usable == 0 and self.slots.held:
            self.slots.end([*self.slots.held], fault("returned", reason or "the worker drains"))

    def _update_features(self) -> None:
        """A server may have come back with another context length, or as another kind."""
        self._features = self._worker.features()

    def _read(self, link: Link) -> None:
        try:
            is_first = True
            while True:
                data = link.receive()
                if self._is_open:
                    self._handle(data, is_first)
                is_first = False
                if len(data) > memory.SMALL_FRAME_BYTES:
                    gevent.sleep(0.001)  # Or a row of large jobs would stall all streams as one.
        except Exception as error:
            self._error = ClosedError(error) if isinstance(error, MiscountError) else error
            self._is_open = False
            self._ended.set()

    def _handle(self, data: bytes, is_first: bool) -> None:
        frame: to_worker.Command | to_worker.UnreadableError
        try:
            raise_if_refusal(frame := to_worker.parse(data))
        except to_worker.UnreadableError as error:
            frame = error
        if is_first:
            self._begin(frame if isinstance(frame, to_worker.Accept) else None)
        match frame:
            case to_worker.Work() | to_worker.JobFrame():
                self._admit(frame, memory.size_of(frame, len(data)))
            case to_worker.Acknowledge():
                self.outbox.acknowledge(frame.received)
            case to_worker.Cancel():
                self.slots.end([frame.id], fault("cancelled", "the request was cancelled"))
            case to_worker.Ping():
                self.outbox.put(Pong(frame.id, self._worker.hardware.load()))
            case to_worker.Leaving():
                self.has_successor = frame.has_successor
                self.leaving.set()
            case to_worker.Terminate():
                self._shutdown.request("The coordinator asked this worker to stop")
            case to_worker.UnreadableError(work_id=None):
                logger.warning("Ignoring a frame: {}", frame)
            case to_worker.UnreadableError(work_id=str(id)) if id not in self.slots:
                unread = Request(to_worker.JobFrame(id, GenerateJob()), self._worker, self.outbox)
                unread.fail(JobError("declined", str(frame)))  # A later release may read it.

    def _begin(self, accept: to_worker.Accept | None) -> None:
        """A link's first frame shows who is at its other end, and whether the session goes on."""
        if self._grace:
            self._grace.kill()
        self._grace, self.has_work_to_deliver = None, False
        if accept and accept.received is not None:
            if accept.session != self.id:
                raise ClosedError("the link came back too late")
            self.outbox.resume(accept.received)
        elif self.leaving.is_set():
            raise ClosedError("the coordinator that drained is gone")
        else:
            self._abandon()
            if accept and accept.protocol != to_worker.PROTOCOL:
                self.problem, self._leave_at = _OUTDATED, monotonic() + _OUTDATED_SECONDS
                logger.error(_OUTDATED)
            self.id = accept.session if accept else None
            self.outbox.start(may_resume=self.id is not None)
        self.can_pause = accept is not None
        self._schedule()
        if accept and accept.received is not None:
            self.outbox.put(Resumed(accept.id, [*self.slots.running, *self.slots.held]))

    def _admit(self, work: to_worker.Work | to_worker.JobFrame, size: int) -> None:
        request = Request(work, self._worker, self.outbox, size)
        if work.id in self.slots:
            logger.warning("Ignoring a second request with the id {}", work.id[:200])
        elif len(self.slots.held) >= max(_MAX_HELD, self._advertised):
            request.fail(fault("returned", "the worker's queue is full"))
        elif size and size + self._held_bytes() > memory.BUDGET_BYTES:
            request.fail(fault("returned", "the worker holds too many large requests"))
        else:
            self.slots.held[work.id] = request
            self._schedule()
