"""Finds the inputs of a batch that are too long to embed or rank, and names or cuts them.

Only a server's refusal shows its real limit: llama.cpp's is a batch size that it does not report.
"""

import bisect
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from worker.engine.failures import ServerError
from worker.protocol.job import EmbedJob, JobError, RerankJob
from worker.protocol.to_coordinator import Progress

Input = TypeVar("Input", bound=str | list[int])
Reply = TypeVar("Reply")


def too_long(param: str, why: str) -> JobError:
    return JobError("context_length_exceeded", f"{param} {why}", param)


def may_cut(job: EmbedJob | RerankJob) -> bool:
    """A worker with a longer context gets its chance first."""
    return job.truncate and not job.dispatch.may_decline


def ask_within_limit(
    ask: Callable[[list[Input]], Reply],
    inputs: Sequence[Input],
    params: Sequence[str],
    cuts: bool,
    progress: Progress,
) -> Generator[Progress, None, Reply]:
    """The reply to all inputs. `params` is what the client calls each."""
    inputs = list(inputs)
    try:
        return ask(inputs)
    except ServerError as error:
        if not error.is_about_length:
            raise
    # The longest go first, so that an error is quick.
    for place in sorted(range(len(inputs)), key=lambda place: -len(inputs[place])):
        if refusal := _refusal(ask, inputs[place]):
            start = _longest_start(ask, inputs[place]) if cuts else None
            if not start:
                words = refusal.words[:500]
                raise too_long(params[place], f"is too long for this model's server: {words}")
            inputs[place] = start
        yield progress
    return ask(inputs)


def _longest_start(ask: Callable[[list[Input]], object], whole: Input) -> Input:
    def start(length: int) -> Input:
        return whole[:length]  # type: ignore[return-value]

    lengths = range(1, len(whole))
    return start(bisect.bisect_left(lengths, True, key=lambda n: bool(_refusal(ask, start(n)))))


def _refusal(ask: Callable[[list[Input]], object], item: Input) -> ServerError | None:
    try:
        ask([item])
    except ServerError as error:
        if not error.is_about_length:
            raise
        return error
    return None
