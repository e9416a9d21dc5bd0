"""Keeps faults within what the product promises to survive."""

import contextlib

from worker.coordinator.scheduler.pending_job import MAX_HAND_OVERS
from worker.engine.failures import MAX_CONTINUATIONS

MAX_FAULTS_PER_REQUEST = min(MAX_HAND_OVERS, MAX_CONTINUATIONS)


class Pacing:
    """A request is exposed to every fault that overlaps its life, whether or not it is hit."""

    def __init__(self):
        self._begun = 0
        self._ended = 0
        self._ended_before = []  # For each open request, how many faults ended before it began.

    def allows_a_fault(self):
        worst_exposure = self._begun - min(self._ended_before, default=self._ended)
        return worst_exposure < MAX_FAULTS_PER_REQUEST

    @contextlib.contextmanager
    def request(self):
        self._ended_before.append(ended := self._ended)
        try:
            yield
        finally:
            self._ended_before.remove(ended)

    def begin_fault(self):
        self._begun += 1

    def end_fault(self):
        self._ended += 1
