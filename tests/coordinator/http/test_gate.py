"""What holds for every request: ids, the log, keys and their rules, and browsers' origins."""

import json
import uuid
from functools import partial
from unittest.mock import patch

import pytest

from tests.support.coordinator import CLIENT_KEY, MODEL, coordinator, wait_until
from worker.coordinator.access.keys import digest
from worker.coordinator.frontends.endpoints import ENDPOINTS

APP = "https://app.example"
CHAT = "/v1/chat/completions"
PRIVATE = "my private words"
CONFIG = f"""
[keys.ops]
key = "secret-ops"
admin = true

[keys.chat]
key = "secret-chat"

[keys.narrow]
key = "secret-narrow"
models = ["small"]

[keys.capped]
key = "secret-capped"
max_running = 1

[keys.urgent]
key = "secret-urgent"
priority = "high"

[models."{MODEL}"]
aliases = ["small"]
"""


@pytest.fixture(scope="module")
def _shared_hub(tmp_path_factory):
    (config := tmp_path_factory.mktemp("team") / "team.toml").write_text(CONFIG)
    with coordinator(
        COORDINATOR_CONFIG_FILE=config,
        COORDINATOR_ALLOWED_ORIGINS=f"http://other.example, {APP}/",
        COORDINATOR_IGNORE_FIELDS="first, second",
        LOG_FORMAT="json",
    ) as hub:
        yield hub


@pytest.fixture
def hub(_shared_hub):
    _shared_hub.model = f"model-{uuid.uuid4().hex}"
    yield _shared_hub
    assert "secret-" not in _shared_hub.log + _shared_hub.get("/metrics").text
    assert PRIVATE not in _shared_hub.log


