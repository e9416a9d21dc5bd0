"""Command lines whose flags take dashes or underscores, and whose values are checked."""

import argparse
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

N = TypeVar("N", int, float)

SHOW_DEFAULT = "default: %(default)s"


def parse(parser: argparse.ArgumentParser, args: list[str]) -> argparse.Namespace:
    """Declare the flags with dashes."""
    name = re.compile(r"^--[\w-]+(?==|$)")
    return parser.parse_args([name.sub(lambda m: m[0].replace("_", "-"), arg) for arg in args])


def add_server_flags(parser: argparse.ArgumentParser, *url_flags: str) -> None:
    parser.add_argument(
        *url_flags, dest="url", default="http://localhost:8000/v1", help=SHOW_DEFAULT
    )
    parser.add_argument("--model", help="default: the first that the server lists")
    parser.add_argument(
        "--api-key",
        metavar="KEY",
        default=os.environ.get("CLIENT_API_KEY"),
        help="default: the variable CLIENT_API_KEY",
    )


def number(kind: type[N], least: float, most: float = 1e9) -> Callable[[str], N]:
    def convert(text: str) -> N:
        try:
            value: float = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            noun = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(
                f"expected {noun} from {least:g} to {most:,.0f}, not {text!r}"
            )
        return kind(value)

    return convert


count = number(int, 0)
positive = number(int, 1)
seconds = number(float, 0.001)
share = number(float, 0, 1)


def boolean(text: str) -> bool:
    if text.lower() in ("true", "yes", "1"):
        return True
    if text.lower() in ("false", "no", "0", ""):
        return False
    raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")


def path(text: str) -> Path:
    """The shell leaves the tilde in `--flag=~/file`."""
    return Path(os.path.expanduser(text))
