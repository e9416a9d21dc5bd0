"""A model's tokenizer, reduced to what the worker asks of it."""

import itertools
import os
import re
import sys
from _thread import RLock  # Unlike `threading`'s, gevent leaves it a lock for real threads.
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from cachetools import LRUCache

from worker.text.windows import WINDOW_CHARACTERS, windows_of

Check = Callable[[], object]  # Raises once nobody waits for the work any more.

# Prose has 4 or 5. A text with more, such as a megabyte of spaces, counts as if it had this many.
ZERO_WIDTH_SPACE = "\u200b"  # What keeps a marker in a text from being read as one.
_MAX_CHARACTERS_PER_TOKEN = 32
_TYPICAL_TOKEN_CHARACTERS = 6
_SUSPECT_BYTES_PER_TOKEN = 8
_EDGE_TOKENS = 8  # A part cut from a text may tokenize differently this close to the cut.
_FIRST_READ_CHARACTERS = 2**13  # Enough to estimate how much more to read.
_CACHE_BYTES = 2**26
_ENTRY_BYTES = 300  # What the cache itself takes for each.
_WORD_EDGE = re.compile(r"(?a)(?!\w)[!-~]")  # ASCII punctuation: in no word, by any rule.


class Prompt(NamedTuple):
    """`text` is for servers that tokenize it themselves; `ids` is what they make of it."""

    text: str
    ids: list[int]


class _Places(NamedTuple):
    """Where each token of a text starts and ends."""

    text: str
    starts: "array[int]"
    ends: "array[int]"


class _Section(NamedTuple):
    ids: tuple[int, ...]
    size: int  # In bytes, with its text.


def max_characters(tokens: int) -> int:
    """A longer text is over this many tokens, without being read. That bounds all work on it."""
    return (tokens + _EDGE_TOKENS) * _MAX_CHARACTERS_PER_TOKEN


def any_of(strings: Iterable[str]) -> str:
    """A regex for the longest of these strings. It is a tree, so their number costs no time."""
    ordered = sorted(set(strings))
    if not ordered:
        return "(?!)"
    shared = os.path.commonprefix(ordered)  # noqa: RUF071 (These are not paths.)
    rests = [string[len(shared) :] for string in ordered if string != shared]
    branches = [any_of(group) for _, group in itertools.groupby(rests, lambda rest: rest[0])]
    optional = "?" if shared in ordered else ""
    return re.escape(shared) + (f"(?:{'|'.join(branches)}){optional}" if rests else "")


