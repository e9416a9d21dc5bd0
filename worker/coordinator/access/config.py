"""COORDINATOR_CONFIG_FILE: named keys and declared models. No message here may show a key."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field, StringConstraints, ValidationError

from worker.coordinator.access.keys import KeyRules, digest
from worker.runtime.exits import ConfigError
from worker.runtime.inputs import read_lines

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_KEY_NAME = re.compile(r"[\w.@ -]{1,64}")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_PLAIN_WORD = re.compile(r"[A-Za-z_-]{1,16}")  # Anything else may be a key in the wrong place.
_WORDING = {
    "extra_forbidden": "is not a known field",
    "model_type": "must be a table",
    "dict_type": "must be a table",
}


class TeamConfig(NamedTuple):
    """What the file says, with every alias resolved."""

    keys: dict[str, KeyRules] = {}  # By digest.
    models: frozenset[str] = frozenset()
    aliases: dict[str, str] = {}  # To the model's id.


class _Table(BaseModel, strict=True, extra="forbid"):
    pass


class _KeyTable(_Table):
    key: _Text | None = None
    sha256: _Text | None = None
    priority: Literal["low", "normal", "high"] = "normal"
    max_running: Annotated[int, Field(gt=0, lt=2**31)] | None = None
    models: list[_Text] | None = None
    admin: bool = False


class _ModelTable(_Table):
    aliases: list[_Text] = []


class _File(_Table):
    keys: dict[str, _KeyTable] = {}
    models: dict[str, _ModelTable] = {}


def read_config(path: Path, may_be_empty: bool = True) -> TeamConfig:
    """Raises ConfigError."""
    try:
        text = "".join(read_lines(path))
        if not (text.strip() or may_be_empty):
            raise ValueError(f"{path} is empty")
        file = _parse(text)
        aliases = _aliases(file.models)
        return TeamConfig(_keys(file.keys, aliases), frozenset(file.models), aliases)
    except (ConfigError, ValueError) as error:
        raise ConfigError(f"Bad setting. COORDINATOR_CONFIG_FILE: {error}") from None


def _parse(text: str) -> _File:
    try:
        tables = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        # Without the names that some messages quote from the file.
        problem = re.sub(r""" \(['"].*\)(?=.*\(at )| ['"].{2,}['"](?= \(at )""", "", str(error))
        raise ValueError(f"it is not valid TOML: {problem}") from None
    try:
        return _File.model_validate(tables)
    except ValidationError as error:
        first, *_ = error.errors()
        wording = _WORDING.get(first["type"], first["msg"].removeprefix("Input "))
        if len(first["loc"]) > 2 and isinstance(first["input"], dict):  # As in [models.llama3.1].
            wording += ". A name with a dot needs quotes"
        raise ValueError(f"{_place(tables, first['loc'])} {wording}") from None


def _place(tables: Any, path: tuple[int | str, ...]) -> str:
    """Such as `keys.alice.priority`."""
    steps: list[str] = []
    for step in path:
        tables = tables[step]
        is_table = isinstance(tables, dict) and (steps == ["models"] or _has_key(tables))
        steps.append(str(step) if is_table or isinstance(step, int) else _if_plain(step))
    return ".".join(steps)


def _has_key(table: dict[str, Any]) -> bool:
    return "key" in table or "sha256" in table


def _if_plain(word: str) -> str:
    return word if _PLAIN_WORD.fullmatch(word) else "(not shown)"


def _aliases(models: dict[str, _ModelTable]) -> dict[str, str]:
    aliases: dict[str, str] = {}
    for model, table in models.items():
        if not model or model != model.strip():
            raise ValueError(f"the model {model!r} needs an id, without space around it")
        for alias in set(table.aliases) - {model}:
            if alias in models or alias in aliases:
                raise ValueError(f"the name {alias!r} stands for two models")
            aliases[alias] = model
    return dict(sorted(aliases.items()))


def _keys(tables: dict[str, _KeyTable], aliases: dict[str, str]) -> dict[str, KeyRules]:
    keys: dict[str, KeyRules] = {}
    for number, (name, table) in enumerate(tables.items(), 1):
        place = f"keys.{_if_plain(name)}, which is key number {number},"
        if (table.key is None) == (table.sha256 is None):
            raise ValueError(f"{place} needs either `key` or `sha256`")
        if table.key and not table.key.isprintable():
            raise ValueError(f"{place} has an invisible character in its key")
        hashed = table.sha256.lower() if table.sha256 else digest(table.key or "")
        if hashed == digest(name):
            raise ValueError(f"key number {number} is its own name, which logs and metrics show")
        if not _KEY_NAME.fullmatch(name):
            raise ValueError(f"{place} needs a name of up to 64 letters, digits, spaces and ._@-")
        if not _SHA256.fullmatch(hashed) or hashed == digest(""):
            raise ValueError(f"keys.{name}.sha256 must be the 64 hex digits of a key's SHA-256")
        if hashed in keys:
            raise ValueError(f"keys.{name} has the same key as keys.{keys[hashed].name}")
        models = frozenset(aliases.get(model, model) for model in table.models or [])
        allowed = None if table.models is None else models
        keys[hashed] = KeyRules(name, table.priority, table.max_running, allowed, table.admin)
    return keys
