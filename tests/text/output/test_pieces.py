import pytest

from tests.support.vocabularies import llama_like, llama_like_tokenizer, smol, smol_tokenizer
from worker.text.output.pieces import Redecoder, SpecialTokens

TEXT = " Hello there 🦙 naïve 漢字\n one two"


@pytest.mark.parametrize(
    "vocabulary, tokenizer", [(llama_like, llama_like_tokenizer), (smol, smol_tokenizer)]
)
def test_tokens_decoded_alone_get_their_spaces_and_characters_back(vocabulary, tokenizer):
    vocabulary, tokenizer = vocabulary(), tokenizer()
    ids = vocabulary.encode(TEXT)
    streamed = [tokenizer.decode([token_id]) for token_id in ids]
    assert "".join(streamed) != TEXT
    redecoder = Redecoder(vocabulary.decode, vocabulary.is_sentencepiece)
    assert "".join(redecoder.apply(t, [id_]) for t, id_ in zip(streamed, ids, strict=True)) == TEXT


def test_the_text_stands_where_the_ids_say_something_else():
    redecoder = Redecoder(llama_like().decode, loses_spaces=True)
    assert [redecoder.apply(" own", [id_]) for id_ in (300, 3 + 0xF0, -1)] == [" own"] * 3


def test_the_work_per_token_does_not_grow():
    vocabulary, sizes = llama_like(), []

    def decode(ids):
        sizes.append(len(ids))
        return vocabulary.decode(ids)

    redecoder = Redecoder(decode, loses_spaces=True)
    for token_id in vocabulary.encode("one 🦙 " * 200):
        redecoder.apply("\ufffd", [token_id])
    assert max(sizes) == 4


def test_exactly_the_wanted_special_tokens_are_spelled():
    special = SpecialTokens({1: "<pad>", 2: "<stop>"}, wanted=["<stop>"])
    assert special.apply("a<pad>b<stop>", [7, 1, 8, 2]) == "ab<stop>"
    assert special.apply("", [2]) == "<stop>"
    assert special.apply("<pad>", [7, 8]) == "<pad>"
