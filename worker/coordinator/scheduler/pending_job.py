"""One job, from its arrival to its last event, across every worker that has a go at it."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from loguru import logger
from msgspec.structs import replace

from worker.coordinator.scheduler.blame import RULES, Blame, Failure, explain
from worker.coordinator.scheduler.costs import Work
from worker.coordinator.scheduler.one_model import ResponseModel
from worker.coordinator.scheduler.output import MAX_ANSWER_LENGTH, Output
from worker.coordinator.scheduler.restrictions import Restrictions
from worker.coordinator.scheduler.standings import Strike
from worker.coordinator.service import (
    Finished,
    JobListener,
    JobOptions,
    Opening,
    ServiceError,
    plain_error,
)
from worker.coordinator.tool_images import has_tool_images, with_notes
from worker.coordinator.workers.connected_worker import SLOW_SECONDS
from worker.coordinator.workers.executor import Executor, Report, Trouble, WorkerKind
from worker.protocol.fingerprint import Fingerprint
from worker.protocol.job import MAX_DEATHS, Dispatch, GenerateJob, Job, takes_slot
from worker.protocol.prefixes import prefixes_of
from worker.protocol.replay import GRACE_SECONDS
from worker.protocol.to_coordinator import Error, GeneratedText, Progress, Started, Token
from worker.runtime.traces import Span

if TYPE_CHECKING:
    from worker.coordinator.scheduler.model_queue import ModelQueue

_TROUBLES = {"link_lost": "its link was lost", "slow": f"it was silent for {SLOW_SECONDS} s"}


@dataclass(eq=False)
class Assignment:
    """One try of a job, as its worker sees it."""

    pending: "PendingJob"
    worker: Executor
    job: Job
    arrived_at: float
    began_at: float
    tokens_before: int
    unread_tokens: int
    output_at: float | None = None  # When the server got past the prompt.
    has_started: bool = False  # Its worker has built the prompt.
    has_advanced: bool = False
    is_waiting: bool = False  # On its worker, for its model's turn.
    trouble: Trouble | None = None
    troubled_at: float = 0
    failure: Failure | None = None

    @property
    def may_have_killed(self) -> bool:
        """Whether its link is lost, and that could be the job's doing."""
        return self.trouble == Trouble("link_lost") and not (self.has_advanced or self.is_waiting)

    def note_failure(self, error: Error, now: float) -> Failure:
        ended_at = self.troubled_at if self.trouble else now
        returns_by = ended_at + (0 if self.worker.kind.is_plain else GRACE_SECONDS)
        tokens = error.tokens or int(self.output_at is not None)
        times = self.began_at, ended_at, returns_by
        self.failure = Failure(error.code, self.worker.identity, *times, self.tokens_before, tokens)
        return self.failure

    def hear(self, report: Report) -> None:
        if self is not self.pending.assignment:
            failure = self.failure if self.may_have_killed else None
            if failure and isinstance(report, Error) and report.code == "server_died":
                failure.code, failure.tokens = report.code, report.tokens  # Behind the lost link.
        elif type(report) is Token:
            self.pending.add(self, report)
        else:
            self.pending.hear(self, report)


