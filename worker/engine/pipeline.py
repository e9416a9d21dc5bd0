"""One job in, its frames out: safety, then attempts on the replicas until the answer is whole."""

import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass

from loguru import logger

from worker.engine.failures import Clock, Kind, Retries, ServerError
from worker.engine.lane import Generation, Lane
from worker.engine.model.model import Model
from worker.engine.rendered import RenderedLane
from worker.engine.replicas import Replica, ReplicaPool
from worker.engine.safety import Safety
from worker.protocol.job import Job, JobError, invalid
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


class Pipeline:
    """Gets whole answers out of servers that may fail. Prompts and output are the lane's job."""

    def __init__(
        self, model: Model, pool: ReplicaPool, safety: Safety | None = None, clock: Clock = time
    ) -> None:
        self._lane: Lane = RenderedLane(model, pool)
        self._pool = pool
        self._safety = safety
        self._clock = clock

    def run(self, request_id: str, job: Job, stats: JobStats) -> Frames:
        """Ends with GeneratedText, or raises JobError. Closing it aborts the generation."""
        job.validate()
        generation = self._lane.prepare(request_id, job)
        safe_prompt = self._make_safe(request_id, job, generation)
        started = generation.started()
        stats.prompt_tokens, stats.truncated = started.prompt_tokens, started.truncated
        yield started
        if safe_prompt:
            stats.safety_label = safe_prompt.safety_label
            yield safe_prompt
        resumed_tokens = generation.tokens
        try:
            if not job.render_only:
                yield from self._generate(generation, stats)
        finally:
            stats.completion_tokens = generation.tokens - resumed_tokens
        yield generation.result()

    def _make_safe(self, request_id: str, job: Job, generation: Generation) -> SafePrompt | None:
        level = self._safety.level(job.safety_level) if self._safety else 0
        verdict = self._safety.judge(generation.prompt, level) if self._safety and level else None
        if verdict is None:
            return None
        if job.prompt is not None:  # A raw prompt has no place for an instruction.
            raise invalid("prompt", f"was refused by the safety server as {verdict.label}")
        generation.instruct(verdict.instruction)
        return SafePrompt(request_id, generation.prompt, SafetyParameters(level), *verdict)

    def _generate(self, generation: Generation, stats: JobStats) -> Iterator[Token | Progress]:
        pool, retries = self._pool, Retries(self._clock)
        failed_on: set[Replica] = set()
        is_untouched, has_backed_off = not generation.tokens, False
        while not generation.is_done:
            tokens_before = generation.tokens
            try:
                with pool.lease(avoid=failed_on) as replica:
                    try:
                        yield from generation.attempt(replica.server)
                    except ServerError as error:
                        url = replica.server.url
                        logger.warning("The generation server {} failed: {}", url, error.summary)
                        failed_on.add(replica)
                        if error.kind in (Kind.OVERLOAD, Kind.OUT_OF_MEMORY) and not has_backed_off:
                            has_backed_off = True  # Once, or one bad request would throttle all.
                            replica.back_off()
                        raise
            except ServerError as error:
                is_untouched &= error.kind in (Kind.UNREACHABLE, Kind.LOADING)
                if is_untouched and not pool.healthy:
                    raise JobError("returned", str(error)) from None
                made_progress = generation.tokens > tokens_before
                has_other_server = not failed_on.issuperset(pool.healthy)
                delay = retries.delay_after(error, made_progress, has_other_server)
                stats.continuations += made_progress
                stats.retries += not made_progress and bool(pool.healthy)
                self._clock.sleep(delay)