def call(hub, key, path, body=None, method=None, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers["Authorization"] = key and f"Bearer secret-{key}"
    method = method or ("GET" if body is None else "POST")
    return hub.http.request(method, hub.url + path, json=body, headers=headers, timeout=30)


def chat(hub, content=PRIVATE, **fields):
    return {"model": hub.model, "messages": [{"role": "user", "content": content}]} | fields


def admins_metric(hub, name, **labels):
    with patch.dict(hub.http.headers, Authorization="Bearer secret-ops"):
        return hub.metric(name, **labels)


def logged(hub, request_id):
    def lines():
        every = map(json.loads, hub.log.split("\n")[:-1])
        return [
            line for line in every if line.get("request_id") == request_id and "outcome" in line
        ]

    [line] = wait_until(lines)
    return line


def queued(hub, count):
    wait_until(lambda: hub.metric("coordinator_requests_queued") == count)


@pytest.mark.parametrize("stream", [False, True])
def test_one_id_is_on_the_response_and_in_the_log(hub, stream):
    first, body = hub.worker("größe-1"), chat(hub, stream=stream)
    pending = hub.later(call, hub, "chat", CHAT, body, X_Request_Id=hub.model)
    first.take().start().token("Hel")
    second = hub.worker("two")
    first.vanish()
    second.take().start().token("lo").finish(usage={"prompt_tokens": 5, "completion_tokens": 2})
    assert pending.result().headers["X-Request-Id"] == hub.model
    assert ": worker" not in pending.result().text
    line = logged(hub, hub.model)
    expected = {"key": "chat", "model": hub.model, "workers": "größe-1,two", "outcome": "ok"}
    assert line.items() >= (expected | {"prompt_tokens": 5, "completion_tokens": 2}).items()
    assert line["wait_ms"] <= line["first_token_ms"] <= line["total_ms"]
    assert '"chat"' not in hub.get("/metrics").text + call(hub, "chat", "/metrics").text
    assert hub.metric("coordinator_requests_total", outcome="ok") == 1
    assert admins_metric(hub, "coordinator_key_requests_total", key="chat", outcome="ok") == 1


@pytest.mark.parametrize("offered", ["", "a b", "x" * 129, "é", "<b>", "a\tkey=ops"])
def test_an_unsafe_id_is_replaced(hub, offered):
    made = call(hub, None, "/health", X_Request_Id=offered).headers["X-Request-Id"]
    assert (len(made), made.isalnum()) == (24, True)


@pytest.mark.parametrize(
    ("key", "path", "body", "status", "code"),
    [
        ("wrong", CHAT, {}, 401, "invalid_api_key"),
        ("chat", CHAT, {"model": "m", "messages": [{"role": PRIVATE}]}, 400, "invalid_request"),
        ("chat", CHAT, {"model": "m", "messages": [], PRIVATE: 1}, 400, "invalid_request"),
        ("chat", "/v2/chat?key=secret-chat", {}, 404, "not_found"),
        ("chat", CHAT, None, 405, "method_not_allowed"),
    ],
)
def test_a_refusal_has_an_id_a_log_line_and_cors(hub, key, path, body, status, code):
    response = call(hub, key, path, body, Origin=APP)
    assert (response.status_code, response.json()["error"]["code"]) == (status, code)
    assert response.headers["Access-Control-Allow-Origin"] == APP
    line = logged(hub, response.headers["X-Request-Id"])
    assert (line["outcome"], line["code"]) == ("refused", code)


def test_an_unknown_route_lists_the_known_ones(hub):
    message = call(hub, None, "/v1/v1/models").json()["error"]["message"]
    assert "GET /v1/models," in message
    assert all(f"POST {endpoint.paths[0]}," in message for endpoint in ENDPOINTS)


def test_anthropics_routes_take_its_header_and_refuse_in_its_shape(hub):
    assert call(hub, None, "/v1/models", x_api_key="secret-chat").ok
    assert call(hub, "wrong", "/v1/models", x_api_key="secret-chat").ok
    refusals = {
        "authentication_error": call(hub, None, "/v1/messages", {}, x_api_key="wrong"),
        "not_found_error": call(hub, "chat", "/v1/messages/batches", {}),
        "permission_error": call(hub, "narrow", "/v1/messages", chat(hub, max_tokens=1)),
        "request_too_large": call(hub, "chat", "/v1/messages", {"system": " " * 2**24}),
    }
    for kind, response in refusals.items():
        assert (response.json()["type"], response.json()["error"]["type"]) == ("error", kind)


def test_a_hang_up_counts_under_its_key(hub):
    worker = hub.worker()
    connection = hub.ask_without_reading(stream=True)
    worker.take().start(prompt_tokens=7).token("Three", tokens=3)
    assert connection.getresponse().readline()
    connection.close()
    metric = partial(admins_metric, hub, key=f"unnamed:{digest(CLIENT_KEY)[:8]}")
    wait_until(lambda: metric("coordinator_key_requests_total", outcome="cancelled"))
    assert metric("coordinator_key_tokens_total", kind="prompt") == 7
    assert metric("coordinator_key_tokens_total", kind="completion") == 3


def test_a_key_has_only_its_models_under_any_of_their_names(hub):
    hub.worker()
    assert call(hub, "narrow", CHAT, chat(hub)).json()["error"]["code"] == "model_not_allowed"
    assert call(hub, "narrow", f"/v1/models/{hub.model}").status_code == 404
    hub.model = MODEL
    worker = hub.worker()
    pending = hub.later(call, hub, "narrow", CHAT, chat(hub, model="small"))
    worker.take().answer("Hi")
    assert pending.result().json()["model"] == "small"
    cards = call(hub, "narrow", "/v1/models").json()["data"]
    assert [card["id"] for card in cards] == [MODEL, "small"]
    assert [model["name"] for model in call(hub, "narrow", "/status").json()["models"]] == [MODEL]


def test_a_keys_priority_and_cap_reach_the_queue(hub):
    worker = hub.worker(slots=2)
    asked = [hub.later(call, hub, "capped", CHAT, chat(hub)) for _ in range(2)]
    capped = worker.take()
    queued(hub, 1)
    asked.append(hub.later(call, hub, "chat", CHAT, chat(hub)))
    work = worker.take()
    waiting = {
        "low": ("urgent", {"priority": "low"}),
        "normal": ("chat", {}),
        "high": ("urgent", {}),
    }
    for count, (word, (key, fields)) in enumerate(waiting.items(), 2):
        asked.append(hub.later(call, hub, key, CHAT, chat(hub, word, **fields)))
        queued(hub, count)
    for word in reversed(waiting):
        work.answer("Done")
        work = worker.take()
        assert work.job["messages"][0]["content"] == word
    work.answer("Done")
    capped.answer("Done")
    worker.take().answer("Done")
    assert all(each.result().ok for each in asked)


def test_a_failure_is_shown_to_its_key_and_to_admins(hub):
    worker = hub.worker("gpu")
    pending = hub.later(call, hub, "chat", CHAT, chat(hub), X_Request_Id=hub.model)
    for _ in range(2):
        worker.take().start().fail("failed", f"cannot read {PRIVATE}")
    assert pending.result().status_code == 502

    def seen_by(key):
        status = call(hub, key, "/status")
        assert PRIVATE not in status.text
        failures = status.json()["failures"]
        return [(f["worker_name"], f["code"]) for f in failures if f["request_id"] == hub.model]

    assert seen_by("chat") == seen_by("ops") == [("gpu", "generation_failed")]
    assert seen_by("urgent") == []


def test_only_an_admin_drains_a_worker(hub):
    worker, path = hub.worker("rack/1ü"), "/admin/workers/rack%2F1%C3%BC"
    assert [call(hub, key, f"{path}/drain", {}).status_code for key in (None, "chat")] == [401, 403]
    assert call(hub, "ops", "/admin/workers/nobody/drain", {}).status_code == 404
    assert call(hub, "ops", f"{path}/drain", {}).json() == {"name": "rack/1ü", "is_drained": True}
    pending = hub.ask_later()
    queued(hub, 1)
    assert call(hub, "ops", f"{path}/resume", {}).ok
    worker.take().answer("Back")
    assert pending.result().choices[0].message.content == "Back"


def test_a_request_that_kills_servers_is_not_to_be_retried(hub):
    worker = hub.worker()
    pending = hub.later(call, hub, "chat", CHAT, chat(hub))
    for _ in range(3):
        worker.take().start().fail("server_died")
    response = pending.result()
    assert (response.status_code, response.headers["x-should-retry"]) == (502, "false")


def test_listed_fields_are_dropped_and_others_refused(hub):
    worker = hub.worker()
    assert call(hub, "chat", CHAT, chat(hub, third=1)).json()["error"]["param"] == "third"
    pending = hub.later(call, hub, "chat", CHAT, chat(hub, first=1, second=2))
    worker.take().answer("Fine")
    assert pending.result().ok


def test_only_an_allowed_page_passes_a_preflight_and_reads_a_stream(hub):
    asked = {"method": "OPTIONS", "Access_Control_Request_Headers": "x-api-key, x-stainless-os"}
    allowed = call(hub, None, CHAT, Origin=APP, **asked)
    assert (allowed.status_code, allowed.headers["Access-Control-Allow-Origin"]) == (204, APP)
    assert allowed.headers["Access-Control-Allow-Headers"] == "x-api-key, x-stainless-os"
    assert call(hub, None, CHAT, Origin=f"{APP}.org", **asked).status_code == 403
    other = call(hub, "chat", "/v1/models", Origin=f"{APP}.org")
    assert other.ok
    assert ("Access-Control-Allow-Origin" in other.headers, other.headers["Vary"]) == (
        False,
        "Origin",
    )
    worker = hub.worker()
    pending = hub.later(call, hub, "chat", CHAT, chat(hub, stream=True), Origin=APP)
    worker.take().answer("Hi")
    assert pending.result().headers["Access-Control-Allow-Origin"] == APP
    assert "X-Request-Id" in pending.result().headers["Access-Control-Expose-Headers"]


def test_without_keys_foreign_pages_are_refused_but_workers_are_not():
    with coordinator(CLIENT_API_KEYS="", COORDINATOR_ALLOWED_ORIGINS=APP) as hub:
        hub.worker()
        statuses = {
            "null": 403,
            "https://other.example": 403,
            APP: 400,
            "http://localhost:3000": 400,
        }
        for origin, status in statuses.items():
            assert call(hub, None, CHAT, {}, Origin=origin).status_code == status
        assert call(hub, None, "/status", Origin="null").status_code == 403
        assert call(hub, None, "/health", Origin="null").json() == {"status": "ok"}
        assert call(hub, None, "/admin/workers/fake/drain", {}).status_code == 403