class PendingJob:
    """A job of one of this coordinator's clients, whose listener hears the events.

    It knows what was written, who is to blame for what failed, and where it may run. After each
    failure it asks for another worker, or ends itself where that would be wrong.
    """

    def __init__(
        self,
        job: Job,
        options: JobOptions,
        listener: JobListener,
        queue: "ModelQueue",
        model: ResponseModel,
    ) -> None:
        self._has_image_notes = bool(options.written and options.written.opening.has_image_notes)
        if self._has_image_notes and isinstance(job, GenerateJob):
            job = with_notes(job, max_images=0)
        self.job, self.options = job, options
        self.arrived_at = time.monotonic()
        self.prefixes = prefixes_of(job)
        self.output = Output(listener, options)
        self.blame = Blame()
        self.restrictions = Restrictions(job, model)
        self.assignment: Assignment | None = None
        self.last_error: Error | None = None
        self.queued_at = queue.now()  # When it last got a place.
        self.waiting_since = queue.now()  # The same, but others' progress moves it on.
        self.is_answered = False  # A server has read its prompt, and lives.
        self.is_over = False
        self.aside_since: float | None = None  # While it lets more urgent jobs go first.
        self.times_aside = 0
        self.unfit_models: set[str] = set()  # Those whose workers turned out unable to do it.
        self._strikes: dict[str, Strike] = {}  # By worker id. They count if another does better.
        self._worker_name: str | None = None
        self._tell, self._queue = listener, queue
        self._span = Span("wait", options.trace_context)  # Waits and attempts take turns.
        if options.written:
            self.output.take_up(options.written)
            model.bind(self, options.written.opening.fingerprint)

    @property
    def wants_worker(self) -> bool:
        return not self.is_over and (self.assignment is None or bool(self.assignment.trouble))

    @property
    def may_start(self) -> bool:
        """Whether it would take a worker now. One in trouble gives up the worker that it has."""
        if self.assignment:
            can_move = not (self.output.is_seen and self.output.is_fragile)
            return can_move and self.blame.may_move(self.assignment.may_have_killed)
        return self.blame.may_try

    @property
    def awaits_verdict(self) -> bool:
        """It has as many deaths as stop a job, but may yet be cleared of one."""
        has_lost_link = bool(self.assignment and self.assignment.may_have_killed)
        return len(self.blame.deaths) + has_lost_link >= MAX_DEATHS

    @property
    def may_step_aside(self) -> bool:
        """Each turn writes for longer than it read, and than the last had to. So it will end."""
        assignment, started = self.assignment, self.output.started
        if not (assignment and assignment.has_advanced and assignment.output_at is not None):
            return False
        if assignment.trouble or self.output.is_fragile:
            return False
        if not (started and started.can_always_continue):
            return False
        least = max(assignment.output_at - assignment.began_at, 2.0**self.times_aside)
        has_had_its_turn = self._queue.now() >= assignment.output_at + least
        return has_had_its_turn and self.fits(assignment.worker.kind)

    def step_aside(self) -> None:
        """Nothing failed, so nobody is blamed."""
        assert self.assignment
        assignment, self.assignment, self.last_error = self.assignment, None, None
        assignment.worker.cancel(assignment)
        self._next_span("wait")
        self.aside_since = self.waiting_since = self._queue.now()
        self.times_aside += 1
        about = f"on worker {assignment.worker.name} (request {self.options.request_id})"
        logger.info("A low answer stepped aside {}", about)
        self._queue.follow(self)

    @property
    def may_change_model(self) -> bool:
        trouble = self.assignment and self.assignment.trouble
        is_free = not self.assignment or (trouble == Trouble("link_lost") and self.may_start)
        return is_free and not (self.output.has_begun or self.is_over)

    @property
    def _fallback(self) -> str | None:
        return self._queue.model if self._queue.model in self.options.models[1:] else None

    def fits(self, kind: WorkerKind) -> bool:
        return self.restrictions.allow(kind, self.output.is_continued)

    def move_to(self, queue: "ModelQueue", model: ResponseModel) -> None:
        """To another model's queue, before it has begun."""
        self._queue, self.restrictions = queue, Restrictions(self.job, model)
        self.output = Output(self._tell, self.options)
        self._strikes.clear()
        if self.last_error and RULES[self.last_error.code].next_try != "anywhere":
            self.last_error = None  # It says nothing of this model.

    def leave_troubled_worker(self) -> None:
        if (former := self.assignment) and former.trouble and (code := former.trouble.code):
            self._give_up(former, Error.found(code, _TROUBLES[code]))
            if not former.is_waiting:  # Otherwise the move has wasted nothing.
                self.blame.moves += 1

    def start_on(self, worker: Executor, may_decline: bool, unread_tokens: int) -> None:
        self.leave_troubled_worker()
        job, output, stamp = self.job, self.output, None
        if isinstance(job, GenerateJob) and output.is_continued and output.started:
            job, stamp = replace(job, resume=output.as_resume()), output.started.prompt
        elif output.has_begun and output.started and output.started.truncated:
            cut = output.started.prompt  # The client was told of it, so a larger worker cuts too.
            if cut and cut.budget <= worker.kind.features.max_input_length:
                stamp = replace(cut, digest="")
        options, deaths = self.options, len(self.blame.deaths)
        is_retry = self.blame.tries > 0 or output.started is not None
        facts = options.request_id, may_decline, is_retry, deaths, stamp, options.cache_salt
        self._next_span("attempt")
        self._span.describe({"inference.worker.name": worker.name})
        job = replace(
            job,
            dispatch=Dispatch(
                *facts, trace_context=self._span.context or None, is_streamed=options.is_streamed
            ),
        )
        self.restrictions.model.bind(self, worker.kind.features.fingerprint)
        times = self.arrived_at, self._queue.now()
        self.assignment = Assignment(self, worker, job, *times, output.tokens, unread_tokens)
        self._worker_name, self.aside_since = worker.name, None
        worker.start(self.assignment)
        self._queue.follow(self)

    def add(self, assignment: Assignment, token: Token) -> None:
        output = self.output
        output.add(token)
        if output.length > MAX_ANSWER_LENGTH:
            self.end(plain_error("generation_failed", "The answer passed the size limit."))
        elif output.tokens > output.furthest and output.can_continue:
            output.furthest = output.tokens
            if not assignment.has_advanced:
                assignment.has_advanced = True
                self._note_advance(assignment)
        elif token.tokens:
            self._note_answer(assignment)

    def hear(self, assignment: Assignment, report: Report) -> None:
        if isinstance(report, Started | Progress):
            assignment.is_waiting = isinstance(report, Progress) and report.is_waiting
            assignment.has_started |= isinstance(report, Started)
        match report:
            case Started() if not self._has_its_model(assignment.worker.kind):
                cause = "a worker turned out to have another model"
                self._fail(assignment, Error.found("other_prompt", cause))
            case Started() if not self.output.begin(report, assignment.worker.name, self._fallback):
                cause = "a worker could not build the same prompt"
                self._fail(assignment, Error.found("other_prompt", cause))
            case Started() if not self.output.is_continued:
                self._tell_opening(assignment.worker.kind.features.fingerprint)
            case Progress(is_reading=False):
                self._note_answer(assignment)
            case Trouble():
                if report.code == "link_lost":
                    self.options.on_placed(None)
                elif report.code == "slow":  # So the prompt is, and the earlier workers were not.
                    self._strikes.clear()
                elif not report.code and assignment.trouble == Trouble("link_lost"):
                    self.options.on_placed(assignment.worker.name)
                assignment.trouble = report if report.code else None
                assignment.troubled_at = self.waiting_since = self._queue.now()
                self._queue.follow(self)
            case Error(code="declined" | "context_length_exceeded") if self.output.is_continued:
                self._fail(assignment, replace(report, code="other_prompt"))
            case Error():
                self._fail(assignment, report)
            case GeneratedText(finish_reason=reason):
                self._note_advance(assignment)
                self._queue.standings.credit(assignment.worker)
                if takes_slot(self.job):
                    work = Work(assignment.unread_tokens, self.output.tokens)
                    self._queue.router.note_finish(work, self._queue.now() - assignment.began_at)
                self.assignment = None
                self.output.release()
                results = report.stop, report.embeddings, report.scores
                self.end(Finished(reason, report.usage, *results))

    def end(self, outcome: Finished | ServiceError) -> None:
        """Only the first call counts."""
        if self.is_over:
            return
        is_refused = isinstance(outcome, ServiceError) and outcome.code == "invalid_request"
        if is_refused and self.drop_tool_images():
            self._queue.follow(self)
            return
        self.is_over = True
        self._span.end()
        if assignment := self.assignment:
            self.assignment = None
            assignment.worker.cancel(assignment)
        if isinstance(outcome, ServiceError):
            outcome.worker_name = self._worker_name
        self._tell(outcome)
        self._queue.follow(self)

    def drop_tool_images(self) -> bool:
        """For a job that no worker takes. Returns whether it has another chance, with notes."""
        job = self.job
        if not (isinstance(job, GenerateJob) and has_tool_images(job)) or self.output.is_seen:
            return False
        self.job, self._has_image_notes = with_notes(job, max_images=0), True
        self.prefixes, self.blame, self.last_error = prefixes_of(self.job), Blame(), None
        self.restrictions = Restrictions(self.job, self.restrictions.model)
        self._strikes.clear()
        self.start_again()
        return True

    def start_again(self) -> None:
        """Only while the client has seen nothing."""
        if self.output.is_continued:  # Workers that could not continue it may still begin it.
            self.restrictions.unfit_workers.clear()
            self._tell_opening(Fingerprint())  # Or a later coordinator would go on from it.
        self.output.discard()
        self.restrictions.model.release(self)

    def _has_its_model(self, kind: WorkerKind) -> bool:
        """A model that was cold when it got the job shows what it is only once it is loaded."""
        model = self.restrictions.model
        if kind.id in self._queue.roster.strangers or model.objection(kind):
            return False
        model.bind(self, kind.features.fingerprint)
        return True

    def _tell_opening(self, fingerprint: Fingerprint) -> None:
        if self.options.on_opening and (started := self.output.started):
            name = self._worker_name or ""
            self.options.on_opening(Opening(started, name, fingerprint, self._has_image_notes))

    def _next_span(self, name: str, error_code: str | None = None) -> None:
        self._span.end(error_code)
        self._span = Span(name, self.options.trace_context)

    def _note_answer(self, assignment: Assignment) -> None:
        if assignment.output_at is None:
            assignment.output_at = self._queue.now()
        if not self.is_answered:
            self.is_answered = True
            self._queue.follow(self)

    def _note_advance(self, assignment: Assignment) -> None:
        if self.last_error or self.blame.tries:
            self.blame.note_advance()
            self.restrictions.forget_workers()
            self._strikes.pop(assignment.worker.id, None)
            while self._strikes:
                self._queue.standings.strike(self._strikes.popitem()[1], self._queue.now())
        self._note_answer(assignment)

    def _fail(self, assignment: Assignment, error: Error) -> None:
        self._give_up(assignment, error)
        output, now = self.output, self._queue.now()
        if output.is_seen and error.code == "failed":  # No strike: any worker might have.
            self.end(explain(error))
        elif output.is_seen and not output.can_continue:
            if strike := self._strikes.get(assignment.worker.id):
                self._queue.standings.strike(strike, now, cost_an_answer=True)
            summary = "The answer was interrupted, and that worker's output cannot be continued"
            self.end(explain(error, summary))
        elif verdict := self.blame.verdict(error, now, self._queue.blames()):
            self.end(verdict)
        else:
            self._queue.follow(self)

    def _give_up(self, assignment: Assignment, error: Error) -> None:
        """Take the job off its worker, and draw the conclusions."""
        if error.code == "link_lost" and assignment.is_waiting:
            error = replace(error, code="interrupted")
        worker, rule, now = assignment.worker, RULES[error.code], self._queue.now()
        self.assignment, self.last_error = None, error
        self._next_span("wait", error.code)
        worker.cancel(assignment)
        cause = error.cause or error.code
        if rule.tries:
            about = f"on worker {worker.name} (request {self.options.request_id})"
            logger.info("An answer was interrupted {}: {}", about, cause)
        if error.code not in ("returned", "unplaced") and not assignment.trouble:
            self.waiting_since = now
        self.blame.advanced_to = self.output.furthest
        if rule.tries and (not assignment.has_advanced or error.code == "failed"):
            self.blame.failures.append(assignment.note_failure(error, now))
            if any(each.identity == worker.identity for each in self._queue.workers.values()):
                self.blame.forgive(worker.identity)  # It may be back already, in a new session.
        if rule.is_workers_fault:
            self._strikes[worker.id] = Strike(worker, cause, assignment.began_at, now)
        if not self.output.is_seen and self._should_start_again(assignment, error):
            self.start_again()
        restrictions, may_decline = self.restrictions, assignment.job.dispatch.may_decline
        if self._deserves_second_opinion(assignment, error):
            restrictions.unfit_workers.add(worker.id)
        else:
            restrictions.rule_out(error, worker, may_decline)
        restrictions.back_off(
            error, worker, self.blame.tries, now, most=self._queue.deadlines.timeout / 2
        )

    def _deserves_second_opinion(self, assignment: Assignment, error: Error) -> bool:
        """If a server finds too long what its worker did not, that says little of like workers."""
        worker, roster = assignment.worker, self._queue.roster
        if error.code != "context_length_exceeded" or not assignment.has_started:
            return False
        if self.restrictions.unfit_workers or assignment.job.dispatch.may_decline:
            return False
        alike = (kind for kind in roster.kinds.values() if kind.size == worker.kind.size)
        return any(roster.has_serving(kind, {worker.id}) for kind in filter(self.fits, alike))

    def _should_start_again(self, assignment: Assignment, error: Error) -> bool:
        output = self.output
        if error.code == "failed" or not output.is_continued:
            return True
        # A fresh start has the grammar, so it is tried first and whenever a continuation fails.
        is_constrained = isinstance(self.job, GenerateJob) and self.job.is_constrained
        has_new_output = output.tokens > assignment.tokens_before
        return is_constrained and not (has_new_output and output.was_discarded)
