"""API keys, and the rules that come with each."""

import hashlib
import re
from typing import Generic, Literal, NamedTuple, TypeVar

MIN_PUBLIC_LENGTH = 16  # Of a key, where other machines can try to guess it.


class KeyRules(NamedTuple):
    """What the holder of a client key may do. The name stands for the key in logs and metrics."""

    name: str
    priority: Literal["low", "normal", "high"] = "normal"
    max_running: int | None = None
    models: frozenset[str] | None = None  # None allows all.
    is_admin: bool = False
    cache_scope: str = ""  # Keys with the same scope may share the servers' prefix caches.
    tokens_per_day: int | None = None

    def allows(self, model: str) -> bool:
        return _is_among(model, self.models)

    def cache_salt(self, clients_own: str | None) -> str | None:
        """A client's own salt divides its key's cache further, and never reaches another's."""
        if not (self.cache_scope or clients_own):
            return None
        return digest(repr((self.cache_scope, clients_own or "")))[:32]


class WorkerKey(NamedTuple):
    """What the holder of a worker key may offer."""

    name: str
    is_bound: bool = False  # To workers of that name, and of the names under it.
    models: frozenset[str] | None = None  # None allows all.


ANONYMOUS = KeyRules("anonymous")

RulesT = TypeVar("RulesT", KeyRules, WorkerKey)


class Keys(Generic[RulesT]):
    """The keys that are valid now. Everyone is admitted, but only until there has been a key."""

    def __init__(self, without_key: RulesT, min_length: int = 0) -> None:
        self.by_digest: dict[str, RulesT] = {}
        self.is_open = True
        self._without_key: RulesT = without_key
        self._min_length = min_length

    def replace(self, by_digest: dict[str, RulesT]) -> None:
        self.by_digest = by_digest
        if by_digest:
            self.is_open = False

    def admit(self, key: str) -> RulesT | None:
        """Only digests are compared, so the time that it takes says nothing about a key."""
        if self.is_open:
            return self._without_key
        # A key given as `sha256` shows its length only now.
        if len(key.strip()) < self._min_length:
            return None
        return self.by_digest.get(digest(key))


class WorkerKeys(Keys[WorkerKey]):
    def objection(self, key: WorkerKey, name: str, model: str) -> str | None:
        """Why a worker with this key may not go by this name, or offer this model."""
        owner = self._owner_of(name)
        if key.is_bound and owner != key.name:
            return "its key is bound to another name, so check WORKER_NAME and API_KEY"
        if owner and not key.is_bound:
            return "its name is bound to another key, so check WORKER_NAME and API_KEY"
        if not _is_among(model, key.models):
            return f"its key may not offer the model {model}"
        return None

    def _owner_of(self, worker_name: str) -> str | None:
        """The nearest bound name. `rack-2` is under `rack`, and `racket` is not."""
        owners = (
            key.name
            for key in self.by_digest.values()
            if key.is_bound
            and worker_name.startswith(key.name)
            and not worker_name.removeprefix(key.name)[:1].isalnum()
        )
        return max(owners, key=len, default=None)


def _is_among(model: str, allowed: frozenset[str] | None) -> bool:
    """As in Ollama, NAME also stands for NAME:latest."""
    return allowed is None or model in allowed or model.removesuffix(":latest") in allowed


def digest(key: str) -> str:
    return hashlib.sha256(key.strip().encode(errors="surrogateescape")).hexdigest()


def split_keys(listed: str) -> list[str]:
    """Of a list with commas or line breaks."""
    return [key.strip() for key in re.split(r"[,\n]", listed) if key.strip()]


def name_of_listed(hashed: str) -> str:
    """It comes from the key itself, so no edit of a list hands one key's history to another."""
    return f"unnamed:{hashed[:8]}"


def too_short(min_length: int) -> str:
    return (
        f"is short enough to guess. Where other machines can connect, a key needs {min_length} "
        "characters. Make one with: openssl rand -hex 24"
    )
