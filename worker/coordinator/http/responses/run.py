"""One turn of a coordinator at a background job, from its journal to its end or its failure."""

import asyncio
import dataclasses
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress

from worker.coordinator.access.keys import KeyRules
from worker.coordinator.http.errors import RefusalError, problem_of
from worker.coordinator.http.handler import job_options
from worker.coordinator.http.record import RequestRecord, estimate_prompt_tokens
from worker.coordinator.http.responses.journal import Journal
from worker.coordinator.scheduler.scheduler import Scheduler
from worker.coordinator.service import Event, Finished, Opening, ServiceError, plain_error
from worker.coordinator.store.store import Store, StoreFullError
from worker.protocol.job import GenerateJob
from worker.protocol.to_coordinator import Token
from worker.runtime.traces import Span

Admit = Callable[[], KeyRules]  # Raises RefusalError if the job may not go on.

MAX_FAILED_RUNS = 3  # Without getting further. Each is as many tries as another request has in all.
RETURN_SECONDS = 10  # After a restart, the workers that can do a job may not be the first back.
_RETRY_SECONDS = 0.5
_REFUSALS = ("invalid_request", "context_length_exceeded")
_WRITE_PAUSE_SECONDS = 0.05  # Tokens gather meanwhile.


class Run:
    """Nothing reaches a client but through the store, so whatever a client has seen is kept."""

    def __init__(
        self, journal: Journal, store: Store, runner: str, on_step: Callable[[], None]
    ) -> None:
        self.record = RequestRecord(journal.order.request_id, runs_jobs=True)
        self.record.stats.model = journal.order.model
        self.record.key = KeyRules(journal.order.key_name)
        self.record.span = Span("request", journal.order.trace_context)
        self.has_ended = False  # The response has, and that is stored.
        self._journal, self._store, self._runner, self._on_step = journal, store, runner, on_step
        self._outcome: Finished | Exception | None = None
        self._patient_until = 0.0
        self._has_news = asyncio.Event()
        self._has_worker = asyncio.Event()

    async def run(
        self, scheduler: Scheduler, admit: Admit, turn: AsyncExitStack, is_new: bool
    ) -> None:
        """`turn` is closed when the job leaves the queue. Raises StoreError."""
        self._patient_until = time.monotonic() + (0 if is_new else RETURN_SECONDS)
        while outcome := await self._try(scheduler, admit, turn):
            if not self._may_pass(outcome):
                await self._conclude(outcome)
                return
            await asyncio.sleep(_RETRY_SECONDS)

    @property
    def has_begun(self) -> bool:
        return self._journal.written is not None

    async def fail(self, error: Exception) -> None:
        self.record.error = error
        self._journal.show([self._journal.writer.fail(problem_of(error))])
        await self._keep()

    async def cancel(self) -> None:
        self.record.error = asyncio.CancelledError()
        self._journal.show(self._journal.writer.cancel())
        await self._keep()

    async def _try(
        self, scheduler: Scheduler, admit: Admit, turn: AsyncExitStack
    ) -> Finished | Exception | None:
        """None if another runner has taken the job."""
        withdraw = None
        try:
            async with turn:
                withdraw = await self._submit(scheduler, admit)
                while not self._has_worker.is_set():
                    admit()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_RETRY_SECONDS):
                            await self._has_worker.wait()
            while not self._outcome:
                await self._has_news.wait()
                if not (self._outcome or await self._keep()):
                    return None
                await asyncio.sleep(0 if self._outcome else _WRITE_PAUSE_SECONDS)
            return self._outcome
        except (ServiceError, RefusalError) as error:
            return error
        finally:
            if withdraw:
                withdraw()

    def _may_pass(self, outcome: Finished | Exception) -> bool:
        """A refusal may be that of the first workers to return."""
        is_refusal = isinstance(outcome, ServiceError) and outcome.code in _REFUSALS
        return is_refusal and time.monotonic() < self._patient_until

    async def _submit(self, scheduler: Scheduler, admit: Admit) -> Callable[[], None]:
        journal, written = self._journal, self._journal.written
        [job] = journal.parsed.jobs
        assert isinstance(job, GenerateJob)
        can_continue = written and written.tokens and written.opening.started.can_continue
        if journal.is_seen and not can_continue:
            message = "The answer was interrupted, and that worker's output cannot be continued."
            raise plain_error("generation_failed", message)
        is_best_begun_again = job.is_constrained or journal.failed_runs >= MAX_FAILED_RUNS - 1
        if not can_continue or (is_best_begun_again and not journal.is_seen):
            written = None
        options = job_options(
            journal.parsed,
            self.record,
            admit(),
            is_streamed=journal.parsed.stream,
            on_placed=self._note_placement,
            on_opening=self._note_opening,
            written=written,
            models=(),  # It can wait for its own, so it takes no fallback.
        )
        while True:
            try:
                self._outcome = None
                self._has_worker.clear()
                return await scheduler.submit(journal.order.model, job, options, self._hear, False)
            except ServiceError as error:
                if error.code in _REFUSALS and not self._may_pass(error):
                    if journal.is_seen or not options.written:
                        raise
                    options = dataclasses.replace(options, written=None)  # Nobody can continue it.
            await asyncio.sleep(_RETRY_SECONDS)
            admit()

    async def _conclude(self, outcome: Finished | Exception) -> None:
        journal = self._journal
        if isinstance(outcome, Finished):
            self.record.stats.is_finished, self.record.stats.usage = True, outcome.usage
            journal.write(outcome)
            await self._keep()
        elif not (isinstance(outcome, ServiceError) and outcome.code == "unavailable"):
            await self.fail(outcome)
        elif outcome.worker_name:  # Otherwise it has only waited, and will again.
            journal.note_failed_run()
            await (self._keep() if journal.failed_runs < MAX_FAILED_RUNS else self.fail(outcome))

    async def _keep(self) -> bool:
        """Returns whether this run may go on."""
        self._has_news.clear()
        step, response_id = self._journal.step(self._runner), self._journal.order.response_id
        try:
            is_kept = await self._store.append(response_id, step)
        except StoreFullError as error:
            if entries := await self._store.journal(response_id):  # Back to what was kept.
                self._journal = Journal.read(entries)
                await self.fail(error)
            return False
        if is_kept and step.output:
            self.has_ended = True
            self._count_tokens()
        self._on_step()
        return is_kept

    def _count_tokens(self) -> None:
        """Of the whole answer, whichever coordinators wrote it."""
        record, written = self.record, self._journal.written
        if usage := record.stats.usage:
            record.prompt_tokens = usage.prompt_tokens
            record.completion_tokens = usage.completion_tokens
        elif written:
            counted = written.opening.started.prompt_tokens
            record.prompt_tokens = counted or estimate_prompt_tokens(self._journal.parsed.jobs[0])
            record.completion_tokens = sum(token.tokens for token in written.tokens)
        if written:
            record.workers.setdefault(written.opening.worker_name)

    def _note_placement(self, worker_name: str | None) -> None:
        if worker_name is not None:
            self.record.workers[worker_name] = None
            self._has_worker.set()

    def _note_opening(self, opening: Opening) -> None:
        self._journal.open(opening)
        self._has_news.set()

    def _hear(self, event: Event | ServiceError) -> None:
        if self._outcome:
            return
        if isinstance(event, Token):
            try:
                self._journal.add(event)
            except Exception as error:  # A worker's link calls this.
                self._outcome = error
        elif isinstance(event, Finished | ServiceError):
            self._outcome = event
        self._has_news.set()
        self._has_worker.set()
