import functools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers, processors

from tests.support.splits import made_of
from tests.support.vocabularies import Counting, llama_like_tokenizer, smol_tokenizer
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
