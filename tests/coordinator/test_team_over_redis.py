"""Named keys, drains and the status of a fleet whose people use different coordinators."""

import uuid

import pytest

from tests.support.coordinator import PATIENCE, coordinator, wait_until
from tests.support.redis_server import RedisServer

CONFIG = """
[keys]
ops = { key = "secret-ops", admin = true }
chat = { key = "secret-chat" }
bulk = { key = "secret-bulk" }
capped = { key = "secret-capped", max_running = 2 }
urgent = { key = "secret-urgent", priority = "high" }
"""


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    (config := tmp_path_factory.mktemp("team") / "team.toml").write_text(CONFIG)
    with RedisServer() as redis:
        yield lambda: coordinator(
            REDIS_URL=redis.url, COORDINATOR_CONFIG_FILE=config, COORDINATOR_QUEUE_SIZE=4
        )


@pytest.fixture(scope="module")
def _shared_hubs(start):
    with start() as one, start() as other:
        yield one, other


@pytest.fixture
def hubs(_shared_hubs):
    one, other = _shared_hubs
    one.model = other.model = f"model-{uuid.uuid4().hex}"
    yield one, other
    assert "ERROR" not in one.log + other.log


def call(hub, key, path, body=None):
    headers = {"Authorization": f"Bearer secret-{key}"}
    method = "GET" if body is None else "POST"
    return hub.http.request(method, hub.url + path, json=body, headers=headers, timeout=PATIENCE)


def ask(hub, key, question=None, **fields):
    """The question is the key's name, unless it is given."""
    body = {"model": hub.model, "messages": [{"role": "user", "content": question or key}]}
    return hub.later(call, hub, key, "/v1/chat/completions", body | fields)


def model_status(hub):
    models = hub.get("/status").json()["models"]
    return next((model for model in models if model["name"] == hub.model), None)


def wait_for_queue(hubs, count):
    wait_until(lambda: all((model_status(hub) or {}).get("queued") == count for hub in hubs))


def wait_for_workers(hubs, *names):
    wait_until(lambda: all(hub.workers() == list(names) for hub in hubs))


def question_of(work):
    return work.job["messages"][0]["content"]


@pytest.mark.parametrize("host", [0, 1], ids=["worker at the flood", "worker at the chat"])
def test_a_flood_at_one_coordinator_costs_a_chat_at_another_one_slot(hubs, host):
    one, other = hubs
    worker = hubs[host].worker()
    wait_for_workers(hubs, "fake")
    answers = [ask(one, "bulk")]
    work = worker.take()
    answers += [ask(one, "bulk") for _ in range(4)]
    wait_for_queue(hubs, 4)
    assert ask(other, "bulk").result().status_code == 429
    answers += [ask(other, "chat", "low", priority="low"), ask(other, "chat"), ask(other, "urgent")]
    wait_for_queue(hubs, 7)
    order = []
    for _ in range(7):
        work.answer()
        order.append(question_of(work := worker.take()))
    work.answer()
    assert order == ["urgent", "chat", "bulk", "bulk", "bulk", "bulk", "low"]
    assert {answer.result().status_code for answer in answers} == {200}


def test_a_cap_holds_over_both_and_leaves_the_free_slots_to_others(hubs):
    one, other = hubs
    worker = one.worker(slots=8)
    wait_for_workers(hubs, "fake")
    answers = [ask(hub, "capped") for hub in hubs * 2]
    running = [worker.take(), worker.take()]
    wait_for_queue(hubs, 2)
    answers.append(ask(other, "chat"))
    assert question_of(worker.take().answer()) == "chat"
    for _ in range(2):
        assert worker.settle() == 0
        running.pop(0).answer()
        running.append(worker.take())
    for work in running:
        work.answer()
    assert {answer.result().status_code for answer in answers} == {200}


def test_a_drain_holds_wherever_the_worker_connects_next(hubs, start):
    one, other = hubs
    name = "gpu-é/1"
    worker = other.worker(name, slots=2)
    wait_for_workers(hubs, name)
    first = ask(one, "chat")
    work = worker.take()
    assert call(one, "ops", f"/admin/workers/{name}/drain", {}).ok
    second = ask(other, "chat")
    wait_for_queue(hubs, 1)
    work.answer()
    assert first.result().ok and worker.settle() == 0
    worker.vanish()

    with start() as late:
        late.model = one.model
        worker = late.worker(name)
        wait_until(lambda: [w["is_drained"] for w in model_status(one)["workers"]] == [True])
        assert worker.settle() == 0
        assert call(other, "ops", f"/admin/workers/{name}/resume", {}).ok
        worker.take().answer()
        assert second.result().ok


def test_trouble_at_one_is_shown_at_the_other(hubs):
    one, other = hubs
    worker = other.worker("gpu")
    wait_for_workers(hubs, "gpu")
    answer = ask(one, "chat", "private words")
    worker.take().fail("invalid_request", "private words are bad")
    request_id = answer.result().headers["X-Request-Id"]
    worker.vanish()

    def failures(key):
        listed = call(other, key, "/status").json()["failures"]
        return [(f["worker_name"], f["code"]) for f in listed if f["request_id"] == request_id]

    assert wait_until(lambda: failures("chat")) == failures("ops") == [("gpu", "invalid_request")]
    assert failures("bulk") == []
    assert "private" not in call(other, "ops", "/status").text + one.log + other.log
    wait_until(lambda: "gpu" in [w["name"] for w in one.get("/status").json()["absent_workers"]])
