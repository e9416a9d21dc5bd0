"""One job in, its frames out: a lane, safety, and one attempt on a server.

An attempt that fails ends with one code and one cause. What follows is the coordinator's decision.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass

from msgspec.structs import replace

from worker.engine.attempt.cache_ledger import CacheLedger, Trace
from worker.engine.attempt.safety import Safety
from worker.engine.failures import Kind, ServerError, SilenceError
from worker.engine.lanes.choice import Lanes
from worker.engine.lanes.lane import Generation, TextGeneration
from worker.engine.lanes.rendered.generation import RenderedGeneration
from worker.engine.servers.pool import Claim, DeploymentPool, Lease
from worker.protocol.job import ErrorCode, GenerateJob, Job, invalid, takes_slot
from worker.protocol.prefixes import prefixes_of, salted
from worker.protocol.to_coordinator import (
    GeneratedText,
    Progress,
    SafePrompt,
    Started,
    Token,
    Usage,
)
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
    mended_calls: int = 0
    retried_calls: int = 0
    broken_calls: int = 0


@dataclass
class PreparedJob:
    """A valid job whose prompt is built. Each attempt goes on from what the last one left."""

    generation: Generation
    started: Started
    safe_prompt: SafePrompt | None
    claim: Claim
    pool: DeploymentPool
    stats: JobStats
    hide_others_hits: Callable[[Usage], Usage]

    def attempt(self) -> Frames:
        """Ends with GeneratedText, or raises JobError. Closing it aborts the generation."""
        generation, stats, earlier_tokens = self.generation, self.stats, self.generation.tokens
        if self.claim.dispatch.is_retry:
            stats.continuations += earlier_tokens > 0
            stats.retries += earlier_tokens == 0
        lease, has_advanced = None, False
        try:
            if not generation.is_done:
                with self.pool.lease(self.claim) as lease:
                    while not generation.is_done:  # Some answers take several requests.
                        frames = generation.attempt(lease.deployment.server)
                        for frame in frames:
                            # An echoed prompt, for one, comes from the worker and has no tokens.
                            has_advanced |= isinstance(frame, Token) and frame.tokens > 0
                            is_held_back = isinstance(frame, Progress) and not frame.is_reading
                            lease.has_output |= has_advanced or is_held_back
                            yield frame
                            if has_advanced:
                                yield from frames
        except ServerError as error:
            code = self._judge(error, lease, has_advanced and self.started.can_continue)
            raise error.as_job_error(code) from None
        finally:
            stats.completion_tokens += max(0, generation.tokens - earlier_tokens)
            if isinstance(generation, TextGeneration):
                calls = generation.call_counts
                stats.mended_calls, stats.retried_calls = calls.mended, calls.retried
                stats.broken_calls = calls.broken
        yield self.result()

    def result(self) -> GeneratedText:
        result = self.generation.result()
        if result.usage:  # Where the server renders the prompt, only it can count the tokens.
            self.stats.prompt_tokens = result.usage.prompt_tokens
            result.usage = self.hide_others_hits(result.usage)
        return result

    def _judge(self, error: ServerError, lease: Lease | None, has_advanced: bool) -> ErrorCode:
        """Finds out whether the server is still alive, where the next try depends on that."""
        if lease is None or (error.kind is Kind.UNREACHABLE and not lease.has_output):
            return "returned"
        deployment = lease.deployment
        if error.may_be_death or error.kind is Kind.LOADING or deployment.is_trial_due:
            self.pool.confirm(deployment, by_trial=error.may_be_death and not has_advanced)
        if lease.saw_outage:
            if error.may_be_death:
                return "server_died"
            return "returned" if error.kind is Kind.LOADING else "server_error"
        if error.kind is Kind.REFUSAL:
            return "context_length_exceeded" if error.is_about_length else "refused"
        retry = replace(self.claim.dispatch, is_retry=True)
        if isinstance(error, SilenceError) and not self.pool.untried(
            Claim(self.claim.fits, [], retry)
        ):
            return "silent"
        return "server_error"


class Pipeline:
    """Prompts and output are the lanes' job."""

    def __init__(self, lanes: Lanes, safety: Safety | None = None) -> None:
        self._lanes = lanes
        self._safety = safety
        self._ledger = CacheLedger()

    def run(self, request_id: str, job: Job, stats: JobStats) -> Frames:
        """Ends with GeneratedText, or raises JobError. Closing it aborts the generation."""
        prepared = self.prepare(request_id, job, stats)
        yield prepared.started
        if prepared.safe_prompt:
            yield prepared.safe_prompt
        if takes_slot(job):
            yield from prepared.attempt()
        else:
            yield prepared.result()

    def prepare(self, request_id: str, job: Job, stats: JobStats) -> PreparedJob:
        """Raises JobError."""
        job.validate()
        lane, fits = self._lanes.choose(job)
        if isinstance(job, GenerateJob):
            job = self._lanes.with_preset(job, lane)
        generation, pool = lane.prepare(request_id, job), self._lanes.pool
        if safe_prompt := self._make_safe(request_id, job, generation):
            stats.safety_label = safe_prompt.safety_label
        started = generation.started()
        stats.prompt_tokens, stats.truncated = started.prompt_tokens or 0, bool(started.truncated)
        salt = job.dispatch.cache_salt if self._lanes.salts_cache else None
        prefixes = salted(prefixes_of(job), salt) if len(pool.deployments) > 1 else []
        claim, cache_filter = Claim(fits, prefixes, job.dispatch), self._filter(job, generation)
        return PreparedJob(generation, started, safe_prompt, claim, pool, stats, cache_filter)

    def _filter(self, job: Job, generation: Generation) -> Callable[[Usage], Usage]:
        """For `cached_tokens`."""
        salt = job.dispatch.cache_salt
        dialects = [server.dialect for server in self._lanes.pool.servers]
        is_isolated = all(d.takes_cache_salt and not d.may_ignore_cache_salt for d in dialects)
        if not salt or is_isolated or not isinstance(job, GenerateJob) or job.render_only:
            return lambda usage: usage
        if isinstance(generation, RenderedGeneration):
            return self._ledger.watch(salt, Trace.of_ids(generation.prompt_ids))
        return self._ledger.watch(salt, Trace.of_conversation(job))

    def _make_safe(self, request_id: str, job: Job, generation: Generation) -> SafePrompt | None:
        if not (self._safety and isinstance(job, GenerateJob)):
            return None
        level = self._safety.level(job.safety_level)
        if not (level and (verdict := self._safety.judge(generation.prompt, level))):
            return None
        if job.is_raw:  # A raw prompt has no place for an instruction.
            raise invalid("prompt", f"was refused by the safety server as {verdict.label}")
        generation.instruct(verdict.instruction)
        return SafePrompt(request_id, generation.prompt, SafetyParameters(level), *verdict)
