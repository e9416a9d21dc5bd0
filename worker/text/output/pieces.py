"""Repairs the text that a server streams, using the token ids that come with it."""

from collections.abc import Callable, Collection, Container, Mapping, Sequence

_BROKEN = "\ufffd"
_MAX_WAITING_TOKENS = 16


class SpecialTokens:
    """Servers differ in which special tokens they spell out. After this, exactly the wanted are."""

    def __init__(
        self, special: Mapping[int, str], wanted: Collection[str], spellings: Container[str] = ()
    ) -> None:
        """`spellings` are those of `special`, for servers that stream tokens without their ids."""
        self._spellings = spellings
        self._special = special
        self._wanted = wanted

    def apply(self, text: str, ids: Sequence[int]) -> str:
        if not ids and text in self._spellings and text not in self._wanted:
            return ""
        for token_id in ids:
            if (spelling := self._special.get(token_id)) is None:
                continue
            if spelling not in self._wanted:
                text = text.replace(spelling, "", 1)
            elif not text and len(ids) == 1:
                text = spelling
        return text


class Redecoder:
    """For servers that may decode each token alone, which loses spaces and splits characters.

    The ids only mend the text. Where they say something else, the server's text stands.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], loses_spaces: bool) -> None:
        self._decode = decode
        self._loses_spaces = loses_spaces
        self._ids: list[int] = []
        self._text = ""

    def apply(self, text: str, ids: Sequence[int]) -> str:
        is_whole = text and _BROKEN not in text
        if (is_whole and not self._loses_spaces and not self._ids) or min(ids, default=-1) < 0:
            return text
        self._ids += ids
        self._text += text
        decoded = self._decode(self._ids)
        if decoded.endswith(_BROKEN) and not is_whole and len(self._ids) < _MAX_WAITING_TOKENS:
            return ""
        streamed, self._text, self._ids = self._text, "", []
        if _BROKEN in streamed:
            return decoded if _ascii(decoded) == _ascii(streamed) else streamed
        return decoded if decoded.lstrip(" ") == streamed.lstrip(" ") else streamed


def _ascii(text: str) -> bytes:
    """What no way of decoding would change."""
    return text.encode("ascii", errors="ignore").replace(b" ", b"")
