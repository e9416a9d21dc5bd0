"""A model's tokenizer, reduced to what the worker asks of it."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

_TYPICAL_TOKEN_CHARACTERS = 6
_EDGE_TOKENS = 8  # A window cut from a text may tokenize differently this close to the cut.


class Prompt(NamedTuple):
    """`text` is for servers that tokenize it themselves; `ids` is what they make of it."""

    text: str
    ids: list[int]


class Vocabulary:
    """Wraps a `tokenizers.Tokenizer`. Safe to share between threads."""

    def __init__(
        self, backend: Any, bos: str | None, eos: str | None, more_eos_ids: Iterable[int] = ()
    ) -> None:
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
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

    def prompt(self, text: str) -> Prompt:
        """Where the tokenizer adds a BOS of its own, the text's is taken off."""
        text = text.removeprefix(self._automatic_bos)
        return Prompt(text, self._backend.encode_batch_fast([text])[0].ids)

    def encode(self, text: str) -> list[int]:
        # The batch calls release the GIL; the single one does not.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """The text that these tokens add to what came before them, leading space included."""
        text: str = self._backend.decode([*self._anchor, *ids], skip_special_tokens=False)
        return text[self._anchor_length :]

    def normalize(self, text: str) -> str:
        normalizer = self._backend.normalizer
        return normalizer.normalize_str(text) if normalizer else text

    def count(self, text: str, cap: int) -> int:
        """The number of tokens, or `cap` if there are more. Reads only as much as that takes."""
        return min(len(self._window(text, cap, from_end=False)[1]), cap)

    def head(self, text: str, tokens: int) -> str:
        """The first `tokens` tokens, cut between characters."""
        window, encoding = self._window(text, tokens, from_end=False)
        return text if len(encoding) <= tokens else window[: encoding.token_to_chars(tokens)[0]]

    def tail(self, text: str, tokens: int) -> str:
        """The last `tokens` tokens, cut between characters."""
        window, encoding = self._window(text, tokens, from_end=True)
        if len(encoding) <= tokens:
            return text
        # Not `offsets`, which lists every token's while it holds the GIL.
        return window[encoding.token_to_chars(len(encoding) - tokens - 1)[1] :]

    def _window(self, text: str, tokens: int, from_end: bool) -> tuple[str, Any]:
        """One end of the text with more than `tokens` tokens, or else all of it."""
        size = (tokens + _EDGE_TOKENS) * _TYPICAL_TOKEN_CHARACTERS
        while True:
            window = text[-size:] if from_end else text[:size]
            encoding = self._backend.encode_batch([window], add_special_tokens=False)[0]
            if size >= len(text) or len(encoding) > tokens + _EDGE_TOKENS:
                return window, encoding
            size *= 2
