import gzip
import json
import zlib
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import pytest

from tests.support.coordinator import coordinator, wait_until
from worker.coordinator.http.bodies import (
    MAX_BODY_BYTES,
    MAX_CONTAINERS,
    MAX_VALUES,
    count_values,
)
from worker.coordinator.http.budget import BODY_BUDGET_BYTES, Share, body_budget
from worker.coordinator.http.errors import RefusalError

MIB = 2**20


@pytest.fixture(scope="module")
def hub():
    with coordinator() as hub:
        yield hub


def post(hub, body, encoding="identity"):
    return hub.http.post(
        f"{hub.url}/v1/chat/completions", body, headers={"Content-Encoding": encoding}
    )


def chat(hub, content="Hi", **fields):
    body = {"model": hub.model, "messages": [{"role": "user", "content": content}]}
    return json.dumps(body | fields).encode()


def fill(budget, key_name, size):
    """Takes shares of this size until one is refused."""
    shares = []
    with pytest.raises(RefusalError, match="Try again"):
        while True:
            (share := Share(budget, key_name)).grow_to(size)
            shares.append(share)
    return shares


@pytest.mark.parametrize("size", [15 * MIB, MIB, 50_000])
def test_large_bodies_leave_room_for_small_ones_and_for_other_keys(size):
    budget = body_budget()
    shares = fill(budget, "flood", size)
    assert BODY_BUDGET_BYTES / 2 < len(shares) * size < BODY_BUDGET_BYTES
    shares += (small := fill(budget, "flood", 5000))
    shares += (others := fill(budget, "other", MIB))
    assert small and others
    for share in shares:
        share.shrink_to(0)
    assert (budget.free, +budget.held) == (BODY_BUDGET_BYTES, {})


def test_only_marks_outside_strings_are_values():
    text = '[{,\\"' * MAX_VALUES + "\\"
    assert count_values(json.dumps([text, text, list(range(5000))]).encode()) == 5003


@pytest.mark.parametrize(
    ("value", "count"),
    [(b"[]", MAX_CONTAINERS), (b"{}", MAX_CONTAINERS), (b"1", MAX_VALUES), (b'""', MAX_VALUES)],
)
def test_a_body_of_tiny_values_is_refused_before_it_is_parsed(hub, value, count):
    body = b'{"a":"\\\\","messages":[%bNaN]}' % ((value + b",") * count)
    response = post(hub, gzip.compress(body), "gzip")
    assert response.status_code == 413
    assert "values or strings" in response.json()["error"]["message"]


def test_compressed_and_chunked_bodies_work_up_to_the_same_limit(hub):
    hub.model = "compressed"
    worker = hub.worker()
    for encoding, pack in [
        ("gzip", gzip.compress),
        ("deflate", zlib.compress),
        ("deflate", lambda body: zlib.compress(body, wbits=-zlib.MAX_WBITS)),  # As .NET sends it.
        ("identity", lambda body: iter([body])),
    ]:
        pending = hub.later(post, hub, pack(chat(hub, "é" * 50_000)), encoding)
        assert worker.take().answer("Fine").job["messages"][0]["content"] == "é" * 50_000
        assert pending.result().ok
        assert post(hub, pack(b" " * (MAX_BODY_BYTES + 1)), encoding).status_code == 413
    packed = gzip.compress(chat(hub))
    for broken in (packed[:-9], packed + b"more", b"plain"):
        assert post(hub, broken, "gzip").json()["error"]["message"] == "The body could not be read."
    assert post(hub, packed, "br").status_code == 415


def test_what_could_never_fit_is_not_told_to_try_again():
    with pytest.raises(RefusalError) as error:
        Share(body_budget(), "key").grow_to(BODY_BUDGET_BYTES // 2 + 1)
    assert error.value.problem.status == 413


def test_a_request_holds_its_share_while_its_jobs_wait(hub):
    def add(queued, **fields):
        clients.append(hub.ask_without_reading(**fields))
        wait_until(lambda: hub.metric("coordinator_requests_queued") == queued)

    hub.model, clients = "large", []
    worker = hub.worker()
    add(0)
    worker.take()
    large = {"messages": [{"role": "user", "content": "x" * 15 * MIB}], "n": 2}
    for queued in (1, 2, 3):
        add(queued, **large)
    refused = post(hub, chat(hub, **large))
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    add(4)
    clients[1].close()
    wait_until(lambda: hub.metric("coordinator_requests_queued") == 3)
    add(4, **large)
    for client in clients:
        client.close()


def test_sixty_of_the_costliest_bodies_take_under_a_gibibyte():
    with coordinator(COORDINATOR_QUEUE_TIMEOUT=3) as hub, ThreadPoolExecutor(60) as threads:
        hub.worker(slots=0)
        body = chat(hub, "😀" + "x" * 15 * MIB)
        flood = [threads.submit(post, hub, body) for _ in range(60)]
        memory, peak = psutil.Process(hub.process.pid).memory_info, 0
        while wait(flood, timeout=0.02).not_done:
            peak = max(peak, memory().rss)
        assert {each.result().status_code for each in flood} == {429, 503}
        assert peak < 1024 * MIB
