"""One job in, its frames out: a lane, safety, then attempts until the answer is whole.

An attempt that fails is judged by two questions.

- Did the answer advance? Then it goes on, however often that happens.
- If not, did the server die? Then the job is a suspect, and MAX_DEATHS of those stop it for good.
  If the server lives, the job has a few retries.
"""

import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

from loguru import logger

from worker.engine.failures import Clock, Kind, Retries, ServerError
from worker.engine.lane import Generation
from worker.engine.lane_choice import Lanes
from worker.engine.replicas import Replica, ReplicaPool
from worker.engine.safety import Safety
from worker.engine.server import Server
from worker.protocol.job import MAX_DEATHS, Job, JobError, invalid
from worker.protocol.to_coordinator import GeneratedText, Progress, SafePrompt, Started, Token
from worker.protocol.to_worker import SafetyParameters

Frames = Generator[Started | SafePrompt | Progress | Token | GeneratedText, None, None]


@dataclass
class JobStats:
    """What happened to one request, for its log line and the metrics."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    truncated: bool = False
    safety_label: str | None = None
    retries: int = 0
    continuations: int = 0
    deaths: int = 0  # Of servers, here and on other workers, since the answer last advanced.


class Pipeline:
    """Gets whole answers out of servers that may fail. Prompts and output are the lanes' job."""

    def __init__(self, lanes: Lanes, safety: Safety | None = None, clock: Clock = time) -> None:
        self._lanes = lanes
        self._safety = safety
        self._clock = clock

    def run(self, request_id: str, job: Job, stats: JobStats, can_move: bool = False) -> Frames:
        """Ends with GeneratedText, or raises JobError. Closing it aborts the generation.

        `can_move`: the coordinator would take the job elsewhere, and its count of deaths with it.
        """
        job.validate()
        lane, fits = self._lanes.choose(job)
        generation = lane.prepare(request_id, job)
        safe_prompt = self._make_safe(request_id, job, generation)
        started = generation.started()
        stats.prompt_tokens, stats.truncated = started.prompt_tokens, started.truncated
        yield started
        if safe_prompt:
            stats.safety_label = safe_prompt.safety_label
            yield safe_prompt
        resumed_tokens = generation.tokens
        attempts = _Attempts(generation, self._lanes.pool, fits, stats, can_move, self._clock)
        try:
            if not job.render_only:
                yield from attempts.run()
        finally:
            stats.completion_tokens = generation.tokens - resumed_tokens
        result = generation.result()
        if result.usage:  # Where the server renders the prompt, only it can count the tokens.
            stats.prompt_tokens = result.usage.prompt_tokens
        yield result

    def _make_safe(self, request_id: str, job: Job, generation: Generation) -> SafePrompt | None:
        level = self._safety.level(job.safety_level) if self._safety and not job.embedding else 0
        verdict = self._safety.judge(generation.prompt, level) if self._safety and level else None
        if verdict is None:
            return None
        if job.is_raw:  # A raw prompt has no place for an instruction.
            raise invalid("prompt", f"was refused by the safety server as {verdict.label}")
        generation.instruct(verdict.instruction)
        return SafePrompt(request_id, generation.prompt, SafetyParameters(level), *verdict)


