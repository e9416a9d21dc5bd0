"""One job in, its frames out: a lane, safety, then attempts until the answer is whole.

An attempt that fails is judged by two questions.

- Did the answer advance? Then it goes on, however often that happens.
- If not, did the server die? Then the job is a suspect, and MAX_DEATHS of those stop it for good.
  If the server lives, the job has a few retries.

The coordinator carries the count from worker to worker. It hears of each retry before the server
does, so that it has the count even if the link breaks.
"""

import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

from worker.engine.cache_ledger import CacheLedger, Trace
from worker.engine.failures import Clock, Kind, Retries, ServerError
from worker.engine.lane import Generation
from worker.engine.lane_choice import Lanes
from worker.engine.rendered.generation import RenderedGeneration
from worker.engine.replicas import Claim, Lease, Replica, ReplicaPool
from worker.engine.safety import Safety
from worker.protocol.job import MAX_DEATHS, Job, JobError, invalid
from worker.protocol.prefixes import prefixes_of, salted
from worker.protocol.to_coordinator import (
    GeneratedText,
    Progress,
    Retry,
    SafePrompt,
    Started,
    Token,
    Usage,
)
from worker.protocol.to_worker import SafetyParameters

Frames = Generator[Started | SafePrompt | Progress | Retry | Token | GeneratedText, None, None]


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
    furthest: int = 0  # The most tokens of any try, here and on other workers.


