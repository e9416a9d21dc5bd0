"""Who may connect."""

import hashlib
import hmac

from pydantic import SecretStr


class Keys:
    """A comma-separated set of keys. An empty set admits everyone."""

    def __init__(self, keys: SecretStr | None) -> None:
        listed = keys.get_secret_value().split(",") if keys else []
        self._digests = [_digest(key) for key in listed if key.strip()]

    @property
    def is_open(self) -> bool:
        return not self._digests

    def admit(self, key: str) -> bool:
        """Takes the same time whichever key matches, and however much of it."""
        offered = _digest(key)
        matches = [hmac.compare_digest(offered, digest) for digest in self._digests]
        return self.is_open or any(matches)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.strip().encode(errors="surrogateescape")).digest()