class _Attempts:
    """One job's way over the replicas, and the blame for what fails on it."""

    def __init__(
        self,
        generation: Generation,
        pool: ReplicaPool,
        fits: Callable[[Server], bool],
        stats: JobStats,
        can_move: bool,
        clock: Clock,
    ) -> None:
        self._generation, self._pool, self._fits = generation, pool, fits
        self._stats, self._can_move, self._clock = stats, can_move, clock
        self._retries = Retries(clock)
        self._most_tokens = generation.tokens
        self._is_untouched = not generation.tokens  # No server has worked on it.
        self._has_backed_off = False
        self._failed_on: set[Replica] = set()
        # Replicas that failed it since it last advanced, with their outages until then. A server
        # can report an error first and die a moment later, so these stay under watch.
        self._may_have_killed: dict[Replica, int] = {}
        # Of the latest attempt:
        self._replica: Replica | None = None
        self._has_advanced = False

    def run(self) -> Iterator[Token | Progress]:
        while not self._generation.is_done:
            try:
                yield from self._attempt()
            except ServerError as error:
                self._clock.sleep(self._delay_after(error))

    def _attempt(self) -> Iterator[Token | Progress]:
        generation, pool = self._generation, self._pool
        self._replica, self._has_advanced = None, False
        self._count_deaths()
        with pool.lease(self._failed_on, self._fits, is_suspect=self._stats.deaths > 0) as lease:
            replica = lease.replica
            # Whatever failed before may have left it dead, or restarted it with another model.
            has_history = generation.tokens or self._failed_on or self._stats.deaths
            if has_history and not pool.confirm(replica):
                raise ServerError(Kind.UNREACHABLE, str(replica.problem))
            self._count_deaths()
            self._replica, outages = replica, replica.outages
            try:
                frames = generation.attempt(replica.server)
                for frame in frames:
                    # An echoed prompt, for one, comes from the worker and has no tokens.
                    if isinstance(frame, Progress) or frame.tokens:
                        lease.note_output()
                        yield frame
                        break
                    yield frame
                yield from frames
            except ServerError as error:
                self._note_failure(replica, outages, error)
                raise
            finally:
                self._note_progress()

    def _note_failure(self, replica: Replica, outages: int, error: ServerError) -> None:
        logger.warning("The generation server {} failed: {}", replica.server.url, error.summary)
        self._failed_on.add(replica)
        if error.may_be_death:
            self._may_have_killed[replica] = outages
            # Or the next suspect in line would be blamed for a server that was dead already.
            replica.is_trial_due |= self._stats.deaths > 0
        if error.kind in (Kind.OVERLOAD, Kind.OUT_OF_MEMORY) and not self._has_backed_off:
            self._has_backed_off = True  # Once, or one bad request would throttle all.
            replica.back_off()

    def _note_progress(self) -> None:
        if self._generation.tokens > self._most_tokens:
            self._most_tokens, self._has_advanced = self._generation.tokens, True
            self._stats.deaths = 0
            self._may_have_killed.clear()

    def _delay_after(self, error: ServerError) -> float:
        """Seconds until the next attempt. Raises JobError if there is to be none."""
        pool, replica = self._pool, self._replica
        if replica and self._has_advanced:
            pool.start_check(replica)
        elif replica:
            self._examine(replica, is_leaving=self._has_other_server())
            if error.kind is Kind.REFUSAL and replica.problem:  # It refuses everything.
                error = ServerError(Kind.FATAL, str(error))
        self._is_untouched &= error.kind in (Kind.UNREACHABLE, Kind.LOADING)
        if not pool.healthy and self._is_untouched:
            raise JobError("returned", str(error))
        if not pool.healthy and self._can_move:
            raise JobError("unavailable", f"the generation server failed: {error}")
        try:
            delay = self._retries.delay_after(error, self._has_advanced, self._has_other_server())
        except JobError:
            if replica:
                self._examine(replica, is_leaving=True)
            raise
        self._stats.continuations += self._has_advanced
        self._stats.retries += not self._has_advanced and bool(pool.healthy)
        return delay

    def _has_other_server(self) -> bool:
        others = (replica for replica in self._pool.healthy if replica not in self._failed_on)
        return any(self._fits(replica.server) for replica in others)

    def _examine(self, replica: Replica, is_leaving: bool) -> None:
        """Find out whether a replica that gave nothing is still alive. Raises JobError."""
        may_be_dead = replica in self._may_have_killed
        # A dead engine can pass its health route, and the job must not go on to kill the next.
        replica.is_trial_due |= may_be_dead and is_leaving
        if may_be_dead or replica.is_trial_due:
            self._pool.confirm(replica)
        self._count_deaths()

    def _count_deaths(self) -> None:
        """Raises JobError at MAX_DEATHS."""
        for replica, outages in list(self._may_have_killed.items()):
            if replica.outages > outages:
                del self._may_have_killed[replica]
                self._stats.deaths += 1
        if self._stats.deaths >= MAX_DEATHS:
            problem = f"the request was stopped, because {MAX_DEATHS} servers died under it"
            # A coordinator that does not count deaths would try anything but a refusal again.
            raise JobError("unavailable" if self._can_move else "invalid_request", problem)
