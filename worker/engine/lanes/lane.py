"""What the pipeline needs from a lane: one way to put a job to a server and read the answer."""

import functools
from collections.abc import Iterator
from typing import Protocol

from loguru import logger
from msgspec.structs import replace

from worker.engine.dialects.dialect import Dialect
from worker.engine.servers.server import Server
from worker.protocol.job import GenerateJob, Job, Sampling, decline
from worker.protocol.to_coordinator import GeneratedText, Progress, Started, Token

_UNSET = Sampling()
_MAX_TOP_K = 2**31 - 1
_warn_once = functools.cache(logger.warning)


class Generation(Protocol):
    """One job's answer in the making. It outlives any one attempt, and any one server."""

    @property
    def prompt(self) -> str:
        """The text that the safety server judges."""

    @property
    def tokens(self) -> int:
        """The answer's tokens so far, held back or not. The next attempt may throw some away."""

    @property
    def is_done(self) -> bool: ...

    def instruct(self, instruction: str) -> None:
        """Add the safety server's instruction to the prompt, before `started`."""

    def started(self) -> Started: ...

    def attempt(self, server: Server) -> Iterator[Token | Progress]:
        """Get more of the answer. Raises ServerError or JobError.

        Progress comes about twice a second while the server is at work and nothing can be sent.
        """

    def result(self) -> GeneratedText: ...


class Lane(Protocol):
    def lacks(self, server: Server) -> dict[str, str]:
        """The features that this lane cannot offer on that server, each with why: "is not ...".

        The pipeline declines a job that needs one, unless the job is best-effort. It asks for
        every job, so this does no I/O.
        """

    def prepare(self, request_id: str, job: Job) -> Generation:
        """Raises JobError if the job cannot be done. Nothing is generated yet."""


def honoured_sampling(job: GenerateJob, dialects: list[Dialect]) -> Sampling:
    """The job's sampling, as all of these servers take it. Raises JobError."""
    sampling = job.sampling
    if sampling.top_k:
        sampling = replace(sampling, top_k=min(sampling.top_k, _MAX_TOP_K))
    if sampling.is_greedy:
        # Greedy, said one way: any of these would turn TGI's sampling back on.
        sampling = replace(
            sampling, temperature=0.0, top_k=None, top_p=None, typical_p=None, min_p=None
        )
    effective = sampling.effective
    for dialect in dialects:
        for name in dialect.lacks.intersection(Sampling.__struct_fields__):
            if name in effective:
                if not job.best_effort:
                    raise decline(name, f"is not supported by this {dialect.name} server")
                _warn_once(f"Leaving out {name}, which {dialect.name} servers do not take")
            sampling = replace(sampling, **{name: getattr(_UNSET, name)})
    return sampling
