import pytest

from tests.support.frontends import Route
from worker.coordinator.frontends.embeddings import MAX_INPUTS
from worker.coordinator.service import Finished
from worker.protocol.job import RerankJob

RERANK = Route("/v1/rerank", query="q", documents=["a", {"text": "b"}, "c"])
SCORED = Finished("eos_token", None, scores=[0.1, 0.9, 0.1])


def test_the_longest_list_is_still_one_job():
    documents = ["a"] * MAX_INPUTS
    assert RERANK.job(documents=documents, truncate=True) == RerankJob("q", documents, True)


def test_the_best_come_first_and_ties_keep_their_order():
    _, whole = RERANK.answer([SCORED])
    ranked = [(each["index"], each["document"]["text"]) for each in whole["results"]]
    assert ranked == [(1, "b"), (0, "a"), (2, "c")]


def test_top_n_without_documents():
    _, whole = RERANK.answer([SCORED], top_n=1, return_documents=False)
    assert whole["results"] == [{"index": 1, "relevance_score": 0.9}]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("query", ""),
        ("documents", []),
        ("documents", ["a", ""]),
        ("documents", ["a"] * (MAX_INPUTS + 1)),
        ("top_n", -1),
        ("max_chunks_per_doc", 2),
    ],
)
def test_bad_input_is_refused_by_name(field, value):
    assert RERANK.refusal(**{field: value}).param == field
