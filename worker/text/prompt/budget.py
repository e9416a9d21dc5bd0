"""Fits a conversation into a number of tokens, at a cost that is linear in what is kept."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from worker.protocol.job import JobError, Message
from worker.text.vocabulary import Prompt, Vocabulary, max_characters

Render = Callable[[Sequence[Message]], str]

_MIN_FILL = 0.75
_COUNTED_BUDGETS = 2
_SURELY_CHEAP_CHARACTERS_PER_TOKEN = 4


class Fit(NamedTuple):
    prompt: Prompt
    messages: Sequence[Message]
    truncated: bool


class Budget:
    """Keeps the system prompt and the newest turn, then as many whole earlier turns as fit."""

    def __init__(
        self,
        tokens: int,
        vocabulary: Vocabulary,
        render: Render,
        surely_shown: Callable[[Message], str],
    ) -> None:
        """`surely_shown` is the part of a message that no format leaves out."""
        self._surely_shown = surely_shown
        self._tokens = tokens
        self._vocabulary = vocabulary
        self._render = render

    def whole(self, messages: Sequence[Message]) -> Fit:
        """Raises JobError unless everything fits."""
        limit = max_characters(self._tokens)
        if sum(len(message.content) for message in messages) > limit:
            characters = sum(len(self._surely_shown(message)) for message in messages)
            if characters > limit:
                raise TooLongError(characters, limit, unit="characters")
        if len(messages) > self._tokens:
            raise TooLongError(len(messages), self._tokens, is_exact=False)
        text = self._render(messages)
        if self._vocabulary.may_fit(text, self._tokens):
            prompt = self._vocabulary.prompt(text)
            if len(prompt.ids) <= self._tokens:
                return Fit(prompt, messages, truncated=False)
        raise too_long(text, self._tokens, self._vocabulary)

    def truncate(self, messages: Sequence[Message]) -> Fit:
        """Raises JobError if not even the markers and tools around the text fit."""
        first = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
        system, rest = messages[:first], messages[first:]
        starts = [0, *(i for i, message in enumerate(rest) if i and message.role == "user")]
        oldest = self._oldest_that_may_fit([*rest, *system])

        # Bisect, trying round turn numbers first and taking any cut that fills enough. The cut
        # then stays put while a chat grows, and the server's prefix cache keeps hitting.
        best = None
        low, high = sum(start < oldest for start in starts), len(starts) - 1
        while low <= high:
            turn = _roundest(low, high)
            kept = [*system, *rest[starts[turn] :]]
            prompt = self._prompt_if_it_fits(kept)
            if prompt is None:
                low = turn + 1
                continue
            best = Fit(prompt, kept, truncated=turn > 0)
            if len(prompt.ids) >= _MIN_FILL * self._tokens:
                break
            high = turn - 1
        return best or self._cut_inside([*system, *rest[starts[-1] :]])

    def _oldest_that_may_fit(self, messages: Sequence[Message]) -> int:
        """The messages before this index are over the budget by their content alone."""
        characters = sum(len(message.content) + 1 for message in messages)
        if characters <= self._tokens * _SURELY_CHEAP_CHARACTERS_PER_TOKEN:
            return 0
        left, readable = self._tokens, max_characters(self._tokens)
        for index in reversed(range(len(messages))):
            text = self._surely_shown(messages[index])
            readable -= len(text)
            if readable >= 0:
                left -= max(1, self._vocabulary.count(text, cap=left + 1))
            if left < 0 or readable < 0:
                return index + 1
        return 0

    def _prompt_if_it_fits(self, messages: Sequence[Message]) -> Prompt | None:
        text = self._render(messages)
        # Tool definitions and calls are not content, so megabytes can still get this far.
        if not self._vocabulary.may_fit(text, self._tokens):
            return None
        prompt = self._vocabulary.prompt(text)
        return prompt if len(prompt.ids) <= self._tokens else None

    def _cut_inside(self, messages: Sequence[Message]) -> Fit:
        emptied = [replace(message, content=".") for message in messages]
        if not (frame := self._prompt_if_it_fits(emptied)):
            raise too_long(self._render(emptied), self._tokens, self._vocabulary)
        room = self._tokens - len(frame.ids) + len(messages)
        sizes = self._sizes(messages, room)
        while room >= len(messages):
            shares = _fair_shares(sizes, room)
            kept = [self._cut(m, share) for m, share in zip(messages, shares, strict=True)]
            prompt = self._vocabulary.prompt(self._render(kept))
            if len(prompt.ids) <= self._tokens:
                return Fit(prompt, kept, truncated=True)
            # Defusing and the joints between texts cost tokens too.
            room = min(sum(shares) - 1, sum(shares) * self._tokens // len(prompt.ids))
        raise TooLongError(self._tokens + 1, self._tokens, is_exact=False)

    def _sizes(self, messages: Sequence[Message], room: int) -> list[int]:
        """Each text's tokens, counted only as far as its share of the room could reach."""
        cap = room // max(1, len(messages)) + 1
        sizes = [self._vocabulary.count(message.content, cap) for message in messages]
        while sum(sizes) < room and cap in sizes:
            sizes = [
                self._vocabulary.count(message.content, 2 * cap) if size == cap else size
                for message, size in zip(messages, sizes, strict=True)
            ]
            cap *= 2
        return sizes

    def _cut(self, message: Message, tokens: int) -> Message:
        keeps_beginning = message.role in ("system", "tool")
        cut = self._vocabulary.head if keeps_beginning else self._vocabulary.tail
        return replace(message, content=cut(message.content, tokens))


class TooLongError(JobError):
    """In the words by which clients know an overflow, and then shorten the conversation."""

    def __init__(
        self,
        length: int,
        limit: int,
        param: str = "messages",
        unit: str = "tokens",
        is_exact: bool = True,
    ) -> None:
        lengths = f"{'' if is_exact else 'at least '}{length} {unit} > {limit} maximum"
        super().__init__("context_length_exceeded", f"the prompt is too long: {lengths}", param)

    def in_context(self, total: int) -> JobError:
        message = f"This model's maximum context length is {total} tokens, and {self}"
        return JobError(self.code, message, self.param)


def too_long(
    text: str, tokens: int, vocabulary: Vocabulary, param: str = "messages"
) -> TooLongError:
    """For a text that does not fit. One that is far over is not read to its end."""
    if len(text) > max_characters(tokens):
        return TooLongError(len(text), max_characters(tokens), param, "characters", is_exact=False)
    cap = _COUNTED_BUDGETS * tokens
    if vocabulary.may_fit(text, cap):
        return TooLongError(len(vocabulary.prompt(text).ids), tokens, param)
    return TooLongError(cap, tokens, param, is_exact=False)


def _roundest(low: int, high: int) -> int:
    """The number from `low` to `high` that ends in the most binary zeros."""
    if low == 0:
        return 0
    zeros = ((low - 1) ^ high).bit_length() - 1
    return high >> zeros << zeros


def _fair_shares(sizes: Sequence[int], room: int) -> list[int]:
    """Short texts stay whole; long ones share what is left equally."""
    shares = [0] * len(sizes)
    for served, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        shares[index] = min(sizes[index], room // (len(sizes) - served))
        room -= shares[index]
    return shares
