import functools
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.support.splits import made_of
from tests.support.vocabularies import Counting, llama_like_tokenizer, smol_tokenizer
from worker.protocol.job import JobError
from worker.text import windows
from worker.text.vocabulary import Vocabulary, any_of, max_characters

# Tokens that take whitespace, need a word's edge, are normalized, overlap or hold one another.
AWKWARD = [
    AddedToken("<|l|>", lstrip=True, normalized=False),
    AddedToken("<|r|>", rstrip=True, normalized=False),
    AddedToken("<|w|>", single_word=True, normalized=False),
    AddedToken("<|n|>", normalized=True),
    AddedToken("e<|r|>e", normalized=True),
    *(AddedToken(text, normalized=False) for text in ("[a]", "][a", "(b)", "x(b)", "{c}", "aba")),
    AddedToken("{c}d", lstrip=True, normalized=False),
    AddedToken("\n\n", normalized=False),
]
TEXT = made_of(
    *(token.content for token in AWKWARD),
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|im_", "one", " two", " ", "\n", "'s", "12"),
    *("a", "b", "d", "e", "x", "]", "\u0301", "＜s＞", "漢", "🙂"),
    max_size=25,
)


def byte_level(add_prefix_space):
    tokenizer = Tokenizer.from_str(smol_tokenizer().to_str())
    if add_prefix_space:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def sentencepiece(prepend_scheme):
    tokenizer = llama_like_tokenizer(normalizers.NFKC())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=False)
    return tokenizer


