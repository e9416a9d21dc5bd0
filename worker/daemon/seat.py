"""One model's place on a shared server: a job waits for its turn, and then for the model's load."""

import contextlib
import math
from collections.abc import Callable, Iterator
from time import monotonic

import gevent
from loguru import logger

from worker.engine.failures import CutError, Kind, ServerError, timed_out
from worker.engine.servers.shared import SharedServer
from worker.protocol.job import Job, JobError, fault
from worker.protocol.to_coordinator import Warmth
from worker.runtime.exits import ExitError

_LOAD_SECONDS = 600
_RETRY_SECONDS = 30  # Each try at a model that cannot load may push out one that works.
_PROGRESS_SECONDS = 0.5
_NOT_THE_MODELS_FAULT = (Kind.UNREACHABLE, Kind.LOADING, Kind.OVERLOAD)


class Seat:
    def __init__(self, shared: SharedServer, name: str) -> None:
        self.shared, self.name = shared, name
        self.pool = shared.deploy(name)
        (self.deployment,) = self.pool.deployments
        self._loading: gevent.Greenlet[..., None] | None = None
        self._failure: JobError | None = None  # Of the last load.
        self._retry_at = -math.inf
        self._loaded_last_time = False
        self.follow_catalog()

    @property
    def warmth(self) -> Warmth:
        return self.shared.turns.warmth(self.name)

    def follow_catalog(self) -> None:
        """Beside other models, nothing but a job may load this one."""
        if self.shared.lists_several and not self.deployment.is_on_demand:
            self.deployment.is_on_demand = True
            self.deployment.server.may_load = not self.shared.catalog.swaps

    @contextlib.contextmanager
    def turn(
        self, job: Job | None, prove: Callable[[], None], on_wait: Callable[[], None]
    ) -> Iterator[None]:
        """Inside, the model is loaded and proven. `prove` does both. Raises JobError."""

        def report_waiting() -> None:
            while True:
                if self.deployment.is_healthy:  # Otherwise the job should be free to move.
                    on_wait()
                gevent.sleep(_PROGRESS_SECONDS)

        self._raise_recent_failure()
        reporter = gevent.spawn(report_waiting)  # It begins only if the job has to wait.
        try:
            with self.shared.turn(self.name, job):
                self._wait_until_loaded(prove)
                reporter.kill(block=False)
                self.deployment.jobs += 1
                try:
                    yield
                finally:
                    self.deployment.jobs -= 1
        finally:
            reporter.kill(block=False)

    def _wait_until_loaded(self, prove: Callable[[], None]) -> None:
        if not self._loading:
            if self.deployment.is_proven and self.shared.turns.is_ready(self.name):
                return
            self._raise_recent_failure()
            if problem := self.deployment.problem:
                raise fault("returned", f"the generation server is down: {problem}")
            self._loading = self.shared.start_load(self.name, lambda: self._load(prove))
        self._loading.join()
        self._raise_failure()

    def _load(self, prove: Callable[[], None]) -> bool:
        began_at, loaded_last_time, self._loaded_last_time = (
            monotonic(),
            self._loaded_last_time,
            False,
        )
        self._failure = fault("failed", "internal error in the worker, as it loaded the model")
        try:
            with (
                gevent.Timeout(_LOAD_SECONDS, timed_out(f"it took more than {_LOAD_SECONDS} s")),
                self.pool.loading(self.deployment),
            ):
                prove()
        except (ServerError, ExitError) as error:
            cause = f"the generation server could not load {self.name}: {error}"
            logger.warning("{}: {}", self.shared.process.url, cause)
            if loaded_last_time or _may_pass(error):
                self._failure = fault("interrupted", cause)
            else:
                self._failure = fault("cannot_load", cause)
                self._retry_at = monotonic() + _RETRY_SECONDS
            return False
        self._failure, self._loaded_last_time = None, True
        logger.info("{} is ready after {:.1f} s", self.name, monotonic() - began_at)
        return True

    def _raise_recent_failure(self) -> None:
        if monotonic() < self._retry_at:
            self._raise_failure()

    def _raise_failure(self) -> None:
        if self._failure:  # A copy, since an exception keeps every job that it passes through.
            raise fault(self._failure.code, str(self._failure))


def _may_pass(error: Exception) -> bool:
    if isinstance(error, CutError):
        return True
    return isinstance(error, ServerError) and error.kind in _NOT_THE_MODELS_FAULT
