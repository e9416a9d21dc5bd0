"""Golden files: the answers that a model should give, and how close another answer comes."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from worker.runtime.exits import ConfigError
from worker.runtime.inputs import read_all

DEFAULT_THRESHOLD = 0.97
DEFAULT_MAX_TOKENS = 4096


class Case(NamedTuple):
    prompt: str  # Exactly the user message to send.
    answer: str
    max_tokens: int  # 0 is all that the context leaves.


class GoldenEntry(Struct, kw_only=True):
    """As stored. Files from other tools have only `output_prompt`, with the answer first."""

    prompt: str | None = None
    output_prompt: Annotated[list[str], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=0)] = DEFAULT_MAX_TOKENS

    def case(self, prompt: str) -> Case:
        return Case(prompt, self.output_prompt[0], self.max_tokens)


def similarity(a: str, b: str) -> float:
    """Jaccard similarity of the words, with repeats counted. Two empty texts score 1."""
    words_a, words_b = Counter(a.split()), Counter(b.split())
    union = (words_a | words_b).total()
    return (words_a & words_b).total() / union if union else 1.0


def read_entries(path: Path) -> list[GoldenEntry]:
    """Raises ConfigError if the file is missing, broken or empty."""
    entries = read_all(path, GoldenEntry)
    if not entries:
        raise ConfigError(f"{path} holds no golden answers.")
    return entries


def read_recorded(path: Path) -> list[Case]:
    """The cases of a file that also holds its prompts. Raises ConfigError."""
    cases = []
    for number, entry in enumerate(read_entries(path), 1):
        if entry.prompt is None:
            raise ConfigError(
                f"{path}: entry {number} has no prompt. "
                "Make a golden file with prompts: python -m worker verify --record"
            )
        cases.append(entry.case(entry.prompt))
    return cases


def encode(cases: Iterable[Case]) -> bytes:
    entries = [
        GoldenEntry(prompt=case.prompt, output_prompt=[case.answer], max_tokens=case.max_tokens)
        for case in cases
    ]
    return msgspec.json.format(msgspec.json.encode(entries)) + b"\n"
