"""Writes files so that a crash leaves the old content or the new, and a fault names its file."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from worker.runtime.exits import ConfigError, ExitError


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's complaints into an ExitError."""
    try:
        yield
    except OSError as error:
        raise ExitError(f"Cannot write {path}: {error.strerror or error}") from None


def prepare(path: Path, *inputs: Path | None) -> None:
    """Create the folder, and find out before any work whether `path` is a place for results."""
    with writing(path):
        if path.exists() and not path.is_file():
            raise ConfigError(f"{path} must be a file, not a folder or a device.")
        for source in inputs:
            if source and source.exists() and path.exists() and path.samefile(source):
                raise ConfigError(f"{path} is an input too. Write the results to another file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(path.parent, os.W_OK):
            raise ExitError(f"Cannot write {path}: its folder is read-only")


def replace(path: Path, blocks: Iterable[bytes]) -> None:
    target = path.resolve()  # A link stays a link.
    draft = beside(target, ".partial")
    with writing(path):
        try:
            with draft.open("wb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                file.writelines(blocks)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
