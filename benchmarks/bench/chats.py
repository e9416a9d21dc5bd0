"""Filler conversations."""

import random

_SENTENCE = "we walked along the quiet river until rain sent us home for tea and bread"


def filler(characters, seed=0):
    words = random.Random(seed).choices(_SENTENCE.split(), k=characters // 3)
    return " ".join(words)[:characters]


def turns(count, characters, seed=""):
    """Each turn is a question and its answer, of that many characters each."""
    return [
        {"role": role, "content": filler(characters, f"{seed}{role} {turn}")}
        for turn in range(count)
        for role in ("user", "assistant")
    ]
