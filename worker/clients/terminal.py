"""Text from a model or a server, shown so that it cannot command the terminal."""

import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out control characters. Each stands alone, so any split of a text gives the same."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r", ""))


def show(text: str) -> None:
    """Part of an answer: the only thing that goes to stdout."""
    encoding = sys.stdout.encoding
    print(printable(text).encode(encoding, "replace").decode(encoding), end="", flush=True)


def remark(text: str, end: str = "\n") -> None:
    print(printable(text), end=end, file=sys.stderr, flush=True)
