"""COORDINATOR_CONFIG_FILE: named keys and declared models. No message here may show a key."""

import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import AfterValidator, BaseModel, Field, StringConstraints, ValidationError

from worker.coordinator.access.keys import KeyRules, WorkerKey, digest, too_short
from worker.runtime.exits import ConfigError
from worker.runtime.inputs import read_lines


def _visible(name: str) -> str:
    if not name.isprintable():
        raise ValueError("has an invisible character")
    return name


_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Name = Annotated[_Text, AfterValidator(_visible)]
_NAMES = {
    "keys": (re.compile(r"[\w.@ -]{1,64}"), "letters, digits, spaces and ._@-"),
    "workers": (re.compile(r"[\w.@-]{1,64}"), "letters, digits and ._@-"),
}
_SHA256 = re.compile(r"[0-9a-f]{64}")
_PLAIN_WORD = re.compile(r"[A-Za-z_-]{1,16}")  # Anything else may be a key in the wrong place.
_PASTED_CATEGORIES = ("Zs", "Cf", "Pi", "Pf", "Sk")  # Spaces, invisibles, quotes and backticks.
_WORDING = {
    "extra_forbidden": "is not a known field",
    "model_type": "must be a table",
    "dict_type": "must be a table",
    "string_too_short": "must not be empty",
}


class TeamConfig(NamedTuple):
    """What the file says, with every alias resolved."""

    keys: dict[str, KeyRules] = {}  # By digest.
    workers: dict[str, WorkerKey] = {}  # By digest.
    models: frozenset[str] = frozenset()
    aliases: dict[str, str] = {}  # To the model's id.
    served_as: dict[str, str] = {}  # From workers' names for it, to the model's id.
    fallbacks: dict[str, tuple[str, ...]] = {}  # Ids, in order.

    def __bool__(self) -> bool:
        return bool(self.keys or self.workers or self.models)


class _Table(BaseModel, strict=True, extra="forbid"):
    pass


class _SecretTable(_Table):
    key: _Text | None = None
    sha256: _Text | None = None
    models: list[_Name] | None = None

    def model_ids(self, aliases: dict[str, str]) -> frozenset[str] | None:
        if self.models is None:
            return None
        return frozenset(aliases.get(model, model) for model in self.models)


class _KeyTable(_SecretTable):
    priority: Literal["low", "normal", "high"] = "normal"
    max_running: Annotated[int, Field(gt=0, lt=2**31)] | None = None
    tokens_per_day: Annotated[int, Field(gt=0)] | None = None
    admin: bool = False
    cache_group: _Name | None = None

    def rules(self, name: str, hashed: str, aliases: dict[str, str]) -> KeyRules:
        scope = f"group:{self.cache_group}" if self.cache_group else hashed
        models = self.model_ids(aliases)
        return KeyRules(
            name, self.priority, self.max_running, models, self.admin, scope, self.tokens_per_day
        )


class _ModelTable(_Table):
    aliases: list[_Name] = []
    served_as: list[_Name] = []
    fallbacks: list[_Name] = []


class _File(_Table):
    keys: dict[str, _KeyTable] = {}
    workers: dict[str, _SecretTable] = {}
    models: dict[str, _ModelTable] = {}


_SecretTableT = TypeVar("_SecretTableT", bound=_SecretTable)


def read_config(path: Path, min_key_length: int = 0) -> TeamConfig:
    """Raises ConfigError."""
    try:
        file = _parse("".join(read_lines(path)))
        ids = _ids_by_name(file.models)
        clients = _by_digest("keys", file.keys, min_key_length)
        workers = _by_digest("workers", file.workers, min_key_length)
    except (ConfigError, ValueError) as error:
        raise ConfigError(f"Bad setting. COORDINATOR_CONFIG_FILE: {error}") from None

    def resolve(name: str) -> str:
        return ids.get(name, name)

    return TeamConfig(
        {hashed: table.rules(name, hashed, ids) for hashed, (name, table) in clients.items()},
        {
            hashed: WorkerKey(name, is_bound=True, models=table.model_ids(ids))
            for hashed, (name, table) in workers.items()
        },
        frozenset(file.models),
        {name: id for name, id in ids.items() if name in file.models[id].aliases},
        {
            name: id
            for name, id in ids.items()
            if name in file.models[id].served_as or name not in file.models[id].aliases
        },
        {
            model: tuple(dict.fromkeys(id for id in map(resolve, table.fallbacks) if id != model))
            for model, table in file.models.items()
        },
    )


