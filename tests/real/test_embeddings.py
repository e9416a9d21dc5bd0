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
    with pytest.raises(openai.BadRequestError):
        fleet.client.embeddings.create(model=fleet.hub.model, input="word " * 600)


def test_a_chat_is_sent_to_the_right_route(fleet):
    with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
        fleet.chat(FRANCE)
