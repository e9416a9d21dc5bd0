"""Reads a long text a window at a time. A tokenizer takes over 100 bytes for each that it reads.

A window's first and last tokens may differ from the whole text's. So windows overlap, and one takes
over from another only in the middle of the overlap, where both have the very same tokens.
"""

import bisect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from worker.protocol.job import JobError

WINDOW_CHARACTERS = 2**15
_MAX_WINDOW_CHARACTERS = 2**17
_SEAM_CHARACTERS = 2**9  # Windows must agree on so many, at least so far from the end of either.

Encode = Callable[[str], Any]  # Gives a `tokenizers.Encoding`.


class Window(NamedTuple):
    start: int  # In the text. The encoding's offsets count from here.
    end: int
    encoding: Any

    def token_at(self, place: int) -> int:
        """The first token that starts at this place in the text, or after it."""
        return bisect.bisect_left(range(len(self.encoding)), place, key=self.start_of)

    def start_of(self, token: int) -> int:
        return self.start + int(self.encoding.token_to_chars(token)[0])

    def seam(self, place: int) -> list[tuple[int, int]]:
        """The ids and places of the tokens from this place on."""
        tokens = range(self.token_at(place), self.token_at(place + _SEAM_CHARACTERS))
        ids = self.encoding.ids
        return [(ids[token], self.start_of(token)) for token in tokens]


def windows_of(text: str, encode: Encode) -> Iterator[tuple[Window, slice]]:
    """Each window, and which of its tokens are the text's next ones. Raises JobError."""

    def read(start: int, size: int) -> Window:
        return Window(start, start + size, encode(text[start : start + size]))

    window, taken_from = read(0, WINDOW_CHARACTERS), 0
    while window.end < len(text):
        place = window.end - 2 * _SEAM_CHARACTERS
        if seam := window.seam(place):
            # From the end of a token, so that a run of digits or spaces is grouped as before.
            before = max(0, window.token_at(place - _SEAM_CHARACTERS) - 1)
            start = window.start + window.encoding.token_to_chars(before)[1]
            following = read(start, WINDOW_CHARACTERS)
            if following.end > window.end and following.seam(place) == seam:
                yield window, slice(window.token_at(taken_from), window.token_at(place))
                window, taken_from = following, place
                continue
        size = window.end - window.start + WINDOW_CHARACTERS
        if size > _MAX_WINDOW_CHARACTERS:
            run = _MAX_WINDOW_CHARACTERS - WINDOW_CHARACTERS
            problem = f"a run of over {run} characters without a break is too long to tokenize"
            raise JobError("context_length_exceeded", problem)
        window = read(window.start, size)
    yield window, slice(window.token_at(taken_from), None)