class Vocabulary:
    """Wraps a `tokenizers.Tokenizer`. Safe to share between threads."""

    def __init__(
        self, backend: Any, bos: str | None, eos: str | None, more_eos_ids: Iterable[int] = ()
    ) -> None:
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._check: Check = lambda: None
        self.size: int = backend.get_vocab_size()
        added = backend.get_added_tokens_decoder()
        self.added: dict[int, str] = {id_: token.content for id_, token in added.items()}
        self.special = {id_: token.content for id_, token in added.items() if token.special}

        self.eos = eos or ""
        eos_ids = {*more_eos_ids, backend.token_to_id(self.eos)}
        self.eos_ids = sorted(id_ for id_ in eos_ids if id_ is not None and 0 <= id_ < self.size)

        self._anchor = self.encode("a")
        self._anchor_length = len(backend.decode(self._anchor, skip_special_tokens=False))
        unmarked = backend.encode("a").ids
        adds_bos = (
            bos is not None and unmarked[:1] == [backend.token_to_id(bos)] != self._anchor[:1]
        )
        self._automatic_bos = bos if bos and adds_bos else ""
        # SentencePiece starts every text with a space, which decoding takes off again.
        self.is_sentencepiece = self.decode(self._anchor) == " a"
        self._sections = _SectionCache(backend, self._anchor, unmarked)

    def checking(self, check: Check) -> "Vocabulary":
        """The same vocabulary, but it calls `check` before each piece of work, which may raise."""
        checked = object.__new__(Vocabulary)  # copy.copy takes a tenth of a short chat's time.
        vars(checked).update(vars(self), _check=check)
        return checked

    def prompt(self, text: str) -> Prompt:
        """Where the tokenizer adds a BOS of its own, the text's is taken off."""
        self._check()
        text = text.removeprefix(self._automatic_bos)
        if self._sections.is_exact:
            return Prompt(text, self._sections.prompt_ids(text, self._check))
        return Prompt(text, self._backend.encode_batch_fast([text])[0].ids)

    def encode(self, text: str) -> list[int]:
        return next(_encode(self._backend, [text], self._check))

    def decode(self, ids: Sequence[int]) -> str:
        """The text that these tokens add to what came before them, leading space included."""
        text: str = self._backend.decode([*self._anchor, *ids], skip_special_tokens=False)
        return text[self._anchor_length :]

    def normalize(self, text: str) -> str:
        normalizer = self._backend.normalizer
        if not normalizer:
            return text
        if len(text) <= WINDOW_CHARACTERS:
            return str(normalizer.normalize_str(text))
        # In pieces, for its memory. The digits take what it does to the ends of a text.
        lead, pieces = len(normalizer.normalize_str("0")), []
        for start in range(0, len(text), WINDOW_CHARACTERS):
            piece = text[start : start + WINDOW_CHARACTERS]
            pieces.append(normalizer.normalize_str(f"0{piece}0")[lead:-1])
        return "".join(pieces)

    def may_fit(self, text: str, tokens: int) -> bool:
        """False if the text is surely longer. True means that only reading all of it can tell."""
        if len(text) > max_characters(tokens):
            return False
        size = len(text) if text.isascii() else len(text.encode(errors="replace"))
        if size <= tokens * _SUSPECT_BYTES_PER_TOKEN:
            return True
        return self._end(text, tokens, from_end=False) is None

    def count(self, text: str, cap: int) -> int:
        """The number of tokens, or `cap` if there are more. Reads only as much as that takes."""
        if not self.may_fit(text, cap):
            return cap
        return min(len(self._sections.ids_of([text], self._check)[0]), cap)

    def head(self, text: str, tokens: int) -> str:
        """The first `tokens` tokens, cut between characters."""
        text = text[: max_characters(tokens)]
        read, starts, _ = self._end(text, tokens, from_end=False) or self._places(text)
        return text if len(starts) <= tokens else read[: starts[tokens]]

    def tail(self, text: str, tokens: int) -> str:
        """The last `tokens` tokens, cut between characters."""
        text = text[-max_characters(tokens) :]
        read, _, ends = self._end(text, tokens, from_end=True) or self._places(text)
        return text if len(ends) <= tokens else read[ends[-tokens - 1] :]

    def _end(self, text: str, tokens: int, from_end: bool) -> _Places | None:
        """One end of the text with more than `tokens` tokens. None if that would take all of it."""
        wanted = tokens + _EDGE_TOKENS
        size = min(wanted * _TYPICAL_TOKEN_CHARACTERS, _FIRST_READ_CHARACTERS)
        while size < len(text):
            places = self._places(text[-size:] if from_end else text[:size])
            if len(places.starts) > wanted:
                return places
            estimate = size * wanted // (len(places.starts) or 1)
            # What follows may be far denser, and each of its tokens is kept.
            most = size + max(wanted * _TYPICAL_TOKEN_CHARACTERS, WINDOW_CHARACTERS)
            size = min(max(estimate + estimate // 8, size + size // 2), most)
        return None

    def _places(self, text: str) -> _Places:
        places = _Places(text, array("i"), array("i"))
        for window, tokens in windows_of(text, _reader(self._backend, self._check)):
            offsets, shift = window.encoding.offsets[tokens], window.start
            places.starts.extend([shift + start for start, _ in offsets])
            places.ends.extend([shift + end for _, end in offsets])
        return places


class _SectionCache:
    """Remembers the ids of a prompt's sections, so that a growing chat is tokenized only once.

    A tokenizer first cuts a text at its added tokens, and then reads each part by itself. So a
    section, from one such token up to the next, has the same ids wherever it stands.
    """

    def __init__(self, backend: Any, bare_ids: list[int], prompt_ids: list[int]) -> None:
        """The two lists are one text's ids without and with what the tokenizer puts around it."""
        self._backend = backend
        self._cache: LRUCache[str, _Section] = LRUCache(_CACHE_BYTES, lambda each: each.size)
        self._lock = RLock()
        self._shared: dict[int, int] = {}  # One object for each id: 8 bytes a token, not 40.
        self._opener = re.compile(any_of(_section_openers(backend)))
        places = [
            place
            for place in range(len(prompt_ids))
            if prompt_ids[place : place + len(bare_ids)] == bare_ids
        ]
        start = places[0] if places else 0
        self._before, self._after = prompt_ids[:start], prompt_ids[start + len(bare_ids) :]
        self.is_exact = len(places) == 1 and not backend.encode_special_tokens

    def prompt_ids(self, text: str, check: Check) -> list[int]:
        cuts = [0, *(match.start() for match in self._opener.finditer(text)), len(text)]
        ids = list(self._before)
        texts = [text[start:end] for start, end in itertools.pairwise(cuts)]
        for section in self.ids_of(texts, check):
            ids += section
        ids += self._after
        return ids

    def ids_of(self, texts: Sequence[str], check: Check) -> list[tuple[int, ...]]:
        with self._lock:
            known = {text: each.ids for text in texts if (each := self._cache.get(text))}
        new = list({text for text in texts if text not in known})
        for text, fresh in zip(new, _encode(self._backend, new, check), strict=True):
            known[text] = ids = tuple(map(self._shared.setdefault, fresh, fresh))
            size = sys.getsizeof(text) + sys.getsizeof(ids) + _ENTRY_BYTES
            if size <= _CACHE_BYTES // 2:  # A larger one would push most others out.
                with self._lock:
                    self._cache[text] = _Section(ids, size)
        return [known[text] for text in texts]


def _section_openers(backend: Any) -> list[str]:
    """The added tokens that are sure to start a token, whatever text comes before them."""
    added = backend.get_added_tokens_decoder().values()
    # The others are looked for later, within the parts that these leave.
    first = [token for token in added if not token.normalized]
    contents = {token.content for token in first}
    endings = {text[n:] for text in contents for n in range(1, len(text))}
    # In sorted order, whatever starts with a text comes right after it.
    parts = itertools.pairwise(sorted(contents | endings))
    inside_others = {text for text, following in parts if following.startswith(text)}

    def may_overlap(text: str) -> bool:
        return text in inside_others or any(text[: n + 1] in endings for n in range(len(text)))

    # A token that must be a whole word looks at the next character, which a cut would hide.
    needs_edge = any(token.single_word for token in first)
    return [
        token.content
        for token in first
        if not (token.lstrip or token.single_word or token.content[0].isspace())
        and not may_overlap(token.content)
        and (not needs_edge or _WORD_EDGE.match(token.content))
    ]


def _encode(backend: Any, texts: Iterable[str], check: Check) -> Iterator[list[int]]:
    """Each text's ids. Short texts are read together, about a window's worth at a time."""

    def ids_of_batch() -> list[list[int]]:
        check()
        # The batch calls release the GIL; the single one does not.
        return [each.ids for each in backend.encode_batch_fast(batch, add_special_tokens=False)]

    batch: list[str] = []
    size = 0
    for text in texts:
        if batch and size + len(text) > WINDOW_CHARACTERS:
            yield from ids_of_batch()
            batch, size = [], 0
        if len(text) <= WINDOW_CHARACTERS:
            batch.append(text)
            size += len(text)
        else:
            ids: list[int] = []
            for window, tokens in windows_of(text, _reader(backend, check)):
                ids += window.encoding.ids[tokens]
            yield ids
    if batch:
        yield from ids_of_batch()


def _reader(backend: Any, check: Check) -> Callable[[str], Any]:
    """Reads a text with its tokens' offsets."""

    def read(text: str) -> Any:
        check()
        return backend.encode_batch([text], add_special_tokens=False)[0]

    return read