def _parse(text: str) -> _File:
    try:
        tables = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        # Without the names that some messages quote from the file.
        problem = re.sub(r""" \(['"].*\)(?=.*\(at )| ['"].{2,}['"](?= \(at )""", "", str(error))
        raise ValueError(f"it is not valid TOML: {problem}{_culprit(text, problem)}") from None
    try:
        return _File.model_validate(tables)
    except ValidationError as error:
        first, *_ = error.errors()
        wording = _WORDING.get(first["type"], re.sub("^(Input|Value error,) ", "", first["msg"]))
        if len(first["loc"]) > 2 and isinstance(first["input"], dict):  # As in [models.llama3.1].
            wording += ". A name with a dot needs quotes"
        raise ValueError(f"{_place(tables, first['loc'])} {wording}") from None


def _culprit(text: str, problem: str) -> str:
    """Names a character that came with pasting, such as a curly quote or a no-break space."""
    if place := re.search(r"at line (\d+), column (\d+)", problem):
        line, column = map(int, place.groups())
        for character in text.split("\n")[line - 1][column - 1 : column]:
            if character != " " and unicodedata.category(character) in _PASTED_CATEGORIES:
                return f", where it has a {unicodedata.name(character).lower()}"
    return ""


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


def _ids_by_name(models: dict[str, _ModelTable]) -> dict[str, str]:
    """Of the models' other names, whether clients or workers use them."""
    ids: dict[str, str] = {}
    for model, table in models.items():
        if not model or model != model.strip():
            raise ValueError(f"the model {model!r} needs an id, without space around it")
        if not model.isprintable():
            raise ValueError(f"the model {model!r} has an invisible character")
        for name in {*table.aliases, *table.served_as} - {model}:
            if name in models or name in ids:
                raise ValueError(f"the name {name!r} stands for two models")
            ids[name] = model
    for model, table in models.items():
        for name in (model, *table.served_as):  # As in Ollama, NAME also stands for NAME:latest.
            if (tagged := f"{name}:latest") not in models:
                ids.setdefault(tagged, model)
    return dict(sorted(ids.items()))


def _by_digest(
    section: str, tables: dict[str, _SecretTableT], min_length: int
) -> dict[str, tuple[str, _SecretTableT]]:
    """Each table with its name, by the digest of its key."""
    found: dict[str, tuple[str, _SecretTableT]] = {}
    pattern, allowed = _NAMES[section]
    for number, (name, table) in enumerate(tables.items(), 1):
        place = f"{section}.{_if_plain(name)}, which is key number {number},"
        if (table.key is None) == (table.sha256 is None):
            raise ValueError(f"{place} needs either `key` or `sha256`")
        if table.key and not table.key.isprintable():
            raise ValueError(f"{place} has an invisible character in its key")
        hashed = table.sha256.lower() if table.sha256 else digest(table.key or "")
        if hashed == digest(name):
            raise ValueError(f"key number {number} of [{section}] is its own name, which logs show")
        if not pattern.fullmatch(name):
            raise ValueError(f"{place} needs a name of up to 64 {allowed}")
        if table.key and len(table.key) < min_length:
            raise ValueError(f"{section}.{name}.key {too_short(min_length)}")
        if not _SHA256.fullmatch(hashed) or hashed == digest(""):
            raise ValueError(
                f"{section}.{name}.sha256 must be the 64 hex digits of a key's SHA-256"
            )
        if hashed in found:
            raise ValueError(f"{section}.{name} has the same key as {section}.{found[hashed][0]}")
        found[hashed] = name, table
    return found
