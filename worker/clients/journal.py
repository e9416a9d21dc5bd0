"""A JSONL file of results that survives kill -9 at any moment.

A record is appended as one line, so only the last line can be torn. Reading skips such a line and
appending removes it. Any other damage is refused, and the file is left as it is.
"""

import codecs
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any, Generic, TypeVar

import filelock
import msgspec
from msgspec import Struct

from worker.clients.storage import beside, replace, writing
from worker.protocol import codec
from worker.runtime.exits import ConfigError, ExitError
from worker.runtime.inputs import read_all

T = TypeVar("T")

_ORIGIN_VERSION = 1
_CHANGES_SHOWN = 3
_START_OF_A_RECORD = re.compile(rb'(\{("[^\0\n]*)?)?\0*')  # A power cut can leave zeros.


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Keep other runs off `path`. The system drops the lock when its holder dies."""
    lock = filelock.FileLock(beside(path.resolve(), ".lock"), blocking=False)
    with writing(path):
        try:
            lock.acquire()
        except filelock.Timeout:
            raise ExitError(f"Another run is writing {path}. Let it end, or stop it.") from None
    try:
        yield
    finally:
        lock.release()


class Journal(Generic[T]):
    """The records of one file, to read and append to while holding `exclusive`."""

    def __init__(self, path: Path, shape: type[T]) -> None:
        self.path = path
        self._decoder = msgspec.json.Decoder(shape)
        self._file: FileIO | None = None
        self._intact_bytes: int | None = None

    def __iter__(self) -> Iterator[T]:
        """Raises ConfigError at a line that no run can have written."""
        return (record for record, _ in self._entries())

    def append(self, record: Any) -> None:
        # As ASCII, so that no reader's locale or idea of a line break can split it.
        data = json.dumps(msgspec.to_builtins(record)).encode() + b"\n"
        with writing(self.path):
            file = self._file or self._open()
            while data:
                data = data[file.write(data) :]

    def keep_only(self, is_wanted: Callable[[T], bool]) -> None:
        """Drop the other records, all or none. `is_wanted` sees each record once, in order."""
        self.close()
        if self.path.exists():
            replace(self.path, (line for record, line in self._entries() if is_wanted(record)))
        self._intact_bytes = None

    def mend(self) -> None:
        """Make the file exist and end with a whole line, even if nothing is to be appended."""
        with writing(self.path):
            self._file = self._file or self._open()

    def close(self) -> None:
        if file := self._file:
            self._file = self._intact_bytes = None
            with writing(self.path), file:
                os.fsync(file.fileno())

    def _open(self) -> FileIO:
        if self._intact_bytes is None:
            for _ in self:
                pass
        file = self._file = self.path.open("a+b", buffering=0)
        size = file.truncate(self._intact_bytes)
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            file.write(b"\n")
        return file

    def _entries(self) -> Iterator[tuple[T, bytes]]:
        intact_bytes = 0
        for number, line in enumerate(self._lines(), 1):
            if content := line.removeprefix(codecs.BOM_UTF8).strip():
                try:
                    record = codec.decode(content, self._decoder)
                except ValueError as error:
                    if _is_torn(line):
                        break
                    raise ConfigError(
                        f"Cannot resume from {self.path}: line {number} is not a result of this "
                        f"command as UTF-8 JSONL ({error}). Mend the file, or write to another."
                    ) from None
                yield record, content + b"\n"
            intact_bytes += len(line)
        self._intact_bytes = intact_bytes

    def _lines(self) -> Iterator[bytes]:
        try:
            with self.path.open("rb") as file:
                yield from file
        except FileNotFoundError:
            return
        except OSError as error:
            raise ConfigError(f"Cannot read {self.path}: {error.strerror}") from None


def _is_torn(line: bytes) -> bool:
    if not _START_OF_A_RECORD.fullmatch(line):
        return False
    try:
        json.JSONDecoder().raw_decode(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return True
    return line.endswith(b"\0")  # Otherwise a whole object is someone's data.


class _StoredOrigin(Struct):
    version: int
    made_from: dict[str, Any] = {}


class Origin:
    """`OUTPUT.origin`: what a journal was made from, so that a resume cannot mix two runs."""

    def __init__(self, output: Path, made_from: dict[str, Any]) -> None:
        """The keys name things for the user, such as "--model". They never change meaning."""
        self._output = output
        self._path = beside(output, ".origin")
        self._made_from = made_from

    @property
    def is_stored(self) -> bool:
        return self._path.exists()

    def changes(self) -> list[str]:
        """An output without the file, such as another program's, is taken on trust."""
        if not self.is_stored:
            return []
        stored = read_all(self._path, _StoredOrigin)
        if len(stored) != 1 or stored[0].version != _ORIGIN_VERSION:
            raise ConfigError(
                f"{self._path} is damaged or from a newer release. Delete it to resume unchecked."
            )
        before = stored[0].made_from
        return [name for name, now in self._made_from.items() if before.get(name, now) != now]

    def refuse_changes(self) -> None:
        if changes := self.changes()[:_CHANGES_SHOWN]:
            raise ConfigError(
                f"Cannot resume {self._output}: {' and '.join(changes)} changed since it was "
                f"begun. Write to another file or, if its rows still apply, delete {self._path}."
            )

    def store(self) -> None:
        replace(
            self._path,
            [msgspec.json.encode(_StoredOrigin(_ORIGIN_VERSION, self._made_from)), b"\n"],
        )
