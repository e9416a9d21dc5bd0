"""MiniLM's vectors are the same through the fleet as directly."""

import numpy as np
import openai
import pytest

from tests.real.fleet import FRANCE, fleet_of
from tests.support.real_servers import EMBEDDING_MODEL_ID, llama_server, ollama_server

TEXTS = ["A cat sleeps on the sofa.", "Interest rates rose again.", "A kitten naps on the couch."]


@pytest.fixture(scope="module", params=["llama.cpp", "ollama"])
def fleet(request):
    """The worker is told nothing but the server's address."""
    if request.param == "ollama":
        launch = ollama_server({"minilm": EMBEDDING_MODEL_ID})
    else:
        launch = llama_server("--embeddings", model=EMBEDDING_MODEL_ID)
    with launch as server, fleet_of(server) as running:
        yield running


def vectors(response):
    assert [item.index for item in response.data] == list(range(len(response.data)))
    return np.array([item.embedding for item in response.data])


@pytest.mark.parametrize(
    "fields",
    [
        {"input": TEXTS[0], "encoding_format": "float"},
        {"input": [f"{number}: {text}" for number in range(50) for text in TEXTS]},  # In base64.
    ],
    ids=["one text", "a long list"],
)
def test_vectors_and_usage_are_the_servers_own(fleet, fields):
    ours = fleet.client.embeddings.create(model=fleet.hub.model, **fields)
    direct = fleet.direct.embeddings.create(model=fleet.hub.model, **fields)
    np.testing.assert_allclose(vectors(ours), vectors(direct), atol=1e-3)  # Batches round.
    assert ours.usage == direct.usage


def test_texts_that_mean_the_same_are_close(fleet):
    cat, rates, kitten = vectors(fleet.client.embeddings.create(model=fleet.hub.model, input=TEXTS))
    assert cat @ kitten > 0.5 > cat @ rates


def test_a_text_that_is_too_long_is_refused_and_not_cut(fleet):
    with pytest.raises(openai.BadRequestError, match=r"input\[1\] is (too )?long"):
        fleet.client.embeddings.create(model=fleet.hub.model, input=[TEXTS[0], "word " * 600])


def test_with_truncate_such_a_text_counts_as_far_as_the_model_reads(fleet):
    start, create = "cat " * 520, fleet.client.embeddings.create
    texts = [start + "interest rates " * 200, TEXTS[1]]
    cut = create(model=fleet.hub.model, input=texts, extra_body={"truncate": True})
    fitting = create(model=fleet.hub.model, input=["cat " * 508, TEXTS[1]])
    np.testing.assert_allclose(vectors(cut), vectors(fitting), atol=5e-3)
    assert 0 <= cut.usage.prompt_tokens - fitting.usage.prompt_tokens <= 2


def test_a_chat_is_sent_to_the_right_route(fleet):
    with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
        fleet.chat(FRANCE)
