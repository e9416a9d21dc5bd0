"""Remembers a probe's result, so that a restart does not provoke a new out-of-memory error."""

import hashlib
import os
from pathlib import Path
from typing import Literal

import msgspec
from loguru import logger

from worker.daemon.probe.search import Result


class _Entry(msgspec.Struct):
    format_version: Literal[1]
    result: Result


def path_for(identity: object) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    digest = hashlib.sha256(msgspec.json.encode(identity)).hexdigest()[:24]
    return home / "inference-worker" / f"probe-{digest}.json"


def load(path: Path) -> Result | None:
    try:
        result = msgspec.json.decode(path.read_bytes(), type=_Entry).result
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        logger.warning("Ignoring the probe cache {}: {}", path, error)
        return None
    return result if result.max_length > 1 and result.batch_size > 0 else None


def store(path: Path, result: Result) -> None:
    draft = path.with_suffix(f".{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(msgspec.json.encode(_Entry(1, result)))
        draft.replace(path)
    except OSError as error:
        logger.warning("Cannot cache the probe's result; check XDG_CACHE_HOME: {}", error)
