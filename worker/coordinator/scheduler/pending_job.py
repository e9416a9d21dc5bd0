"""One job, from its arrival to its last event, across every worker that has a go at it."""

import math
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from worker.coordinator.scheduler.one_model import ResponseModel
from worker.coordinator.service import Finished, JobListener, JobOptions, ServiceError, plain_error
from worker.coordinator.token_log import HeldToken, TokenLog
from worker.coordinator.workers.executor import Executor, Opening, Setback, WorkerKind
from worker.protocol.features import needs_of
from worker.protocol.job import MAX_DEATHS, Dispatch, FinishReason, Job, JobError, Resume
from worker.protocol.prefixes import prefixes_of
from worker.protocol.to_coordinator import Capability, Progress, Retry, Token

# Interruptions since the answer last advanced, whoever is to blame.
MAX_FAILURES = 10
MAX_FAILURES_PER_WORKER = 4

MAX_ANSWER_LENGTH = 32 * 2**20  # Roughly the bytes that it takes here.
_ITEM_LENGTH = 32  # What a frame, a call or a log probability adds to that.


class LastWord(NamedTuple):
    """What is known of a job on a worker, should that worker never be heard again."""

    deaths: int
    is_at_risk: bool  # It may have reached a server and got no token. That may be one more death.


_ADVANCING = LastWord(0, is_at_risk=False)


class Choices:
    """The jobs of a request that share a prompt. Between them, they get the deaths of one job.

    Until a server has answered the prompt, the others run only where they are sure to share the
    first one's server. After a death the first goes on alone.
    """

    def __init__(self) -> None:
        self.first_worker: Executor | None = None
        self.died_on: set[str] = set()  # Ids of the workers where any of them met a death.
        self.is_answered = False
        self.on_answer: Callable[[Choices], None] | None = None

    def allow_others_on(self, worker: Executor) -> bool:
        is_same_server = worker is self.first_worker and worker.kind.features.replicas == 1
        return self.is_answered or (is_same_server and not self.died_on)

    def note_answer(self) -> None:
        if not self.is_answered:
            self.is_answered = True
            if self.on_answer:
                self.on_answer(self)


class OutputSoFar:
    """What workers have generated for a job since it last started from nothing."""

    def __init__(self) -> None:
        self.tokens = 0
        self.length = 0
        self.held = TokenLog()  # Not yet passed on to the client.
        self.is_seen = False  # By the client, so it cannot be taken back.
        self._raw: bytearray | None = None  # Until a frame comes. Strings would take 60 bytes each.
        self._finish_reason: FinishReason | None = None

    def add(self, token: Token) -> None:
        raw = token.text if token.raw is None else token.raw
        if self._raw is None:
            self._raw = bytearray()
        self._raw += raw.encode()
        self.tokens += token.tokens
        self._finish_reason = token.finish_reason or self._finish_reason
        shown = len(token.text) + len(token.reasoning)
        self.length += _ITEM_LENGTH + (shown if token.raw is None else max(len(raw), shown))
        for call in token.tool_calls:
            self.length += _ITEM_LENGTH + len(call.name) + len(call.arguments)
        for entry in token.logprobs:
            self.length += _ITEM_LENGTH + len(entry.token)
            self.length += sum(len(text) + 1 for text, _ in entry.top)

    def as_resume(self) -> Resume | None:
        if self._raw is None:
            return None
        return Resume(self._raw.decode(), self.tokens, self._finish_reason)


