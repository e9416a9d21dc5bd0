"""Keeps a server with wrong weights or a broken kernel from ever answering a user."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import gevent.pool
from loguru import logger

from worker.engine.model.model import Model
from worker.engine.pipeline import JobStats, Pipeline
from worker.engine.replicas import Replica, ReplicaPool
from worker.protocol.job import Job, JobError, Message, Sampling
from worker.protocol.to_coordinator import Token
from worker.runtime import golden
from worker.runtime.exits import ExitError

_RETEST_SECONDS = 60


def require_golden_answers(cases: Sequence[golden.Case], model: Model, pool: ReplicaPool) -> None:
    """Tests each healthy replica now, and the others when they come up. Raises ExitError."""
    for replica in pool.replicas:
        pool.check(replica)
    if not (healthy := pool.healthy):
        raise ExitError("The generation server went down before GOLDEN_FILE was checked")
    for replica in pool.replicas:
        if replica not in healthy:
            replica.entry_test = _LateTest(partial(_test, cases, model, pool, replica))
    for replica in healthy:
        _test(cases, model, pool, replica)


class _LateTest:
    """A late replica that fails only stays out, since the others are serving by then."""

    def __init__(self, test: Callable[[], None]) -> None:
        self._test = test
        self._problem: str | None = "not tested yet"
        self._due_at = 0.0

    def __call__(self) -> str | None:
        if self._problem and time.monotonic() >= self._due_at:
            try:
                self._test()
                self._problem = None
            except ExitError as error:
                self._problem, self._due_at = str(error), time.monotonic() + _RETEST_SECONDS
        return self._problem


def _test(cases: Sequence[golden.Case], model: Model, pool: ReplicaPool, replica: Replica) -> None:
    score = _mean_score(cases, Pipeline(model, pool.only(replica)), replica)
    verdict = f"{replica.server.url} scores {score:.3f} against GOLDEN_FILE"
    if score < golden.DEFAULT_THRESHOLD:
        raise ExitError(f"{verdict}, below {golden.DEFAULT_THRESHOLD}")
    logger.info("{}", verdict)


def _mean_score(cases: Sequence[golden.Case], pipeline: Pipeline, replica: Replica) -> float:
    def ask(case: golden.Case) -> str | JobError:
        sampling = Sampling(temperature=0.0, max_new_tokens=case.max_tokens)
        job = Job([Message("user", case.prompt)], sampling=sampling, truncate=False)
        try:
            frames = pipeline.run("golden", job, JobStats())
            return "".join(frame.text for frame in frames if isinstance(frame, Token))
        except JobError as error:
            return error

    scores = []
    for case, answer in zip(
        cases, gevent.pool.Pool(replica.max_slots).imap(ask, cases), strict=True
    ):
        if isinstance(answer, JobError):
            raise ExitError(f"A prompt of GOLDEN_FILE failed on {replica.server.url}: {answer}")
        scores.append(golden.similarity(answer, case.answer))
    return statistics.fmean(scores)
