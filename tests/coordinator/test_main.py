import subprocess
import sys

import openai
import pytest

from tests.support.coordinator import (
    PATIENCE,
    WORKER_KEY,
    clean_environment,
    coordinator,
    wait_until,
)

PUBLIC = "0.0.0.0:0"


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"COORDINATOR_ADDRESS": PUBLIC, "WORKER_API_KEYS": "a"}, "CLIENT_API_KEYS"),
        ({"COORDINATOR_ADDRESS": PUBLIC, "CLIENT_API_KEYS": "a"}, "WORKER_API_KEYS"),
        ({"COORDINATOR_ADDRESS": "127.0.0.1:0", "CLIENT_API_KEYS": " , "}, "CLIENT_API_KEYS"),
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
        assert hub.get("/healthz").ok
        assert hub.get("/readyz").ok
        with pytest.raises(openai.AuthenticationError):
            hub.ask_later().result()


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
