import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest
import requests

from tests.support.coordinator import PATIENCE, clean_environment, wait_until
from tests.support.real_servers import MODEL_ID, START_TIMEOUT

# This model never calls its server, so the demo starts none.
FILLER = {"MODEL_CONFIG_NAME": "_lorem", "INFERENCE_SERVER_URL": "http://127.0.0.1:1"}
STRAY = {
    "BACKEND_URL": "wss://127.0.0.1:1",
    "API_KEY_FILE": "missing",
    "CLIENT_API_KEYS": "other",
    "COORDINATOR_QUEUE_SIZE": "many",
    "ENABLE_SAFETY": "true",
    "SAFETY_SERVER_URL": "http://127.0.0.1:1",
    "STATUS_ADDRESS": "nonsense",
    "REDIS_URL": "redis://127.0.0.1:1",
    "http_proxy": "http://127.0.0.1:1",
}


@contextmanager
def demo(folder, environment, *flags):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-m", "worker", "demo", *flags]
    with psutil.Popen(command, cwd=folder, env=environment, text=True, **pipes) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def first_answer(process, question):
    print(question, file=process.stdin, flush=True)
    answer = process.stdout.readline()
    assert answer, process.stderr.read()
    return answer


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_settings_for_a_real_deployment_do_not_reach_it(tmp_path):
    (tmp_path / ".env").write_text("".join(f"{n}={v}\n" for n, v in (FILLER | STRAY).items()))
    with demo(tmp_path, clean_environment(**STRAY), "--prompt", "Hi") as process:
        answer, progress = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, progress
    assert answer.strip()
    assert "Connecting" in progress
    assert "Connecting" not in answer
    assert "INFO" not in progress + answer


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_no_process_outlives_it(tmp_path, name):
    with demo(tmp_path, clean_environment(**FILLER)) as process:
        first_answer(process, "Hi")
        family = process.children(recursive=True)
        assert len(family) >= 2
        process.send_signal(getattr(signal, name))
        process.wait(PATIENCE)
        wait_until(lambda: all(map(is_gone, family)))
        assert "Traceback" not in process.stderr.read()


def test_the_status_pages_address_holds_a_working_key(tmp_path):
    with demo(tmp_path, clean_environment(**FILLER)) as process, requests.Session() as http:
        line = next(line for line in process.stderr if line.startswith("Status page:"))
        url, key = line.split()[-1].split("#key=")
        http.trust_env = False
        assert http.get(url, timeout=PATIENCE).ok
        assert http.get(f"{url}status", timeout=PATIENCE).status_code == 401
        http.headers["Authorization"] = f"Bearer {key}"
        assert http.get(f"{url}status", timeout=PATIENCE).json()["models"][0]["workers"]


def test_a_failing_child_is_named_and_quoted(tmp_path):
    with demo(tmp_path, clean_environment(**FILLER, MAX_INPUT_LENGTH="long")) as process:
        answer, complaint = process.communicate(timeout=PATIENCE)
    assert (process.returncode, answer) == (2, "")
    assert "The worker ended" in complaint
    assert "MAX_INPUT_LENGTH" in complaint


@pytest.mark.xdist_group("real")
@pytest.mark.timeout(START_TIMEOUT + 120)
def test_a_real_model_answers(tmp_path):
    environment = os.environ | clean_environment(MODEL_ID=MODEL_ID, OMP_NUM_THREADS=1)
    environment.pop("INFERENCE_SERVER_URL", None)
    with demo(tmp_path, environment, "--temperature", "0") as process:
        assert "Paris" in first_answer(process, "What is the capital of France?")
        family = process.children(recursive=True)
        process.communicate(timeout=120)
    assert process.returncode == 0
    wait_until(lambda: all(map(is_gone, family)))