def legacy_sentencepiece():
    steps = [normalizers.Strip(), normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer = llama_like_tokenizer(normalizers.Sequence(steps))
    tokenizer.pre_tokenizer = None
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return tokenizer


def spelling_out_special_tokens():
    tokenizer = sentencepiece("first")
    tokenizer.encode_special_tokens = True
    return tokenizer


TOKENIZERS = {
    "byte-level": lambda: byte_level(add_prefix_space=False),
    "byte-level with a prefix space": lambda: byte_level(add_prefix_space=True),
    "sentencepiece": lambda: sentencepiece("first"),
    "sentencepiece, always prepending": lambda: sentencepiece("always"),
    "legacy sentencepiece": legacy_sentencepiece,
    "special tokens spelled out": spelling_out_special_tokens,
}


@functools.cache
def awkward(kind):
    tokenizer = TOKENIZERS[kind]()
    tokenizer.add_tokens(AWKWARD)
    return tokenizer, Vocabulary(tokenizer, "<s>", "</s>")


@pytest.mark.parametrize("kind", TOKENIZERS)
@given(turns=st.lists(TEXT, min_size=1, max_size=6))
def test_a_growing_prompt_has_the_ids_of_the_whole_text(kind, turns):
    tokenizer, vocabulary = awkward(kind)
    for length in range(len(turns)):
        prompt = vocabulary.prompt("".join(turns[: length + 1]))
        assert prompt.ids == tokenizer.encode(prompt.text).ids


@pytest.mark.parametrize("following", ["END", "_end", "\u0301!", "<|end|>"])
def test_a_token_that_needs_a_words_edge_sees_the_token_after_it(following):
    tokenizer = sentencepiece("first")
    tokenizer.add_tokens([AddedToken("<|w|>", single_word=True, normalized=False)])
    tokenizer.add_tokens([AddedToken(following, normalized=False)])
    text = f"one <|w|>{following} two"
    assert Vocabulary(tokenizer, "<s>", "</s>").prompt(text).ids == tokenizer.encode(text).ids


def test_only_the_new_turn_of_a_chat_is_tokenized():
    backend = Counting(smol_tokenizer())
    vocabulary = Vocabulary(backend, None, "<|im_end|>")
    turns = [f"<|im_start|>user\n{number} {'word ' * 100}<|im_end|>\n" for number in range(20)]
    vocabulary.prompt("".join(turns[:-1]))
    backend.characters = 0
    vocabulary.prompt("".join(turns))
    assert 500 < backend.characters <= len(turns[-1])


@pytest.mark.parametrize("piece", [" ", "-", "a", "漢", "e\u0301", "\n"])
def test_no_kind_of_text_is_read_far_past_what_could_fit(piece):
    backend, text = Counting(smol_tokenizer()), piece * 2**21
    vocabulary = Vocabulary(backend, None, "<|im_end|>")
    assert vocabulary.count(text, 500) == 500 and not vocabulary.may_fit(text, 500)
    head, tail = vocabulary.head(text, 500), vocabulary.tail(text, 500)
    assert head and tail and text.startswith(head) and text.endswith(tail)
    assert backend.characters < 4 * max_characters(500)


@given(st.lists(st.text("ab<|", min_size=1, max_size=4)), st.text("ab<|", max_size=6))
def test_any_of_matches_the_longest_string(strings, text):
    match = re.match(any_of(strings), text)
    assert (match and match[0]) == max(filter(text.startswith, strings), key=len, default=None)


def long_text(seed):
    """Several windows of words, with runs that are longer than an overlap."""
    rng = random.Random(seed)
    words = ["one", " two", "\n", "'s", "12", "e\u0301", "漢", "🙂", "  ", "<s>", "<|l|>", "<|r|>"]
    parts = []
    for _ in range(24):
        parts += rng.choices(words, k=rng.randrange(1500))
        parts.append(rng.choice(" a7-\n漢") * rng.randrange(6000))
    return "".join(parts)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_a_text_of_many_windows_has_the_tokens_of_the_whole(kind, seed):
    (tokenizer, vocabulary), text = awkward(kind), long_text(seed)
    whole = tokenizer.encode(text, add_special_tokens=False)
    assert len(text) > 3 * windows.WINDOW_CHARACTERS
    assert vocabulary.encode(text) == whole.ids
    most = len(whole) - 5
    assert vocabulary.head(text, most) == text[: whole.offsets[most][0]]
    assert vocabulary.tail(text, most) == text[whole.offsets[4][1] :]


class Longest(Counting):
    """Notes the most characters in one call, which is what a tokenizer's memory depends on."""

    most = 0

    def __setattr__(self, name, value):
        if name == "characters" and value:
            self.most = max(self.most, value - self.characters)
        super().__setattr__(name, value)


@pytest.mark.parametrize("piece", ["漢", " ", "word ", "<|im_start|>{n} word"])
def test_the_tokenizer_never_gets_more_than_a_window(piece):
    backend = Longest(smol_tokenizer())
    vocabulary = Vocabulary(backend, None, "<|im_end|>")
    text = "".join(piece.format(n=n) for n in range(100_000 // len(piece)))
    assert vocabulary.prompt(text).ids == smol_tokenizer().encode(text).ids
    assert vocabulary.tail(text, 2**19) == text
    assert 0 < backend.most <= windows.WINDOW_CHARACTERS


def test_dense_text_is_counted_no_further_than_the_cap():
    backend = Counting(smol_tokenizer())
    assert Vocabulary(backend, None, "<|im_end|>").count("龘" * 200_000, 30_000) == 30_000
    assert backend.characters < 30_000


def test_a_run_that_no_window_can_hold_is_refused():
    tokenizer = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    vocabulary = Vocabulary(tokenizer, None, None)
    assert vocabulary.encode(f"a {'b' * 90_000} a") == [1, 0, 1]
    with pytest.raises(JobError, match="without a break"):
        vocabulary.encode("b" * 200_000)


@pytest.mark.parametrize("kind", ["sentencepiece", "legacy sentencepiece"])
def test_a_long_text_is_normalized_across_its_pieces(kind):
    tokenizer, vocabulary = awkward(kind)
    text = "x" * (windows.WINDOW_CHARACTERS - 1) + "＜s ＞" * 3
    assert vocabulary.normalize(text) == tokenizer.normalizer.normalize_str(text).lstrip("▁")


def test_old_sections_make_room_for_new_ones(monkeypatch):
    monkeypatch.setattr("worker.text.vocabulary._CACHE_BYTES", 20_000)
    backend = Counting(smol_tokenizer())
    vocabulary = Vocabulary(backend, None, "<|im_end|>")
    texts = [f"{number} {'word ' * 100}" for number in range(50)]
    for text in [*texts, "word " * 5000]:
        vocabulary.prompt(text)
    backend.characters = 0
    vocabulary.prompt(texts[-1])
    assert backend.characters == 0
    vocabulary.prompt(texts[0])
    assert backend.characters == len(texts[0])
