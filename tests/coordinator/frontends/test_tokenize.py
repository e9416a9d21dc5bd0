import pytest

from tests.support.frontends import Route, user
from worker.protocol.job import MAX_TOKENIZED_LENGTH, TokenizeJob, takes_slot

TOKENIZE, DETOKENIZE = Route("/tokenize"), Route("/detokenize")


@pytest.mark.parametrize(
    ("fields", "adds_special_tokens"),
    [
        ({"prompt": "a"}, True),
        ({"prompt": "a", "add_special_tokens": False}, False),
        ({"content": "a"}, False),
        ({"content": "a", "add_special": True}, True),
    ],
)
def test_each_shape_has_its_own_servers_default(fields, adds_special_tokens):
    assert TOKENIZE.job(**fields) == TokenizeJob("a", adds_special_tokens)


def test_a_chat_is_counted_whole_and_without_a_slot():
    job = TOKENIZE.job(messages=[user("Hi")])
    assert job.is_count and not job.truncate and not takes_slot(job)


@pytest.mark.parametrize(
    "fields", [{}, {"prompt": "a", "content": "a"}, {"prompt": "a" * (MAX_TOKENIZED_LENGTH + 1)}]
)
def test_exactly_one_text_of_a_bounded_length_is_taken(fields):
    assert TOKENIZE.refusal(**fields).param == "prompt"


@pytest.mark.parametrize("tokens", [None, "a", [-1], [2**31]])
def test_bad_ids_are_refused_by_name(tokens):
    assert DETOKENIZE.refusal(tokens=tokens).param.startswith("tokens")
