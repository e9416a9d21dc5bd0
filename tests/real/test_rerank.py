"""A cross-encoder on llama.cpp. The worker is told nothing but the server's address."""

import pytest
import requests

from tests.real.fleet import SLOW_MODEL_PATIENCE, fleet_of
from tests.support.real_servers import RERANK_MODEL_ID, llama_router, llama_server

QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Bananas are rich in potassium.",
    "Berlin has a population of 3,520,031 registered inhabitants.",
    "New York City is famous for the Metropolitan Museum of Art.",
]


@pytest.fixture(scope="module", params=["the hub's tokenizer", "no hub"])
def fleet(request):
    settings = {"HF_HUB_OFFLINE": "1", "HF_HOME": "none"} if request.param == "no hub" else {}
    launch = llama_server("--reranking", model=RERANK_MODEL_ID)
    with launch as server, fleet_of(server, **settings) as running:
        yield running


def ask(fleet, path, directly=False, **fields):
    url = fleet.server.url if directly else fleet.hub.url
    headers = {"Authorization": f"Bearer {fleet.client.api_key}"}
    body = {"model": fleet.hub.model} | fields
    return requests.post(url + path, json=body, headers=headers, timeout=SLOW_MODEL_PATIENCE).json()


def test_scores_and_usage_are_the_servers_own(fleet):
    ours = ask(fleet, "/v1/rerank", query=QUERY, documents=DOCUMENTS)
    direct = ask(fleet, "/v1/rerank", directly=True, query=QUERY, documents=DOCUMENTS)
    assert ours["results"][0]["document"] == {"text": DOCUMENTS[1]}
    for mine, theirs in zip(ours["results"], direct["results"], strict=True):
        assert mine["index"] == theirs["index"]
        assert mine["relevance_score"] == pytest.approx(theirs["relevance_score"], abs=0.01)
    assert ours["usage"] == direct["usage"]


def test_it_is_not_taken_for_an_embedder_though_its_server_gives_vectors(fleet):
    assert ask(fleet, "/v1/embeddings", directly=True, input="Hi")["data"]
    assert "use /v1/rerank" in ask(fleet, "/v1/embeddings", input="Hi")["error"]["message"]


def test_a_document_that_is_too_long_is_named_or_cut(fleet):
    fields = {"query": QUERY, "documents": [DOCUMENTS[0], f"{DOCUMENTS[1]} " * 60]}
    error = ask(fleet, "/v1/rerank", **fields)["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "documents[1]")
    cut = ask(fleet, "/v1/rerank", truncate=True, **fields)
    assert [result["index"] for result in cut["results"]] == [1, 0]
    assert cut["usage"]["total_tokens"] > 512  # The long pair fills the context.


def test_tokens_are_the_servers_own(fleet):
    direct = ask(fleet, "/tokenize", directly=True, content=QUERY, add_special=True)["tokens"]
    assert ask(fleet, "/tokenize", prompt=QUERY)["tokens"] == direct
    assert ask(fleet, "/tokenize", content=QUERY)["tokens"] == direct[1:-1]
    assert ask(fleet, "/detokenize", tokens=direct[1:-2])["prompt"].strip() == QUERY[:-1].lower()
    assert ask(fleet, "/detokenize", tokens=[10**6])["error"]["param"] == "tokens"


def test_a_routers_reranker_is_known_before_it_is_loaded():
    models = {"ranker": RERANK_MODEL_ID, "spare": RERANK_MODEL_ID}
    launch = llama_router(models, "--reranking")
    with launch as server, fleet_of(server, OFFER_MODELS="ranker") as fleet:
        assert fleet.client.models.retrieve("ranker").task == "rerank"
        ranking = ask(fleet, "/v1/rerank", query=QUERY, documents=DOCUMENTS, top_n=1)
        assert [result["index"] for result in ranking["results"]] == [1]
