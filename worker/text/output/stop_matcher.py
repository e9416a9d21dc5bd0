"""Finds stop sequences in a stream, across and inside tokens."""

import re
from collections.abc import Container, Iterable


class StopMatcher:
    """The stop that is complete first wins. Holds back only text that could still become one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._longest = max(map(len, self._stops), default=0)
        firsts = "".join(sorted({stop[0] for stop in self._stops}))
        self._first_character = re.compile(f"[{re.escape(firsts)}]" if firsts else "(?!)")
        self.held = ""
        self.matched: str | None = None
        self.rest = ""  # What followed the match.

    def feed(self, text: str, ignored: Container[str] = ()) -> str:
        """Return the text that is now safe to release. Do not feed after a match.

        A stop in `ignored` that this text completes is only text.
        """
        if not self.held and not self._first_character.search(text):
            return text
        text, self.held = self.held + text, ""
        stops = (stop for stop in self._stops if stop not in ignored)
        found = [(at + len(stop), at) for stop in stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.matched, self.rest = text[start:end], text[end:]
            return text[:start]
        for candidate in self._first_character.finditer(text, max(0, len(text) - self._longest)):
            ending = text[candidate.start() :]
            if any(stop.startswith(ending) and stop != ending for stop in self._stops):
                self.held = ending
                return text[: candidate.start()]
        return text

    def flush(self) -> str:
        """Release what was held, because the stream is over."""
        held, self.held = self.held, ""
        return held
