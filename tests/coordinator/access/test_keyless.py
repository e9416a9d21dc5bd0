"""Without keys, only this machine's own programs get in."""

import pytest
import websocket

from tests.support.coordinator import PATIENCE, WORKER_KEY, coordinator
from worker.coordinator.access.origins import is_loopback_host

FROM_AFAR = [
    {"Host": "other.example"},
    {"X-Forwarded-For": "192.0.2.1"},
    {"x-forwarded-proto": "https"},
    {"Forwarded": "for=192.0.2.1"},
    {"X-Real-IP": "192.0.2.1"},
    {"Via": "1.1 proxy"},
]


def handshake(hub, headers):
    others = {"X-API-Key": WORKER_KEY, "X-Protocol-Version": "1"} | headers
    host = others.pop("Host", None)
    try:
        url = f"{hub.backend_url}/workers/work"
        options = {"timeout": PATIENCE, "http_no_proxy": ["*"]}
        websocket.create_connection(url, header=others, host=host, **options).shutdown()
    except websocket.WebSocketBadStatusException as error:
        return error.status_code
    return 101


def test_loopback_hosts():
    ours = ["localhost", "LOCALHOST.:80", "app.localhost:1", "127.0.0.2:8000", "[::1]:8000"]
    others = ["", "localhost.example", "127.0.0.1.example", "notlocalhost", "0.0.0.0", "[::1"]
    assert list(filter(is_loopback_host, ours + others)) == ours


@pytest.mark.parametrize("unset", ["CLIENT_API_KEYS", "WORKER_API_KEYS"])
def test_the_side_without_keys_is_closed_to_proxies_and_other_host_names(unset):
    with coordinator(**{unset: ""}) as hub:
        assert hub.get("/status").ok and handshake(hub, {}) == 101
        for headers in FROM_AFAR:
            assert handshake(hub, headers) == (403 if unset == "WORKER_API_KEYS" else 101)
            for route in ("/", "/status", "/metrics", "/v1/models"):
                response = hub.http.get(hub.url + route, headers=headers, timeout=PATIENCE)
                assert response.status_code == (403 if unset == "CLIENT_API_KEYS" else 200)
                assert response.ok or "set CLIENT_API_KEYS" in response.text
        reasons = [worker["reason"] for worker in hub.get("/status").json()["absent_workers"]]
        assert any("set WORKER_API_KEYS" in r for r in reasons) == (unset == "WORKER_API_KEYS")
