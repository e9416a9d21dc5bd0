"""JSON whose long arrays are made only as they are written, one item at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar, cast

import msgspec

T = TypeVar("T")

_FEW_ITEMS = 4
_GAP = b"\0"  # JSON never holds this byte, as strings escape it.


class _LazyArray(Generic[T]):
    def __init__(self, make: Callable[[], Iterable[T]], count: int) -> None:
        self._make = make
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[T]:
        return iter(self._make())

    def pieces(self) -> Iterator[bytes]:
        yield b"["
        for index, item in enumerate(self):
            if index:
                yield b","
            yield encode(item)
        yield b"]"


def array(make: Callable[[], Iterable[T]], count: int) -> list[T]:
    """For a list in a response. A long one can only be counted, iterated and encoded here."""
    if count <= _FEW_ITEMS:
        return list(make())
    return cast(list[T], _LazyArray(make, count))


def joined(arrays: Sequence[list[T]]) -> list[T]:
    return array(lambda: itertools.chain.from_iterable(arrays), sum(map(len, arrays)))


def pieces(value: object) -> Iterator[bytes]:
    """The value's JSON, in pieces of any size. Only its lazy arrays outlive this call."""
    arrays: list[_LazyArray[object]] = []

    def leave_gap(lazy: _LazyArray[object]) -> msgspec.Raw:
        arrays.append(lazy)
        return msgspec.Raw(_GAP)

    first, *rest = msgspec.json.encode(value, enc_hook=leave_gap).split(_GAP)
    filled = (
        itertools.chain(lazy.pieces(), [after]) for lazy, after in zip(arrays, rest, strict=True)
    )
    return itertools.chain([first], itertools.chain.from_iterable(filled))


encode = msgspec.json.Encoder(enc_hook=lambda lazy: msgspec.Raw(b"".join(lazy.pieces()))).encode
