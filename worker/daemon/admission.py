"""Keeps a server that cannot generate, or that has the wrong weights, from answering a user."""

import math
import statistics
from collections.abc import Sequence
from time import monotonic

import gevent.pool
from loguru import logger
from msgspec.structs import replace

from worker.daemon import advice
from worker.daemon.settings import Settings
from worker.engine.attempt.pipeline import JobStats, Pipeline
from worker.engine.dialects.dialect import SAMPLE_TEXT, Identity
from worker.engine.failures import Kind, ServerError
from worker.engine.lanes.choice import Lanes
from worker.engine.model.identity import shown_by
from worker.engine.servers.health import Deployment
from worker.protocol.fingerprint import Fingerprint, contradiction
from worker.protocol.job import EmbedJob, GenerateJob, JobError, Message, Sampling
from worker.protocol.to_coordinator import Token
from worker.runtime import golden
from worker.runtime.exits import ConfigError, ExitError

_RETEST_SECONDS = 60
_TRIAL_SECONDS = 120  # A job may wait far longer, but this prompt is one word.


class ModelAdmission:
    """What a deployment must show beyond its health route. The pool decides when to ask."""

    def __init__(self, settings: Settings, lanes: Lanes) -> None:
        self._settings, self._lanes = settings, lanes
        self._identities: dict[Deployment, Identity] = {}  # As each was when it first got in.
        self.fingerprint = lanes.model.expected.fingerprint  # It gains what each deployment shows.
        self._cases: Sequence[golden.Case] = ()
        self._proven_after: dict[Deployment, int] = {}  # So many outages.
        self._low_scores: dict[Deployment, tuple[str, float]] = {}  # The problem, and its time.

    def require_same_model(self, deployment: Deployment) -> None:
        now = deployment.server.info.identity
        if (before := self._identities.get(deployment, now)) != now:
            problem = f"it now serves {now}, not {before}; restart the worker if that is meant"
            raise ServerError(Kind.FATAL, problem)
        self._require_fit(shown_by(deployment.server.info))

    def run_trial(self, deployment: Deployment) -> None:
        silence = ServerError(Kind.TIMEOUT, f"no token in {_TRIAL_SECONDS} s")
        try:
            with gevent.Timeout(_TRIAL_SECONDS, silence):
                self._lanes.only(deployment).run_trial(deployment.server)
        except ServerError as error:
            problem = f"it failed a one-token trial: {error.summary}"
            raise ServerError(error.kind, problem, error.words) from None

    def run_entry_test(self, deployment: Deployment) -> None:
        if self._cases:
            problem, met_at = self._low_scores.get(deployment, ("", -math.inf))
            # Had it been restarted since, its problem would be another.
            if deployment.problem == problem and monotonic() < met_at + _RETEST_SECONDS:
                raise ServerError(Kind.FATAL, problem)
            self._require_golden_answers(deployment)
        self.require_one_model(deployment)
        # Only a restart can change how it continues, so a model that was merely unloaded is spared.
        if self._proven_after.get(deployment) != (outages := deployment.health.outages):
            self._lanes.only(deployment).prove_continuation(deployment.server)
            self._proven_after[deployment] = outages
        if deployment not in self._identities:
            self._identities[deployment] = deployment.server.info.identity
            for warning in advice.about_server(self._settings, self._lanes, deployment.server):
                logger.warning("{}", warning)

    def require_one_model(self, deployment: Deployment) -> None:
        """It must fit all deployments that got in before it, and later ones must fit it."""
        shown = replace(shown_by(deployment.server.info), vector=self._sample_vector(deployment))
        self._require_fit(shown)
        self.fingerprint = self.fingerprint.completed_by(shown)

    def require_golden_answers(self, cases: Sequence[golden.Case]) -> None:
        """Tests each healthy deployment now, and any that comes in later. Raises ExitError."""
        self._cases = cases
        for deployment in self._lanes.pool.healthy:
            try:
                self._require_golden_answers(deployment)
            except ServerError as error:
                raise ExitError(f"{deployment.server.url}: {error}") from None

    def _require_fit(self, shown: Fingerprint) -> None:
        if found := contradiction(shown, self.fingerprint):
            problem = (
                f"its model has {found.first}, but the one that this worker serves has "
                f"{found.second}. Give every INFERENCE_SERVER_URL one model, and restart the "
                "worker to change it"
            )
            raise ServerError(Kind.FATAL, problem)

    def _sample_vector(self, deployment: Deployment) -> bytes:
        if self._lanes.task != "embed":
            return b""
        lane = self._lanes.only(deployment).default
        try:
            generation = lane.prepare("sample", EmbedJob([SAMPLE_TEXT]))
            list(generation.attempt(deployment.server))
        except JobError as error:
            raise ServerError(Kind.FATAL, f"it cannot embed a sample text: {error}") from None
        return b"".join(generation.result().embeddings or ())

    def _require_golden_answers(self, deployment: Deployment) -> None:
        pipeline = Pipeline(self._lanes.only(deployment))
        score = _mean_score(self._cases, pipeline, deployment.process.max_slots)
        verdict = f"scores {score:.3f} against GOLDEN_FILE"
        if score < golden.DEFAULT_THRESHOLD:
            problem = f"it {verdict}, below {golden.DEFAULT_THRESHOLD}"
            self._low_scores[deployment] = problem, monotonic()
            raise ServerError(Kind.FATAL, problem)
        logger.info("{} {}", deployment.server.url, verdict)


def require_text(lanes: Lanes) -> None:
    """For a worker with GOLDEN_FILE. Raises ConfigError."""
    if lanes.task != "generate":
        problem = "holds answers in text, but this server makes embeddings or scores"
        raise ConfigError(f"Bad setting. GOLDEN_FILE {problem}")


def _mean_score(cases: Sequence[golden.Case], pipeline: Pipeline, slots: int) -> float:
    def ask(case: golden.Case) -> str | JobError:
        sampling = Sampling(temperature=0.0, max_new_tokens=case.max_tokens)
        job = GenerateJob([Message("user", case.prompt)], sampling=sampling, truncate=False)
        try:
            frames = pipeline.run("golden", job, JobStats())
            return "".join(frame.text for frame in frames if isinstance(frame, Token))
        except JobError as error:
            return error

    scores = []
    for case, answer in zip(cases, gevent.pool.Pool(slots).imap(ask, cases), strict=True):
        if isinstance(answer, JobError):
            raise ServerError(Kind.FATAL, "a prompt of GOLDEN_FILE failed", str(answer))
        scores.append(golden.similarity(answer, case.answer))
    return statistics.fmean(scores)
