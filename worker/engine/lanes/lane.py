"""What the pipeline needs from a lane, and what the lanes have in common."""

import functools
import hashlib
from collections.abc import Collection, Iterable, Iterator
from time import monotonic
from typing import Protocol

from loguru import logger
from msgspec.structs import replace

from worker.engine.servers.server import Server
from worker.protocol.job import GenerateJob, Job, PromptStamp, Sampling, decline, invalid
from worker.protocol.to_coordinator import GeneratedText, Progress, Started, Token, Usage
from worker.text.output.answer import Answer
from worker.text.output.calls import CallCounts

_PROGRESS_SECONDS = 0.5
_UNSET = Sampling()
_SAMPLING_FIELDS = frozenset(Sampling.__struct_fields__)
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


class TextGeneration:
    """A Generation that streams the model's answer, whoever builds the prompt."""

    _id: str
    _job: GenerateJob
    _answer: Answer
    _progress_due = 0.0  # Each attempt reports at once, to show that the prompt killed no server.

    @property
    def tokens(self) -> int:
        return self._answer.tokens

    @property
    def is_done(self) -> bool:
        return self._answer.is_done

    @property
    def call_counts(self) -> CallCounts:
        return self._answer.call_counts

    @property
    def _wants_description(self) -> bool:
        return self._job.debug or (self._job.render_only and not self._job.is_count)

    def _is_progress_due(self) -> bool:
        if (now := monotonic()) < self._progress_due:
            return False
        self._progress_due = now + _PROGRESS_SECONDS
        return True

    def _result(self, text: str, prompt_tokens: int, cached_tokens: int | None) -> GeneratedText:
        answer, job = self._answer, self._job
        usage = Usage(prompt_tokens, answer.tokens, cached_tokens, answer.reasoning_tokens)
        stop = answer.stop if job.report_stop and answer.stop in job.stop else None
        return GeneratedText(
            self._id, text, answer.finish_reason or "length", usage=usage, stop=stop
        )


class WholeGeneration:
    """A Generation whose result comes whole or not at all, so any attempt may be repeated."""

    prompt = ""  # Nothing is said to anyone, so the safety server has nothing to judge.
    tokens = 0
    _result: GeneratedText | None = None

    @property
    def is_done(self) -> bool:
        return self._result is not None

    def instruct(self, instruction: str) -> None:
        raise invalid("input", "was refused by the safety server")

    def result(self) -> GeneratedText:
        assert self._result
        return self._result


def stamped(job: GenerateJob, facts: bytes, budget: int, local_time: str = "") -> PromptStamp:
    """Raises JobError if the answer began from a prompt with other facts."""
    digest = hashlib.sha256(facts).hexdigest()[:32]
    if (earlier := job.dispatch.prompt) and earlier.digest not in ("", digest):
        raise decline("messages", "give another prompt here than the answer began from")
    return PromptStamp(digest, budget, local_time)


def require_known_ids(param: str, ids: list[int], vocabulary_size: int) -> None:
    """Tokenizers skip an unknown id, and some servers crash on one. A size of 0 is unknown."""
    if ids and vocabulary_size and not 0 <= min(ids) <= max(ids) < vocabulary_size:
        raise invalid(param, f"has a token id outside this model's 0 to {vocabulary_size - 1}")


def honoured_sampling(job: GenerateJob, lacks: Iterable[tuple[str, Collection[str]]]) -> Sampling:
    """The job's sampling, given each server's kind and what it lacks. Raises JobError."""
    sampling = job.sampling
    if sampling.top_k:
        sampling = replace(sampling, top_k=min(sampling.top_k, _MAX_TOP_K))
    if sampling.is_greedy:
        # Greedy, said one way: any of these would turn TGI's sampling back on.
        sampling = replace(
            sampling, temperature=0.0, top_k=None, top_p=None, typical_p=None, min_p=None
        )
    effective = sampling.effective
    for kind, missing in lacks:
        for name in _SAMPLING_FIELDS.intersection(missing):
            if name in effective:
                if not job.best_effort:
                    raise decline(name, f"is not supported by this {kind} server")
                _warn_once(f"Leaving out {name}, which {kind} servers do not take")
            sampling = replace(sampling, **{name: getattr(_UNSET, name)})
    return sampling
