import math
import struct

import pytest

from tests.support import dialects
from tests.support.lanes import identified, pool_of, scripted, smol_model
from tests.support.scripted_server import Http, always
from worker.engine.failures import ServerError
from worker.engine.lanes.embeddings import EmbeddingLane
from worker.protocol.job import EmbedJob, JobError

EMBEDDERS = [name for name, speaker in dialects.ALL.items() if speaker.embedding_route]
EVERY_EMBEDDER = pytest.mark.parametrize("peer", EMBEDDERS, indirect=True)


@pytest.fixture
def peer(request):
    with scripted(getattr(request, "param", "vllm")) as server:
        server.embed = lambda body: [[len(text), 0.5] for text in body["input"]]
        yield server


def embed(peer, *inputs, dimensions=None, model=None, first_input=0):
    server = identified(peer)
    job = EmbedJob(list(inputs), dimensions, first_input)
    generation = EmbeddingLane(model or smol_model(), pool_of(server)).prepare("id", job)
    assert not list(generation.attempt(server)) and generation.is_done
    return generation.result()


def numbers(result):
    return [struct.unpack("<2f", vector) for vector in result.embeddings]


@EVERY_EMBEDDER
def test_vectors_keep_their_order_and_the_server_counts(peer):
    result = embed(peer, "a", "three")
    assert numbers(result) == [(1, 0.5), (5, 0.5)]
    assert result.usage.prompt_tokens == dialects.PROMPT_TOKENS


@EVERY_EMBEDDER
def test_token_ids_pass_where_the_server_takes_them(peer):
    if peer.dialect.takes_ids:
        assert numbers(embed(peer, [5, 6, 7])) == [(3, 0.5)]
    else:
        with pytest.raises(JobError, match="no token ids"):
            embed(peer, [5, 6, 7])


@EVERY_EMBEDDER
def test_dimensions_are_honoured_or_declined(peer):
    with pytest.raises(JobError, match="dimensions is not supported"):
        embed(peer, "a", dimensions=1)
    peer.embed = lambda body: [[0.5] * body.get("dimensions", 2)]
    assert embed(peer, "a", dimensions=1).embeddings == [struct.pack("<f", 0.5)]


@pytest.mark.parametrize("item", ["word " * 5000, [5] * 4097], ids=["text", "ids"])
def test_overlong_input_is_refused_though_the_server_would_cut_it(peer, item):
    assert numbers(embed(peer, [5] * 4096)) == [(4096, 0.5)]
    with pytest.raises(JobError) as raised:
        embed(peer, "a", item)
    assert raised.value.code == "context_length_exceeded"


def test_max_input_length_holds(peer):
    model = smol_model(max_input_length=20)
    assert numbers(embed(peer, [5] * 20, model=model)) == [(20, 0.5)]
    with pytest.raises(JobError, match="longer than the 20 tokens"):
        embed(peer, [5] * 21, model=model)


@pytest.mark.parametrize("vectors", [[], [[1.0]], [[1.0], [1.0, 2.0]], [[], []]])
def test_missing_or_uneven_vectors_are_the_servers_failure(peer, vectors):
    peer.embed = lambda body: vectors
    with pytest.raises(ServerError, match="2 vectors"):
        embed(peer, "a", "b")


@pytest.mark.parametrize("number", [math.nan, -math.inf, None])
def test_a_vector_that_is_not_finite_is_an_error_that_names_its_input(peer, number):
    rows = [{"index": 0, "embedding": [1, 0]}, {"index": 1, "embedding": [0, number]}]
    peer.embed = lambda body: Http(200, {"data": rows})
    with pytest.raises(JobError, match=r"input\[65\] holds NaN"):
        embed(peer, "a", "b", first_input=64)


@pytest.mark.parametrize("peer", ["ollama"], indirect=True)
@pytest.mark.parametrize(
    "words",
    [
        "failed to encode response: json: unsupported value: NaN",
        "embedding contains NaN or Inf values",
    ],
)
def test_the_input_is_found_where_the_server_fails_a_whole_batch_for_nan(peer, words):
    failure = Http(500, {"error": words})
    peer.embed = lambda body: failure if "b" in body["input"] else [[1, 0]] * len(body["input"])
    with pytest.raises(JobError, match=r"input\[65\] holds NaN"):
        embed(peer, "a", "b", "c", first_input=64)


@pytest.mark.parametrize("peer", ["llamacpp"], indirect=True)
def test_input_over_llama_cpps_batch_is_not_the_servers_fault(peer):
    words = "input (600 tokens) is too large to process. increase the physical batch size"
    peer.embed = lambda body: Http(500, {"error": {"message": words, "code": 500}})
    with pytest.raises(JobError, match=r"input\[64\] is too long.*physical batch") as raised:
        embed(peer, "a", first_input=64)
    assert raised.value.code == "context_length_exceeded"


@pytest.mark.parametrize("peer", ["vllm", "sglang"], indirect=True)
def test_a_server_with_an_embedding_route_embeds(peer):
    assert identified(peer).find_task("name") == "embed"
    peer.embed = None
    assert identified(peer).find_task("name") == "generate"
    assert not peer.calls


@pytest.mark.parametrize("peer", ["openai", "llamacpp"], indirect=True)
@pytest.mark.parametrize("status", [404, 500])
def test_a_server_that_does_both_is_not_judged_by_its_models_name(peer, status):
    assert identified(peer).find_task("Qwen/Qwen3-Embedding-0.6B") is None
    peer.script = always(Http(status))
    assert identified(peer).find_task("name") == "embed"
    peer.embed = None
    assert identified(peer).find_task("name") == "generate"


@pytest.mark.parametrize("peer", ["ollama"], indirect=True)
def test_ollama_embeds_with_any_model_so_its_capabilities_decide(peer):
    assert identified(peer).find_task("name") == "generate"
    peer.pages["/api/show"] = Http(200, {"capabilities": ["embedding"]})
    assert identified(peer).find_task("name") == "embed"


def test_a_busy_server_leaves_the_task_open(peer):
    peer.embed = lambda body: Http(503)
    with pytest.raises(ServerError):
        identified(peer).find_task("name")


def test_truncate_cuts_to_what_the_server_takes_and_leaves_the_rest(peer):
    def vectors(body):
        if max(map(len, body["input"])) > 100:
            return Http(400, {"error": "This model's maximum context length is 25 tokens"})
        return [[len(text), 0.5] for text in body["input"]]

    peer.embed, server = vectors, identified(peer)
    job = EmbedJob(["a", "word " * 9000, "three"], truncate=True)
    generation = EmbeddingLane(smol_model(), pool_of(server)).prepare("id", job)
    list(generation.attempt(server))
    assert numbers(generation.result()) == [(1, 0.5), (100, 0.5), (5, 0.5)]
