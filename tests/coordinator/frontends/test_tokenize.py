import pytest

from tests.support.coordinator import coordinator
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


def test_the_servers_own_defaults_may_be_spelled_out():
    defaults = {"return_token_strs": False, "with_pieces": False, "parse_special": True}
    assert TOKENIZE.job(prompt="a", **defaults) == TOKENIZE.job(prompt="a")
    assert not TOKENIZE.job(messages=[user("Hi")], add_generation_prompt=True).partial
    begun = [user("Hi"), {"role": "assistant", "content": "He"}]
    assert TOKENIZE.job(messages=begun, continue_final_message=True).partial


def test_the_model_may_be_left_out_while_there_is_only_one():
    with coordinator() as hub:
        worker = hub.worker()
        pending = hub.later(hub.http.post, f"{hub.url}/tokenize", json={"content": "a"})
        worker.take().start(debug={"input_ids": [7], "max_seq_len": 9}).finish()
        assert pending.result().json()["tokens"] == [7]
        hub.model = "another"
        hub.worker()
        refusal = hub.http.post(f"{hub.url}/detokenize", json={"tokens": [7]})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "model")
