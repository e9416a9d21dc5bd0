"""Who may connect."""

import hashlib
import hmac
import re

from pydantic import SecretStr


class Keys:
    """Keys separated by commas or line breaks. An empty set admits everyone."""

    def __init__(self, keys: SecretStr | None) -> None:
        self._digests = _digests(keys)

    @property
    def is_open(self) -> bool:
        return not self._digests

    def replace(self, keys: SecretStr | None) -> bool:
        """Tells whether that changed anything. It never leaves the set empty, and so open."""
        previous, self._digests = self._digests, _digests(keys) or self._digests
        return self._digests != previous

    def admit(self, key: str) -> bool:
        """Takes the same time whichever key matches, and however much of it."""
        offered = _digest(key)
        matches = [hmac.compare_digest(offered, digest) for digest in self._digests]
        return self.is_open or any(matches)


def _digests(keys: SecretStr | None) -> list[bytes]:
    listed = re.split(r"[,\n]", keys.get_secret_value()) if keys else []
    return [_digest(key) for key in listed if key.strip()]


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.strip().encode(errors="surrogateescape")).digest()
