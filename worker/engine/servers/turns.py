"""Whose job runs next on a server whose models share its slots and its memory. No I/O, no clock.

Jobs start in the order of their arrival, except one whose model would push another out. That waits
until nothing runs, because only the server knows which model has to go. Once it has waited for
PATIENCE_SECONDS, or less beside many others, no later job that needs a slot starts before it. A job
that was interrupted has waited enough.
"""

import math
from dataclasses import dataclass

from worker.protocol.to_coordinator import Warmth

PATIENCE_SECONDS = 20
SHORTEST_TURN_SECONDS = 4  # From the end of a load. Or slow loads would make a turn of each job.
LINGER_SECONDS = 0.5  # After a job's end, the coordinator may be sending its model the next.


@dataclass(eq=False)
class Ticket:
    model: str
    arrived_at: float
    needs_slot: bool = True
    is_retry: bool = False


class Turns:
    def __init__(self) -> None:
        self.loaded: frozenset[str] = frozenset()
        self.room = 1  # How many models are known to fit at once.
        self.waiting: list[Ticket] = []
        self.running: set[Ticket] = set()
        self._evicting: str | None = None  # The model whose load may push others out.
        self._turn_began_at = self._last_ended_at = -math.inf

    def warmth(self, model: str) -> Warmth:
        resident = self.loaded | {ticket.model for ticket in self.running}
        if self._evicting:
            return "loaded" if model == self._evicting else "evicts"
        if model in resident:
            return "loaded"
        return "cold" if len(resident) < self.room else "evicts"

    def is_ready(self, model: str) -> bool:
        return model in self.loaded and model != self._evicting

    def share(self, model: str, slots: int) -> int:
        """How many jobs the model should be sent. Never none, or no job would claim its turn."""
        rivals = [*self.running, *(t for t in self.waiting if self.warmth(t.model) != "evicts")]
        others = [ticket.model for ticket in rivals if ticket.model != model]
        return max(1, slots - len(others), slots // (len(set(others)) + 1))

    def admit(self, slots: int, now: float) -> list[Ticket]:
        """Starts the waiting jobs whose turn it is, and returns them."""
        started = []
        free = slots - sum(ticket.needs_slot for ticket in self.running)
        is_swap_due = False
        for ticket in list(self.waiting):
            evicts = self.warmth(ticket.model) == "evicts"
            if is_swap_due and (evicts or ticket.needs_slot or free == slots):
                continue
            if evicts:
                is_overdue = self._is_overdue(ticket, now)
                has_lingered = now >= self._last_ended_at + LINGER_SECONDS
                if self.running or not (is_overdue or has_lingered):
                    is_swap_due = is_overdue
                    continue
                self._evicting = ticket.model
            elif ticket.needs_slot and free <= 0:
                continue
            self.waiting.remove(ticket)
            self.running.add(ticket)
            free -= ticket.needs_slot
            started.append(ticket)
        return started

    def leave(self, ticket: Ticket, now: float) -> None:
        if ticket not in self.running:
            self.waiting.remove(ticket)
            return
        self.running.remove(ticket)
        self._last_ended_at = now
        if not self.running:
            self._evicting = None

    def observe(self, loaded: frozenset[str], room: int | None = None) -> None:
        """What the server says now. `room`: only if it says that too."""
        self.loaded, self.room = loaded, room or max(self.room, len(loaded))

    def note_load(self, model: str, before: frozenset[str], now: float) -> None:
        """After `observe`. If the load has pushed a model out, the server is as full as it gets."""
        self.loaded |= {model}
        self.room = max(self.room, len(self.loaded)) if before <= self.loaded else len(self.loaded)
        if self._evicting == model:
            self._evicting, self._turn_began_at = None, now

    def _is_overdue(self, ticket: Ticket, now: float) -> bool:
        """The more models wait, the sooner and the shorter their turns, so that all have one."""
        models = len({each.model for each in self.waiting} - self.loaded) or 1
        all_turns = PATIENCE_SECONDS + SHORTEST_TURN_SECONDS
        turn = min(SHORTEST_TURN_SECONDS, all_turns / models)
        due_at = ticket.arrived_at + (0 if ticket.is_retry else all_turns - models * turn)
        return not self._evicting and now >= max(due_at, self._turn_began_at + turn)
