"""Where the start of a prompt is probably cached, judged by hashes and without its text."""

import zlib
from collections import OrderedDict
from collections.abc import Container, Hashable
from typing import Generic, TypeVar

from worker.protocol import codec
from worker.protocol.job import GenerateJob, Job

BLOCK_BYTES = 512
MAX_HASHED_CHARACTERS = 2**20
MAX_PREFIXES = 32_768  # In one index.
MAX_HOLDERS = 16  # Of one prefix. A prefix that so many hold counts as cached everywhere.
LONG_PROMPT_BYTES = 8192  # A hit on a shorter prompt saves less, in proportion.

HolderT = TypeVar("HolderT", bound=Hashable)


def prefixes_of(job: Job) -> list[int]:
    """Ever longer starts of the job's prompt, each as its length and its checksum in one number.

    The steps grow with the length, so 200 kB have about 40. A collision costs only a cache miss.
    """
    if not isinstance(job, GenerateJob):
        return []
    if job.prompt_ids is not None:
        data = codec.encode(job.prompt_ids[:MAX_HASHED_CHARACTERS])
    else:
        text = job.prompt or "\n".join([message.content for message in job.messages])
        tools = codec.encode(job.tools) if job.tools else b""
        data = tools + text[:MAX_HASHED_CHARACTERS].encode(errors="replace")
    view, prefixes, checksum, start = memoryview(data), [], 0, 0
    while (end := start + max(BLOCK_BYTES, start // 8)) <= len(data):
        checksum = zlib.crc32(view[start:end], checksum)
        prefixes.append(end << 32 | checksum)
        start = end
    return prefixes


def salted(prefixes: list[int], salt: str | None) -> list[int]:
    """The same prefixes, as a server that keeps a cache for each salt tells them apart."""
    if not salt:
        return prefixes
    mask = zlib.crc32(salt.encode())
    return [prefix ^ mask for prefix in prefixes]


class PrefixIndex(Generic[HolderT]):
    """Remembers which workers, or replicas, were lately sent each prefix."""

    def __init__(self) -> None:
        self._holders: OrderedDict[int, tuple[HolderT, ...]] = OrderedDict()

    def add(self, prefixes: list[int], holder: HolderT) -> None:
        for prefix in reversed(prefixes):  # So the longest is forgotten first.
            holders = self._holders.pop(prefix, ())
            if holder not in holders:
                holders = (*holders[1 - MAX_HOLDERS :], holder)
            self._holders[prefix] = holders
        while len(self._holders) > MAX_PREFIXES:
            self._holders.popitem(last=False)

    def lengths(
        self, prefixes: list[int], among: Container[HolderT]
    ) -> tuple[int, dict[HolderT, int]]:
        """The bytes of the prompt that count as cached everywhere, and who has more than that."""
        lengths: dict[HolderT, int] = {}
        common = 0
        for prefix in prefixes:
            holders = [holder for holder in self._holders.get(prefix, ()) if holder in among]
            if not holders:
                break
            lengths.update(dict.fromkeys(holders, prefix >> 32))
            if len(holders) == MAX_HOLDERS:
                common = prefix >> 32
        return common, {holder: size for holder, size in lengths.items() if size > common}

    def savings(self, prefixes: list[int], among: Container[HolderT]) -> dict[HolderT, float]:
        """What each holder's cache would save: 1 is all of a long prompt. Others save nothing."""
        common, lengths = self.lengths(prefixes, among)
        whole = max(prefixes[-1] >> 32 if prefixes else 0, LONG_PROMPT_BYTES)
        return {holder: (size - common) / whole for holder, size in lengths.items()}
