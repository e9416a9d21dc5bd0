import base64
import contextlib
import http.client
import json
import struct

import pytest

from tests.support.coordinator import CLIENT_KEY, coordinator, wait_until
from tests.support.frontends import Route
from worker.coordinator.frontends.embeddings import JOB_INPUTS, MAX_INPUTS
from worker.protocol.job import EmbedJob

EMBEDDINGS = Route("/v1/embeddings")


def embedder(hub, name, slots):
    return hub.worker(name, slots, task="embed")


def embed(work):
    inputs = work.job["inputs"]
    vectors = [base64.b64encode(struct.pack("<2f", int(text), 0.5)).decode() for text in inputs]
    usage = {"prompt_tokens": len(inputs), "completion_tokens": 0}
    work.start().finish(embeddings=vectors, usage=usage)


@pytest.mark.parametrize("fields", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_a_long_list_keeps_its_order_though_a_worker_dies(hub, fields):
    doomed, survivor = embedder(hub, "doomed", 1), embedder(hub, "survivor", 2)
    numbers = range(2 * JOB_INPUTS + 1)
    create = hub.openai.embeddings.create
    pending = hub.later(create, model=hub.model, input=[*map(str, numbers)], **fields)
    doomed.take().start()
    for work in reversed([survivor.take(), survivor.take()]):
        embed(work)
    doomed.vanish()
    embed(survivor.take())
    reply = pending.result()
    assert [(row.index, row.embedding) for row in reply.data] == [(n, [n, 0.5]) for n in numbers]
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (len(numbers), len(numbers))


@pytest.mark.parametrize(
    ("given", "inputs"),
    [("a", ["a"]), (["a", "b"], ["a", "b"]), ([0, 1], [[0, 1]]), ([[0], [1]], [[0], [1]])],
)
def test_each_form_of_input(given, inputs):
    assert EMBEDDINGS.job(input=given, dimensions=8, user="me") == EmbedJob(inputs, 8)


@pytest.mark.parametrize(
    "given", [None, "", [], ["a", ""], [[]], ["a", 1], ["a"] * (MAX_INPUTS + 1)]
)
def test_bad_input_is_refused_by_name(given):
    assert EMBEDDINGS.refusal(input=given).param == "input"


def test_long_vectors_hold_a_share_of_the_budget_until_their_client_leaves():
    vector = base64.b64encode(struct.pack("<f", 0.1) * 25_000).decode()

    def ask(model, inputs):
        """Only its first job is answered."""
        hub.model = model
        worker = embedder(hub, model, 1)
        client = http.client.HTTPConnection(hub.address, timeout=30)
        body = json.dumps({"model": model, "input": ["a"] * inputs})
        client.request("POST", "/v1/embeddings", body, {"Authorization": f"Bearer {CLIENT_KEY}"})
        worker.take().start().finish(embeddings=[vector] * JOB_INPUTS)
        worker.settle()
        return contextlib.closing(client)

    def has_ended(model, outcome):
        return hub.metric("coordinator_requests_total", model=model, outcome=outcome)

    with coordinator() as hub:
        with ask("first", MAX_INPUTS), ask("second", MAX_INPUTS) as second:  # 196 MiB each.
            refusal = second.getresponse()
            assert (refusal.status, refusal.headers["Retry-After"]) == (429, "1")
            assert b"large responses" in refusal.read()
            with ask("small", JOB_INPUTS) as small, small.getresponse() as unread:
                assert unread.status == 200
        wait_until(lambda: has_ended("first", "cancelled") and has_ended("small", "cancelled"))
        with ask("third", MAX_INPUTS):
            assert not has_ended("third", "queue_full")
        assert "ERROR" not in hub.log
