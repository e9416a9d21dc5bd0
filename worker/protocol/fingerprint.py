"""What is known of a model, and whether two such descriptions can be of the same one.

Facts can only prove that two models differ, so one that either side lacks counts for nothing.
Each comparison leaves room for what quantizing and converting a model change.
"""

import functools
import math
import re
import struct
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import astuple

Name = Annotated[str, Meta(max_length=256)]
Count = Annotated[int, Meta(ge=0, le=2**53)]

MIN_COSINE = 0.9  # MiniLM has 0.96 or more with its quantizations, and 0.74 with a sibling.
_COMPARED_IDS = 6  # The last ones, as converters disagree about a space before the first word.
_PACKAGING = re.compile(
    r"[-_.:@](gguf|awq|gptq|bnb|ud|mlx|exl\d|onnx|qat|quantized|unsloth|autoround|main|i?q\d"
    r"|aqlm|hqq|marlin|smoothquant|torchao|bitsandbytes|gptqmodel|sharded|safetensors"
    r"|(b|n|nv|mx)?fp?(4|6|8|16|32)|int\d|\d+-?bits?|\d([._]\d+)?bpw|w\da(fp)?\d+)(?![a-z0-9]).*"
    r"|[-_]hf(?![a-z0-9])"  # A fine-tune's name often goes on after this one.
)


class Fingerprint(Struct, frozen=True, omit_defaults=True):
    """One model on one server, or as its files describe it. An empty value is unknown."""

    hub_name: Name = ""  # The repository of its weights. Never a file's name or a label.
    architecture: Name = ""  # As GGUF files name it.
    parameters: Count = 0
    width: Count = 0  # Of its hidden state.
    layers: Count = 0
    vocabulary_size: Count = 0
    sample_ids: Annotated[tuple[int, ...], Meta(max_length=256)] = ()  # Of a fixed text.
    end_ids: Annotated[tuple[int, ...], Meta(max_length=256)] = ()  # Any of them may end a turn.
    end_tokens: Annotated[tuple[Name, ...], Meta(max_length=256)] = ()  # The same, as text.
    vector: Annotated[bytes, Meta(max_length=2**18)] = b""  # Of a fixed text, in float32.

    def completed_by(self, other: "Fingerprint") -> "Fingerprint":
        """These facts, and the other's where these are unknown."""
        pairs = zip(astuple(self), astuple(other), strict=True)
        return Fingerprint(*(ours or theirs for ours, theirs in pairs))


class Contradiction(NamedTuple):
    """The same facts of each side, in words that can follow "has"."""

    first: str
    second: str


@functools.lru_cache(maxsize=1024)  # A queue asks again for each job that waits.
def contradiction(first: Fingerprint, second: Fingerprint) -> Contradiction | None:
    """What shows that these are two models. None if they may be one."""
    differences = []
    for name, (may_be_same, describe) in _FACTS.items():
        one, other = getattr(first, name), getattr(second, name)
        if one and other and one != other and not may_be_same(one, other):
            differences.append((describe(one), describe(other)))
    if not differences:
        return None
    ones, others = zip(*differences[:2], strict=True)
    return Contradiction(" and ".join(ones), " and ".join(others))


def is_same_repository(one: str, other: str) -> bool:
    """Whoever repackages a model puts its format after its name, and may put its maker before."""
    shorter, longer = sorted((_name_words(one), _name_words(other)), key=len)
    extra = len(longer) - len(shorter)
    makers = {"meta", *shorter[:1]}
    for name in (one, other):
        makers.update(_words(name.rpartition("/")[0]))
    return longer[extra:] == shorter and makers.issuperset(longer[:extra])


def _name_words(hub_name: str) -> list[str]:
    return _words(_PACKAGING.sub("", hub_name.rpartition("/")[2].lower()))


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+", text.lower())


def _within(factor: float) -> Callable[[int, int], bool]:
    return lambda one, other: max(one, other) <= factor * min(one, other)


def _overlap(one: tuple[object, ...], other: tuple[object, ...]) -> bool:
    return not set(one).isdisjoint(other)


def _floats(vector: bytes) -> tuple[float, ...]:
    return struct.unpack_from(f"<{len(vector) // 4}f", vector)


def _point_alike(one: bytes, other: bytes) -> bool:
    if len(one) != len(other):
        return False
    a, b = _floats(one), _floats(other)
    product = sum(x * y for x, y in zip(a, b, strict=True))
    return product >= MIN_COSINE * math.hypot(*a) * math.hypot(*b)


def _describe_vector(vector: bytes) -> str:
    numbers = _floats(vector)
    start = ", ".join(f"{number:.3f}" for number in numbers[:3])
    return f"a sample vector of {len(numbers)} numbers ({start}, ...)"


# For each fact: whether two unequal values may be of one model, and a value in words.
_FACTS: dict[str, tuple[Callable[[Any, Any], bool], Callable[[Any], str]]] = {
    "hub_name": (is_same_repository, "the weights of {}".format),
    # A file may or may not hold an image encoder, or a second copy of the embeddings.
    "parameters": (_within(1.75), lambda count: f"{count / 1e9:.3g}B parameters"),
    "width": (_within(1), "a hidden size of {}".format),
    "layers": (_within(1.1), "{} layers".format),  # Some files count a draft layer.
    "architecture": (
        lambda a, b: a.replace("-", "") == b.replace("-", ""),
        "the architecture {}".format,
    ),
    "vocabulary_size": (_within(1.1), "a vocabulary of {} tokens".format),  # Files pad it.
    "sample_ids": (
        lambda a, b: a[-_COMPARED_IDS:] == b[-_COMPARED_IDS:],
        lambda ids: f"a tokenizer that ends a sample text with {list(ids[-_COMPARED_IDS:])}",
    ),
    "end_tokens": (_overlap, lambda tokens: f"the end token {tokens[0]}"),
    "end_ids": (_overlap, lambda ids: f"the end token {ids[0]}"),
    "vector": (_point_alike, _describe_vector),
}
