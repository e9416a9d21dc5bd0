"""Which rows are done, rejected or still to do.

The output is the only proof that a row is done, so no crash can make two files disagree about it.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from enum import IntEnum, auto
from pathlib import Path

from worker.clients import storage
from worker.clients.batch.dataset import Dataset
from worker.clients.batch.records import Answered, FailedRow, OutputLine
from worker.clients.journal import Journal, Origin, exclusive
from worker.runtime.exits import ConfigError


class State(IntEnum):
    PENDING = 0
    DONE = auto()
    EMPTY = auto()  # Asks nothing, and is left out of the output.
    REJECTED = auto()
    RETRYABLE = auto()


@contextmanager
def open_ledger(
    path: Path, dataset: Dataset, *, is_chat: bool, logs_empty: bool, retries_rejected: bool
) -> Iterator["Ledger"]:
    """Raises ExitError, before it changes a file, if `path` cannot be resumed."""
    storage.prepare(path, dataset.path)
    failures = Journal(storage.beside(path, ".failures"), FailedRow)
    storage.prepare(failures.path, dataset.path)
    with exclusive(path), closing(Journal(path, OutputLine)) as output, closing(failures):
        origin = Origin(path, {"the input": dataset.sha256, "--chat": is_chat})
        if any(output):
            origin.refuse_changes()
        elif origin.is_stored and (not path.exists() or origin.changes()):
            failures.keep_only(lambda _: False)  # They belong to a run that was thrown away.
        ledger = Ledger(output, failures, dataset.size, logs_empty)
        origin.store()
        output.mend()
        ledger.requeue(retries_rejected)
        yield ledger


class Ledger:
    """The state of every row, restored from the output and its failures file, and kept there."""

    def __init__(
        self, output: Journal[OutputLine], failures: Journal[FailedRow], size: int, logs_empty: bool
    ) -> None:
        self.failures_path = failures.path
        self._output = output
        self._failures = failures
        self._logs_empty = logs_empty
        self._states = bytearray(size)  # A byte a row keeps memory flat.
        self._is_finished = False
        for failure in failures:
            self._restore(failure.conversation_id, _state_of(failure), failures.path)
        for line in output:
            self._is_finished |= line.finished
            if line.conversation_id is not None:
                self._restore(line.conversation_id, State.DONE, output.path)

    def count(self, state: State) -> int:
        return self._states.count(state)

    @property
    def has_work(self) -> bool:
        return State.PENDING in self._states

    def is_pending(self, conversation_id: int) -> bool:
        return self._states[conversation_id] == State.PENDING

    def requeue(self, retries_rejected: bool) -> None:
        """Make failures pending again, and leave a line in their file only for the others."""
        again = [State.RETRYABLE, State.REJECTED] if retries_rejected else [State.RETRYABLE]
        for state in again:
            self._states = self._states.replace(bytes([state]), bytes([State.PENDING]))
        if self._is_finished and self.has_work:
            self._output.keep_only(lambda line: not line.finished)  # It must stay the last line.
            self._is_finished = False
        unlisted = self._states.copy()

        def stays(failure: FailedRow) -> bool:
            if failure.retryable or unlisted[failure.conversation_id] != State.REJECTED:
                return False
            unlisted[failure.conversation_id] = State.DONE
            return True

        self._failures.keep_only(stays)
        if not self.count(State.REJECTED):
            self.failures_path.unlink(missing_ok=True)

    def record(self, result: Answered | FailedRow) -> None:
        if isinstance(result, FailedRow):
            self._failures.append(result)
            state = _state_of(result)
        elif result.is_empty and not self._logs_empty:
            state = State.EMPTY
        else:
            self._output.append(result)
            state = State.DONE
        self._states[result.conversation_id] = state

    def finish(self) -> None:
        """Call when every row has been tried."""
        if self._logs_empty and not self._is_finished and not self.count(State.RETRYABLE):
            self._output.append(OutputLine(finished=True))

    def _restore(self, conversation_id: int, state: State, path: Path) -> None:
        if conversation_id >= len(self._states):
            raise ConfigError(
                f"{path} was made from another input: it has conversation {conversation_id}, "
                f"and this input has {len(self._states)} rows. Write to another file."
            )
        self._states[conversation_id] = state


def _state_of(failure: FailedRow) -> State:
    return State.RETRYABLE if failure.retryable else State.REJECTED
