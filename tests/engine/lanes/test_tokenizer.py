import pytest

from tests.support.lanes import identified, pool_of, scripted, smol_model
from tests.support.scripted_server import Http
from tests.support.vocabularies import smol_tokenizer
from worker.engine.lanes.tokenizer import TokenizerLane
from worker.protocol.job import JobError, TokenizeJob


def describe(peer, content):
    lane = TokenizerLane(smol_model(), pool_of(identified(peer)))
    return lane.prepare("id", TokenizeJob(content)).started().debug


@pytest.mark.parametrize(
    "text", ["", " Grüße, 世界\n", "<|im_start|>user", "word " * 9000], ids=len
)
def test_a_text_comes_back_from_its_ids(text):
    with scripted("ollama") as peer:
        ids = describe(peer, text)["input_ids"]
        assert ids == smol_tokenizer().encode(text).ids
        assert describe(peer, ids)["input_prompt"] == text


def test_an_unknown_id_is_refused_and_not_skipped():
    with scripted("ollama") as peer, pytest.raises(JobError, match="tokens has a token id outside"):
        describe(peer, [5, smol_tokenizer().get_vocab_size()])


def test_a_server_with_another_tokenizer_is_asked():
    with scripted("vllm") as peer:
        peer.pages["/tokenize"] = Http(200, {"tokens": [7, 8]})
        assert describe(peer, "Hello")["input_ids"] == [7, 8]
