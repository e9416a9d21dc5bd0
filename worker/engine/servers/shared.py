"""A server whose models are all on offer: it follows their list, and has their jobs take turns."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from time import monotonic

import gevent
from gevent.event import Event
from gevent.lock import Semaphore

from worker.engine.dialects.catalogs import Catalog
from worker.engine.failures import ServerError
from worker.engine.servers.health import ServerProcess
from worker.engine.servers.pool import DeploymentPool
from worker.engine.servers.server import Server, ServerOptions
from worker.engine.servers.turns import Ticket, Turns
from worker.protocol.job import Job, takes_slot

_POLL_SECONDS = 0.1  # Time alone ends a turn.


class SharedServer:
    def __init__(self, url: str, options: ServerOptions, slots: int | None) -> None:
        self.process = ServerProcess(url, slots)
        self.turns = Turns()
        self.catalog = Catalog({})
        self.lister = Server(url, options)
        self.lister.may_load = False
        self._options = options
        self._reading = Semaphore()  # So that no older list replaces a newer one.
        self._calls: dict[Ticket, Event] = {}

    @property
    def lists_several(self) -> bool:
        return len(self.catalog.models) > 1

    def refresh(self) -> None:
        """Raises ServerError."""
        if self.process.is_resting:
            self.turns.observe(frozenset())
            return
        with self._reading:
            catalog = self.catalog = self.lister.read_catalog()
        if not catalog.swaps:
            self.turns.observe(frozenset(catalog.models), sys.maxsize)
        elif catalog.loaded is not None:
            self.turns.observe(catalog.loaded, catalog.room)

    def deploy(self, model: str) -> DeploymentPool:
        server = Server(self.process.url, replace(self._options, served_model_name=model))
        return DeploymentPool([server], self.process.slots, self.process)

    @contextlib.contextmanager
    def turn(self, model: str, job: Job | None) -> Iterator[None]:
        """Waits for it. Inside, no job of ours pushes the model out. None is a plain chat."""
        ticket = Ticket(model, monotonic())
        if job:
            ticket.needs_slot, ticket.is_retry = takes_slot(job), job.dispatch.is_retry
        self.turns.waiting.append(ticket)
        call = self._calls[ticket] = Event()
        try:
            self._admit()
            while not call.wait(_POLL_SECONDS):
                self._admit()
            yield
        finally:
            del self._calls[ticket]
            self._leave(ticket)

    def start_load(self, model: str, load: Callable[[], bool]) -> "gevent.Greenlet[..., None]":
        """During the model's turn. It goes on without the job that asked, as the server would."""
        ticket, before = Ticket(model, monotonic(), needs_slot=False), self.turns.loaded
        self.turns.running.add(ticket)

        def run() -> None:
            try:
                is_loaded = load()
                if self.catalog.swaps and self.catalog.loaded is None:
                    self.turns.observe(frozenset())  # Such a server keeps only the last.
                with contextlib.suppress(ServerError):
                    self.refresh()
                if is_loaded:
                    self.turns.note_load(model, before, monotonic())
            finally:
                self._leave(ticket)

        return gevent.spawn(run)

    def _leave(self, ticket: Ticket) -> None:
        self.turns.leave(ticket, monotonic())
        self._admit()

    def _admit(self) -> None:
        for ticket in self.turns.admit(self.process.usable_slots, monotonic()):
            self._calls[ticket].set()
