import pytest

from tests.support.lanes import identified, pool_of, scripted, smol_model
from tests.support.scripted_server import Http
from worker.engine.failures import ServerError
from worker.engine.lanes.rerank import RerankLane
from worker.protocol.job import JobError, RerankJob

ROUTE = "/v1/rerank"


@pytest.fixture
def peer(request):
    with scripted(getattr(request, "param", "vllm")) as server:
        yield server


def results(*pairs):
    rows = [{"index": index, "relevance_score": score} for index, score in pairs]
    return Http(200, {"results": rows, "usage": {"total_tokens": 9}})


def rank(peer, *documents, query="q"):
    server = identified(peer)
    lane = RerankLane(smol_model(), pool_of(server))
    generation = lane.prepare("id", RerankJob(query, list(documents)))
    list(generation.attempt(server))
    return generation.result()


@pytest.mark.parametrize(
    ("peer", "reply"),
    [
        ("vllm", results((1, 0.9), (0, -2))),
        ("llamacpp", results((1, 0.9), (0, -2))),
        (
            "sglang",
            Http(
                200,
                [
                    {"index": 1, "score": 0.9, "document": "b", "meta_info": {"prompt_tokens": 4}},
                    {"index": 0, "score": -2, "document": "a", "meta_info": {"prompt_tokens": 5}},
                ],
            ),
        ),
    ],
    indirect=["peer"],
)
def test_scores_are_in_the_documents_order(peer, reply):
    peer.pages[ROUTE] = reply
    result = rank(peer, "a", "b")
    assert (result.scores, result.usage.prompt_tokens) == ([-2, 0.9], 9)


@pytest.mark.parametrize("indices", [[], [0], [0, 0], [0, 2], [0, 1, 2]])
def test_missing_or_surplus_scores_are_the_servers_failure(peer, indices):
    peer.pages[ROUTE] = results(*((index, 0.5) for index in indices))
    with pytest.raises(ServerError, match="scores"):
        rank(peer, "a", "b")


def test_a_score_that_is_no_number_names_its_document(peer):
    peer.pages[ROUTE] = results((0, 0.5), (1, None))
    with pytest.raises(JobError, match=r"documents\[1\] is NaN"):
        rank(peer, "a", "b")


@pytest.mark.parametrize(("words", "param"), [(3000, "documents[1]"), (5000, "query")])
def test_an_overlong_pair_is_refused_though_the_server_would_cut_it(peer, words, param):
    peer.pages[ROUTE] = results((0, 0.5), (1, 0.5))
    with pytest.raises(JobError) as raised:
        rank(peer, "a", "word " * 3000, query="word " * words)
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", param)


@pytest.mark.parametrize(
    ("peer", "vector", "task"),
    [
        ("vllm", None, "rerank"),
        ("vllm", [0.6, 0.8], "embed"),  # It ranks by cosine too.
        ("sglang", [0.5], "rerank"),
        ("llamacpp", [0.6, 0.8], "rerank"),  # Its vectors mean nothing.
    ],
    indirect=["peer"],
)
def test_the_task_of_a_server_that_ranks(peer, vector, task):
    peer.pages[ROUTE] = results((0, 0.5))
    peer.embed = vector and (lambda body: [vector])
    assert identified(peer).find_task("name") == task
