"""Remembers a probe's result, so that a restart does not provoke a new out-of-memory error."""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Literal

import msgspec
from loguru import logger

from worker.daemon.probe.search import Result
from worker.runtime import inputs
from worker.runtime.exits import ConfigError


class _Entry(msgspec.Struct):
    format_version: Literal[1]
    result: Result


def path_for(identity: object) -> Path:
    home = Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"))
    digest = hashlib.sha256(msgspec.json.encode(identity)).hexdigest()[:24]
    return home / "inference-worker" / f"probe-{digest}.json"


def load(path: Path) -> Result | None:
    if not os.path.exists(path):
        return None
    try:
        results = [entry.result for entry in inputs.read_all(path, _Entry)]
    except ConfigError as error:
        logger.warning("Ignoring the probe cache: {}", error)
        return None
    return next((result for result in results if result.is_usable), None)


def store(path: Path, result: Result) -> None:
    draft = path.with_suffix(f".{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(msgspec.json.encode(_Entry(1, result)))
        draft.replace(path)
    except OSError as error:
        logger.warning("Cannot cache the probe's result; check XDG_CACHE_HOME: {}", error)
        with contextlib.suppress(OSError):
            draft.unlink()