class PendingJob:
    """A job of one of this coordinator's clients, whose listener hears the events.

    It keeps the output so far, so that another worker can continue where one stopped. It also
    keeps the evidence of what went wrong, and ends itself when another try would be wrong.
    """

    def __init__(
        self,
        job: Job,
        options: JobOptions,
        rank: float,
        listener: JobListener,
        on_release: Callable[["PendingJob", Executor, Setback | None], None],
        joins: Choices | None = None,
    ) -> None:
        """`on_release` hears when it is off a worker: with a setback, if it needs another."""
        self.options = options
        self.choices = joins or Choices()
        self._is_first_choice = joins is None
        self.model = ResponseModel()  # The queue gives all jobs of a request the same one.
        self.rank = rank  # When it arrived. It is kept through hand-overs.
        self.prefixes = prefixes_of(job)
        self.dispatch = Dispatch()
        self.worker: Executor | None = None
        self.arrived_at = time.monotonic()
        self.is_over = False
        self.opening: Opening | None = None  # How the output so far began.

        # Since the answer last advanced.
        self.deaths = 0
        self._workers_lost_early = 0  # Before they began it, as if reading it had crashed them.
        self.failures: Counter[str] = Counter()  # By worker id.

        # What narrows the choice of a worker. The queue keeps these, on the event loop's clock.
        self.deadline = math.inf
        self.picky_until = -math.inf
        self.not_before = -math.inf
        self.given_up_at: dict[str, float] = {}  # By worker id.
        self.declined_by: set[str] = set()  # Ids of kinds, and of single workers.
        self.too_long_for = (-1, -1)  # The size of a kind.
        self.uncut_too_long_for = (-1, -1)  # The same, unless its prompt is truncated.
        self.last_setback: Setback | None = None
        self.deferred_refusal: ServiceError | None = None  # Unless a worker returns in time.

        self._on_release = on_release
        self._tell = listener
        self._worker_name: str | None = None
        self._output = OutputSoFar()
        self._is_holding = False
        self._tokens_at_start = 0  # Of this attempt.
        self._furthest = 0  # The most tokens of any try, even of one that was thrown away.
        self._has_discarded = False
        self._has_begun = False  # On its present worker.
        self._last_word = _ADVANCING
        self._set_job(job)

    @property
    def follows_first_choice(self) -> bool:
        return not (self._is_first_choice or self.choices.is_answered)

    def objection(self, kind: WorkerKind) -> JobError | None:
        if kind.id not in self._objections:
            self._objections[kind.id] = kind.objection(self.job, self.needs)
        return self._objections[kind.id] or self.model.objection(kind)

    def start_on(self, worker: Executor, may_decline: bool) -> None:
        self._adopt_deaths()
        stamp = self.opening.prompt if self.opening and self.job.resume else None
        request_id = self.options.request_id
        self.dispatch = Dispatch(
            request_id,
            may_decline,
            self.deaths,
            stamp,
            self._furthest,
            first_input=self.job.dispatch.first_input,
            cache_salt=self.options.cache_salt,
        )
        self.model.bind(self, worker.kind)
        asks_first = self.deaths > 0 and Capability.FEATURES in worker.kind.capabilities
        self._last_word, self._has_begun = LastWord(self.deaths, not asks_first), False
        self.worker, self._worker_name = worker, worker.name
        self._tokens_at_start = self._output.tokens
        if self._is_first_choice:
            self.choices.first_worker = worker
        worker.start(self)

    def begin(self, opening: Opening) -> None:
        """To the client there is one answer, so a later opening has to agree with the first."""
        self._has_begun = True
        if self.opening and not self._agrees(self.opening, opening):
            self._take_back(Setback("other_prompt", "a worker could not build the same prompt"))
        elif opening.begun.truncated and self.dispatch.may_decline:  # Not all workers read that.
            self._take_back(Setback("too_long", "the prompt would have been cut"))
        else:
            if not self.opening:
                self._tell(opening.begun)
            if self.opening and self.job.resume:
                opening = replace(self.opening, can_continue=opening.can_continue)
            self.opening = opening
            may_start_again = self.job.is_constrained or not opening.can_continue
            self._is_holding |= may_start_again and not self.options.is_streamed

    def add(self, token: Token) -> None:
        """Past the size limit, this ends the job instead."""
        output = self._output
        output.add(token)
        if token.tokens and self._last_word is not _ADVANCING:
            self._note_advance()
        if output.length > MAX_ANSWER_LENGTH:
            self.abort(plain_error("generation_failed", "The answer passed the size limit."))
        elif self._is_holding:
            output.held.add(replace(token, tokens=0))
            size = output.held.size
            self._tell(HeldToken("", "", -1, None, tokens=token.tokens, held_bytes=size))
        else:
            if token.text or token.reasoning or token.tool_calls or token.logprobs:
                output.is_seen = True
            self._tell(token)

    def note(self, report: Progress | Retry) -> None:
        if isinstance(report, Progress):
            self._note_advance()
            return
        self._last_word = LastWord(min(max(report.deaths, 0), MAX_DEATHS), report.is_ready)
        if not self.worker:
            return
        if report.deaths > self.dispatch.deaths:
            self.choices.died_on.add(self.worker.id)
        if not report.is_ready:
            return
        if self.follows_first_choice and not self.choices.allow_others_on(self.worker):
            self._take_back(Setback("moved", "a server died under the request"))
        else:
            self.worker.proceed(self)

    def end(self, outcome: Finished | ServiceError) -> None:
        """Only the first call counts."""
        if self.is_over:
            return
        self.is_over = True
        if isinstance(outcome, ServiceError):
            outcome.worker_name = self._worker_name
        else:
            self.choices.note_answer()
            for token in self._output.held.replay():
                self._tell(token)
        self._tell(outcome)
        worker, self.worker = self.worker, None
        if worker:
            self._on_release(self, worker, None)

    def abort(self, error: ServiceError) -> None:
        if self.worker:
            self.worker.cancel(self)
        self.end(error)

    def give_back(self, setback: Setback) -> None:
        """Ask for another worker, or end the job where going on would be wrong."""
        worker = self.worker
        assert worker
        has_output = self._output.tokens > self._tokens_at_start
        reached = max(self._output.tokens, setback.furthest)
        has_advanced, self._furthest = reached > self._furthest, max(reached, self._furthest)
        if self._should_start_again(has_output):
            self.start_again()
        elif resume := self._output.as_resume():
            has_advanced |= has_output
            self._set_job(replace(self.job, resume=resume))
        else:
            self.model.release(self)
        self._judge(setback, worker, has_advanced, is_stuck=has_output and not has_advanced)
        if self.deaths > self.dispatch.deaths:
            self.choices.died_on.add(worker.id)
        self._adopt_deaths()
        if self._is_first_choice:
            self.choices.first_worker = None

        if error := self._verdict(setback, worker):
            self.end(error)
        else:
            self.worker, self.last_setback = None, setback
            self._on_release(self, worker, setback)

    def start_again(self) -> None:
        """Discard the output, unless the client has seen some of it."""
        if not self._output.is_seen:
            self._has_discarded |= self._output.tokens > 0
            self._output = OutputSoFar()
            self._set_job(replace(self.job, resume=None))
            self.model.release(self)

    def _set_job(self, job: Job) -> None:
        self.job, self.needs = job, needs_of(job)
        self._objections: dict[str, JobError | None] = {}  # By the id of a kind.

    def _adopt_deaths(self) -> None:
        """Another choice may have reached a server before the first did."""
        if self._is_first_choice and not self.choices.is_answered:
            self.deaths = max(self.deaths, len(self.choices.died_on))

    def _note_advance(self) -> None:
        self._last_word = _ADVANCING
        self.choices.note_answer()

    def _take_back(self, setback: Setback) -> None:
        assert self.worker
        self.worker.cancel(self)
        self.give_back(setback)

    def _agrees(self, first: Opening, later: Opening) -> bool:
        if first.begun.truncated not in (None, later.begun.truncated):
            return False
        if not (self.job.resume or self.job.debug):  # Nothing else rests on the first prompt.
            return True
        if first.prompt and later.prompt and first.prompt.digest != later.prompt.digest:
            return False
        return first.begun.prompt_tokens == later.begun.prompt_tokens

    def _should_start_again(self, has_output: bool) -> bool:
        if self._output.is_seen or not self.opening:
            return False
        # A fresh start has the grammar, so it is tried first and whenever a continuation fails.
        is_better = self.job.is_constrained and not (has_output and self._has_discarded)
        return is_better or not self.opening.can_continue

    def _judge(
        self, setback: Setback, worker: Executor, has_advanced: bool, is_stuck: bool
    ) -> None:
        """`is_stuck`: it started again and got no further, though to its worker it advanced."""
        if has_advanced:
            self.deaths = self._workers_lost_early = 0
            self.failures.clear()
        elif setback.kind in ("moved", "cut_off", "failed", "lost"):
            self.failures[worker.id] += 1
        self._workers_lost_early += setback.kind == "cut_off" and not self._has_begun
        deaths = setback.deaths
        if deaths is None and setback.kind in ("moved", "cut_off"):
            deaths, is_at_risk = self._last_word
            deaths += is_at_risk and setback.kind == "cut_off"
        elif deaths is None:  # A stall or a refusal brings no count, but a retry may have.
            self.deaths = max(self.deaths, self._last_word.deaths)
        if deaths is not None and not is_stuck:
            self.deaths = deaths
        elif self.failures[worker.id] == 1:  # A worker that fails it again may fail everything.
            self.deaths += setback.kind == "lost" or (is_stuck and setback.kind != "moved")

    def _verdict(self, setback: Setback, worker: Executor) -> ServiceError | None:
        if max(self.deaths, self._workers_lost_early) >= MAX_DEATHS:
            message = f"The request was stopped, as {MAX_DEATHS} servers or workers died under it."
            return plain_error("crashes_servers", message)
        if self.job.resume and self.opening and not self.opening.can_continue:
            output = "constrained output" if self.job.is_constrained else "output"
            obstacle = f"that worker's {output} cannot be continued"
        elif self.failures[worker.id] >= MAX_FAILURES_PER_WORKER or (
            self.failures.total() >= MAX_FAILURES
        ):
            obstacle = f"it did not advance in {self.failures.total()} tries"
        else:
            return None
        message = f"The answer was interrupted ({setback.reason}), and {obstacle}."
        cause = f"The answer was interrupted, and {obstacle}."
        return ServiceError("unavailable", message, cause=cause)
