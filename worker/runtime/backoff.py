"""Delays between tries."""

import random
from collections.abc import Iterator


def backoff(first: float, cap: float) -> Iterator[float]:
    """Yield doubling delays for ever, each jittered so that a fleet does not retry in step."""
    ceiling = first
    while True:
        yield random.uniform(ceiling / 2, ceiling)
        ceiling = min(ceiling * 2, cap)
