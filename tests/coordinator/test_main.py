import ssl
import subprocess
import sys

import openai
import pytest
import trustme

from tests.support.coordinator import (
    CLIENT_KEY,
    PATIENCE,
    WORKER_KEY,
    clean_environment,
    coordinator,
    wait_until,
)
from tests.support.daemon import daemon

PUBLIC = "0.0.0.0:0"


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"COORDINATOR_ADDRESS": PUBLIC, "WORKER_API_KEYS": "a" * 16}, "CLIENT_API_KEYS"),
        ({"COORDINATOR_ADDRESS": PUBLIC, "CLIENT_API_KEYS": "a" * 16}, "WORKER_API_KEYS"),
        ({"COORDINATOR_ADDRESS": PUBLIC, "WORKER_API_KEYS": "0000"}, "openssl rand"),
        ({"COORDINATOR_ADDRESS": "127.0.0.1:0", "CLIENT_API_KEYS": " , "}, "CLIENT_API_KEYS"),
        ({"COORDINATOR_TLS_CERT_FILE": "missing.pem"}, "COORDINATOR_TLS_CERT_FILE"),
        ({"COORDINATOR_TLS_KEY_FILE": "key.pem"}, "COORDINATOR_TLS_CERT_FILE"),
        ({"COORDINATOR_ADDRESS": "127.0.0.1:0", "REDIS_URL": "valkey:6379"}, "REDIS_URL"),
    ],
)
def test_it_will_not_start_open_by_mistake(settings, named, tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "worker", "coordinator"],
        env=clean_environment(**settings),
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert result.returncode == 2
    assert named in result.stderr
    assert "Traceback" not in result.stderr


def test_loopback_needs_no_keys():
    with coordinator(WORKER_API_KEYS="", CLIENT_API_KEYS="") as hub:
        hub.http.headers.clear()
        hub.worker(key="0000")
        assert hub.models() == [hub.model]


def test_clients_need_one_of_their_own_keys_but_probes_need_none():
    with coordinator(CLIENT_API_KEYS="one, two") as hub:
        for key, status in {"one": 200, "two": 200, "one, two": 401, WORKER_KEY: 401}.items():
            hub.http.headers["Authorization"] = f"Bearer {key}"
            assert hub.get("/v1/models").status_code == status
            assert hub.get("/status").status_code == status
        assert hub.get("/healthz").ok
        assert hub.get("/metrics").ok
        assert hub.get("/readyz").ok
        with pytest.raises(openai.AuthenticationError):
            hub.ask_later().result()


def test_keys_follow_their_files_and_an_emptied_file_opens_nothing(tmp_path):
    clients, workers = tmp_path / "clients", tmp_path / "workers"
    clients.write_text(CLIENT_KEY)
    workers.write_text("retiring\nstaying\n")
    files = {"CLIENT_API_KEYS_FILE": clients, "WORKER_API_KEYS_FILE": workers}
    with coordinator(CLIENT_API_KEYS="", WORKER_API_KEYS="", **files) as hub:
        retiring, staying = hub.worker(key="retiring"), hub.worker(key="staying")
        pending = hub.ask_later()
        retiring.take().start().token("Hel").worker.settle()
        workers.write_text("staying")
        assert retiring.is_dismissed()
        staying.take().answer("lo")
        assert pending.result().choices[0].message.content == "Hello"

        clients.write_text("rotated")
        wait_until(lambda: hub.get("/v1/models").status_code == 401)
        clients.write_text("")
        workers.write_text("# Nobody, for now.\n")
        assert staying.is_dismissed()
        wait_until(lambda: "CLIENT_API_KEYS_FILE is empty" in hub.log)
        hub.link(key="staying").receive("wrong_api_key")
        for key in ("rotated", ""):
            hub.http.headers["Authorization"] = f"Bearer {key}"
            wait_until(lambda: hub.get("/v1/models").status_code == 401)
        assert "rotated" not in hub.log


def test_a_worker_and_a_client_meet_over_tls(tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    ca, certificate, key = (tmp_path / name for name in ("ca", "certificate", "key"))
    authority.cert_pem.write_to_path(ca)
    issued.cert_chain_pems[0].write_to_path(certificate)
    issued.private_key_pem.write_to_path(key)
    with coordinator(COORDINATOR_TLS_CERT_FILE=certificate, COORDINATOR_TLS_KEY_FILE=key) as hub:
        assert hub.backend_url.startswith("wss://")
        hub.http.verify = str(ca)
        link = {"BACKEND_URL": hub.backend_url, "API_KEY": WORKER_KEY, "SSL_CERT_FILE": ca}
        http = openai.DefaultHttpxClient(
            trust_env=False, verify=ssl.create_default_context(cafile=ca)
        )
        with daemon(MODEL_CONFIG_NAME="_lorem", **link), http:
            [model] = wait_until(hub.models)
            client = hub.openai.with_options(http_client=http)
            stream = client.completions.create(model=model, prompt="Hi", stream=True)
            assert "".join(chunk.choices[0].text for chunk in stream)


def test_a_drain_refuses_new_work_and_finishes_the_old_even_on_a_new_worker():
    with coordinator() as hub:
        first = hub.worker()
        pending = hub.ask_later()
        first.take().start().token("Hel")
        hub.process.terminate()
        wait_until(lambda: hub.get("/readyz").status_code == 503)
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            hub.ask_later().result()
        first.vanish()
        second = hub.worker()
        second.take().answer("lo")
        assert pending.result().choices[0].message.content == "Hello"
        assert second.is_dismissed()
        assert hub.process.wait(PATIENCE) == 0
        assert "ERROR" not in hub.log


@pytest.mark.parametrize("has_second_signal", [False, True])
def test_a_drain_that_is_cut_short_tells_its_clients(has_second_signal):
    with coordinator(COORDINATOR_DRAIN_TIMEOUT=600 if has_second_signal else 0) as hub:
        worker = hub.worker()
        pending = hub.ask_later(stream=True)
        worker.take().start()
        stream = pending.result()
        hub.process.terminate()
        if has_second_signal:
            wait_until(lambda: "Draining" in hub.log)
            hub.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        worker.vanish()
        assert hub.process.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    ("has_tls", "scheme", "advice"),
    [(True, "ws", "use wss://"), (False, "wss", "use ws://"), (True, "wss", "set SSL_CERT_FILE")],
)
def test_a_link_that_tls_prevents_says_what_to_do(has_tls, scheme, advice, tmp_path):
    issued, both = trustme.CA().issue_cert("127.0.0.1"), tmp_path / "both.pem"
    issued.private_key_and_cert_chain_pem.write_to_path(both)
    with coordinator(COORDINATOR_TLS_CERT_FILE=both if has_tls else "") as hub:
        link = {"BACKEND_URL": f"{scheme}://{hub.address}", "RETRY_ON_ERROR": "false"}
        with daemon(MODEL_CONFIG_NAME="_lorem", **link) as worker:
            assert worker.exit_code() == 1 and advice in worker.log
