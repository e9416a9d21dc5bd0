"""JSON from peers that are not always strict about it."""

import json
import re
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

_SURROGATE = re.compile("[\ud800-\udfff]")
_MAYBE_SURROGATE = re.compile(r"[\ud800-\udfff]|\\u[dD][89a-fA-F]")

encode = msgspec.json.Encoder().encode


def decode(data: bytes | str, decoder: msgspec.json.Decoder[T]) -> T:
    """Decode `data`, or raise ValueError with the reason.

    Python peers write NaN and lone surrogates, which are not JSON. NaN is kept, so that validation
    can name the field; lone surrogates and invalid UTF-8 become U+FFFD.
    """
    try:
        try:
            return decoder.decode(data)
        except msgspec.ValidationError:
            raise
        except (msgspec.DecodeError, UnicodeError):
            text = data if isinstance(data, str) else data.decode(errors="replace")
            value: T = msgspec.convert(_load_leniently(text), decoder.type)
            return value
    except (msgspec.ValidationError, RecursionError) as error:
        raise ValueError(str(error)) from None


def storable(text: str) -> str:
    """Text that any peer can encode and store: without lone surrogates and NUL."""
    return _SURROGATE.sub("\ufffd", text).replace("\0", "")


def _load_leniently(text: str) -> Any:
    if _MAYBE_SURROGATE.search(text):  # Reading joins the pairs, so those that remain are lone.
        text = _SURROGATE.sub("\ufffd", json.dumps(json.loads(text), ensure_ascii=False))
    return json.loads(text)
