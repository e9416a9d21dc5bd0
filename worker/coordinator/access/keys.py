"""API keys, and the rules that come with each."""

import hashlib
import re
from typing import Literal, NamedTuple

from pydantic import SecretStr


class KeyRules(NamedTuple):
    """What the holder of one key may do. The name stands for the key in logs and metrics."""

    name: str
    priority: Literal["low", "normal", "high"] = "normal"
    max_running: int | None = None
    models: frozenset[str] | None = None  # None allows all.
    is_admin: bool = False

    def allows(self, model: str) -> bool:
        return self.models is None or model in self.models


ANONYMOUS = KeyRules("anonymous")


class Keys:
    """The keys that are valid now. Without any, everyone is admitted."""

    def __init__(self, by_digest: dict[str, KeyRules]) -> None:
        self.by_digest = by_digest

    @property
    def is_open(self) -> bool:
        return not self.by_digest

    def admit(self, key: str) -> KeyRules | None:
        """Only digests are compared, so the time that it takes says nothing about a key."""
        return self.by_digest.get(digest(key)) if self.by_digest else ANONYMOUS


def digest(key: str) -> str:
    return hashlib.sha256(key.strip().encode(errors="surrogateescape")).hexdigest()


def unnamed_keys(listed: SecretStr | None) -> dict[str, KeyRules]:
    """Of a list with commas or line breaks. Each key is named after its place in the list."""
    parts = re.split(r"[,\n]", listed.get_secret_value()) if listed else []
    keys = filter(str.strip, parts)
    return {digest(key): KeyRules(f"unnamed:{place}") for place, key in enumerate(keys, 1)}
