"""`OUTPUT.origin`: what an output was made from, so that a resume cannot mix two runs."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from worker.clients.storage import beside, replace
from worker.runtime.exits import ConfigError
from worker.runtime.inputs import read_all

VERSION = 1
_CHANGES_SHOWN = 3


class _Stored(Struct):
    version: int
    made_from: dict[str, Any] = {}


class Origin:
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
        stored = read_all(self._path, _Stored)
        if len(stored) != 1 or stored[0].version != VERSION:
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
        replace(self._path, [msgspec.json.encode(_Stored(VERSION, self._made_from)), b"\n"])
