"""The requests of one link: those that run, each in a greenlet, and those held untouched."""

from collections.abc import Callable

import gevent
from gevent import Greenlet

from worker.daemon.request import Request
from worker.protocol.job import JobError
from worker.protocol.to_worker import JobFrame, Work


class Slots:
    def __init__(self, on_free: Callable[[], None]) -> None:
        self.held: dict[str, tuple[Request, Work | JobFrame]] = {}
        self.running: dict[str, tuple[Request, Greenlet[..., None]]] = {}
        self._on_free = on_free

    def __contains__(self, request_id: str) -> bool:
        return request_id in self.held or request_id in self.running

    def hold(self, request: Request, work: Work | JobFrame) -> None:
        self.held[request.id] = (request, work)

    def fill(self, slots: int) -> None:
        """Start held requests, oldest first, until `slots` are running."""
        while self.held and len(self.running) < slots:
            request, work = self.held.pop(next(iter(self.held)))
            self.running[request.id] = (request, gevent.spawn(self._run, request, work))

    def return_held(self) -> None:
        held, self.held = self.held, {}
        for request, _ in held.values():
            request.fail(JobError("returned", "the worker takes no work just now"))

    def end(self, request_id: str, error: JobError | None) -> None:
        """Abort a request and report the error, if any. Does nothing if it is over."""
        if request_id in self.running:
            request, greenlet = self.running[request_id]
            greenlet.kill()  # This waits, so that no token can follow the error.
            self.running.pop(request_id, None)
            self.held.pop(request_id, None)
        elif request_id in self.held:
            request, _ = self.held.pop(request_id)
        else:
            return
        if request.is_over:
            return
        if error:
            request.fail(error)
        else:
            request.abandon()
        self._on_free()

    def end_all(self, request_ids: list[str], error: JobError | None) -> None:
        for request_id in request_ids:  # At once, rather than one turn of the event loop each.
            if request_id in self.running:
                self.running[request_id][1].kill(block=False)
        for request_id in request_ids:
            self.end(request_id, error)

    def _run(self, request: Request, work: Work | JobFrame) -> None:
        request.run(work)
        del self.running[request.id]
        if not request.is_over:
            self.held = {request.id: (request, work)} | self.held
        self._on_free()