class Pipeline:
    """Gets whole answers out of servers that may fail. Prompts and output are the lanes' job."""

    def __init__(self, lanes: Lanes, safety: Safety | None = None, clock: Clock = time) -> None:
        self._lanes = lanes
        self._safety = safety
        self._clock = clock
        self._ledger = CacheLedger()

    def run(self, request_id: str, job: Job, stats: JobStats, can_move: bool = False) -> Frames:
        """Ends with GeneratedText, or raises JobError. Closing it aborts the generation.

        `can_move`: the coordinator would take the job elsewhere, and its count of deaths with it.
        Then a Retry that is ready needs the coordinator's answer before the next frame is taken.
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
        pool, resumed_tokens = self._lanes.pool, generation.tokens
        salt = job.dispatch.cache_salt if self._lanes.salts_cache else None
        claim = Claim(fits, salted(prefixes_of(job), salt) if len(pool.replicas) > 1 else [])
        hide_others_hits = self._cache_filter(job, generation)
        attempts = _Attempts(request_id, generation, pool, claim, stats, can_move, self._clock)
        try:
            if not job.render_only:
                yield from attempts.run()
        finally:
            stats.completion_tokens = generation.tokens - resumed_tokens
        result = generation.result()
        if result.usage:  # Where the server renders the prompt, only it can count the tokens.
            stats.prompt_tokens = result.usage.prompt_tokens
            result.usage = hide_others_hits(result.usage)
        yield result

    def _cache_filter(self, job: Job, generation: Generation) -> Callable[[Usage], Usage]:
        salt = job.dispatch.cache_salt
        dialects = [server.dialect for server in self._lanes.pool.servers]
        is_isolated = all(d.takes_cache_salt and not d.may_ignore_cache_salt for d in dialects)
        if not salt or is_isolated or job.embedding or job.render_only:
            return lambda usage: usage
        if isinstance(generation, RenderedGeneration):
            return self._ledger.watch(salt, Trace.of_ids(generation.prompt_ids))
        return self._ledger.watch(salt, Trace.of_conversation(job))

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
        request_id: str,
        generation: Generation,
        pool: ReplicaPool,
        claim: Claim,
        stats: JobStats,
        can_move: bool,
        clock: Clock,
    ) -> None:
        self._id, self._generation, self._pool, self._claim = request_id, generation, pool, claim
        self._stats, self._can_move, self._clock = stats, can_move, clock
        self._retries = Retries(clock)
        stats.furthest = max(stats.furthest, generation.tokens)
        self._has_advanced = False  # In the last attempt.
        self._is_untouched = not generation.tokens  # No server has worked on it.
        self._has_backed_off = False
        # On each replica, its last attempt that gave nothing and that may have killed the server.
        self._may_have_killed: dict[Replica, Lease] = {}

    def run(self) -> Iterator[Token | Progress | Retry]:
        is_retry = self._stats.deaths > 0
        if is_retry:
            yield from self._report(is_ready=False)
        while not self._generation.is_done:
            self._count_deaths()
            self._claim.is_resumed = self._generation.tokens > 0
            self._claim.is_suspect = self._stats.deaths > 0
            lease, self._has_advanced = None, False
            try:
                with self._pool.lease(self._claim) as lease:
                    self._count_deaths()  # One may have come to light while it waited.
                    if is_retry:
                        with self._pool.postpone(lease):
                            yield from self._report(is_ready=True)
                    yield from self._attempt(lease)
                is_retry = False
            except ServerError as error:
                if lease and not self._has_advanced:
                    error = self._examine(lease, error)
                delay, is_retry = self._delay_after(error, lease), True
                yield from self._report(is_ready=False)
                self._clock.sleep(delay)

    def _report(self, is_ready: bool) -> Iterator[Retry]:
        if self._can_move:
            yield Retry(self._id, self._stats.deaths, is_ready)

    def _attempt(self, lease: Lease) -> Iterator[Token | Progress]:
        try:
            frames = self._generation.attempt(lease.replica.server)
            for frame in frames:
                # An echoed prompt, for one, comes from the worker and has no tokens.
                self._has_advanced = isinstance(frame, Token) and frame.tokens > 0
                if self._has_advanced or isinstance(frame, Progress):
                    self._pool.note_output(lease)
                yield frame
                if self._has_advanced:
                    break
            yield from frames
        except ServerError as error:
            self._claim.failed_on.add(lease.replica)
            if error.kind in (Kind.OVERLOAD, Kind.OUT_OF_MEMORY) and not self._has_backed_off:
                self._has_backed_off = True  # Once, or one bad request would throttle all.
                lease.replica.back_off()
            raise
        finally:
            # Output that is held back may be thrown away, so it counts only at a new height.
            self._has_advanced |= self._generation.tokens > self._stats.furthest
            if self._has_advanced:
                self._stats.furthest, self._stats.deaths = self._generation.tokens, 0
                self._may_have_killed.clear()

    def _examine(self, lease: Lease, error: ServerError) -> ServerError:
        """After an attempt in vain: is the replica alive? Returns the error to act on."""
        replica = lease.replica
        if error.may_be_death:
            self._may_have_killed[replica] = lease
        self._check_for_death(replica, by_trial=self._claim.is_suspect or self._has_other_server())
        if error.kind is Kind.REFUSAL and replica.problem:  # It refuses everything.
            return ServerError(Kind.FATAL, str(error))
        return error

    def _delay_after(self, error: ServerError, lease: Lease | None) -> float:
        """Seconds until the next attempt. Raises JobError if there is to be none."""
        has_server, has_advanced = bool(self._pool.healthy), self._has_advanced
        self._is_untouched &= error.kind in (Kind.UNREACHABLE, Kind.LOADING)
        if not has_server:
            self._count_deaths()
            if self._is_untouched:
                raise JobError("returned", str(error))
            if self._can_move:
                raise JobError("unavailable", f"the generation server failed: {error}")
        try:
            delay = self._retries.delay_after(error, has_advanced, self._has_other_server())
        except JobError:
            if lease:
                self._check_for_death(lease.replica, by_trial=True)
            raise
        self._stats.continuations += has_advanced
        self._stats.retries += has_server and not has_advanced
        return delay

    def _has_other_server(self) -> bool:
        others = set(self._pool.healthy) - self._claim.failed_on
        return any(self._claim.fits(replica.server) for replica in others)

    def _check_for_death(self, replica: Replica, by_trial: bool) -> None:
        """A dead engine can pass its health route, so a job that moves on leaves by a trial.

        Or it could kill one server after another, and never be charged. Raises JobError.
        """
        may_be_dead = replica in self._may_have_killed
        replica.is_trial_due |= may_be_dead and by_trial
        if may_be_dead or replica.is_trial_due:
            self._pool.confirm(replica)
        self._count_deaths()

    def _count_deaths(self) -> None:
        """Raises JobError at MAX_DEATHS."""
        for replica, lease in list(self._may_have_killed.items()):
            if lease.saw_death:
                del self._may_have_killed[replica]
                self._stats.deaths += 1
                self._is_untouched &= not self._can_move  # A job that is returned loses its count.
        if self._stats.deaths >= MAX_DEATHS:
            problem = f"the request was stopped, because {MAX_DEATHS} servers died under it"
            # A coordinator that does not count deaths would try anything but a refusal again.
            raise JobError("unavailable" if self._can_move else "invalid_request", problem)
