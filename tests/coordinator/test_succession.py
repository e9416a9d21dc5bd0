"""Replacing a coordinator, or its certificate, while it serves."""

import contextlib
import json
import re
import signal
import socket
import ssl
import threading

import psutil
import pytest
import requests
import trustme

from tests.support.coordinator import CLIENT_KEY, PATIENCE, WORKER_KEY, coordinator, wait_until
from tests.support.daemon import daemon
from tests.support.ports import free_port
from tests.support.redis_server import RedisServer
from tests.support.scripted_server import GREETING, End, ScriptedServer
from tests.support.vocabularies import smol_folder

MODEL = str(smol_folder())


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def server(cleanup):
    """An answer to "Wait" stops halfway, until `go_on` is set."""
    server = ScriptedServer("llamacpp")
    cleanup.callback(server.stop)
    server.go_on = threading.Event()

    def script(call):
        """An answer that is handed over goes on where it was."""
        written = call.prompt.rpartition("assistant\n")[2]
        if written and GREETING.startswith(written):
            return [GREETING.removeprefix(written), End()]
        return ["Hello there,", server.go_on if "Wait" in call.prompt else 0.02, " friend.", End()]

    server.script = script
    return server


def start_worker(cleanup, server, *hubs):
    settings = {
        "BACKEND_URL": ",".join(hub.backend_url for hub in hubs),
        "API_KEY": WORKER_KEY,
        "INFERENCE_SERVER_URL": server.url,
        "MODEL_ID": MODEL,
        "MAX_PARALLEL_REQUESTS": 4,
        "TOKEN_TIMEOUT": 600,
    }
    worker = cleanup.enter_context(daemon(**settings))
    wait_until(lambda: any(hub.models() for hub in hubs), 90)
    return worker


def ask(http, hub, question="Hi", stream=False):
    """Never retries, so a refused or cut request raises."""
    body = {"model": MODEL, "messages": [{"role": "user", "content": question}], "stream": stream}
    response = http.post(f"{hub.url}/v1/chat/completions", json=body, timeout=2 * PATIENCE)
    assert response.ok, response.text
    if not stream:
        return response.json()["choices"][0]["message"]["content"]
    *events, last = re.findall(r"^data: (.*)", response.text, re.MULTILINE)
    assert last == "[DONE]"
    return "".join(json.loads(each)["choices"][0]["delta"].get("content") or "" for each in events)


def new_client(**headers):
    http = requests.Session()
    http.trust_env = False
    http.headers.update(Authorization=f"Bearer {CLIENT_KEY}", **headers)
    return http


def replace(cleanup, hub, process):
    """Returns the successor's process."""
    count = hub.log.count("has taken over")
    process.send_signal(signal.SIGUSR2)
    pid = wait_until(lambda: re.findall(r"Process (\d+) has taken over", hub.log)[count:])[0]
    successor = psutil.Process(int(pid))
    cleanup.callback(lambda: successor.is_running() and successor.kill())
    return successor


@pytest.mark.parametrize("has_redis", [False, True], ids=["alone", "with Redis"])
def test_replacing_it_twice_under_load_refuses_and_cuts_nothing(cleanup, server, has_redis):
    settings = {"REDIS_URL": cleanup.enter_context(RedisServer()).url} if has_redis else {}
    hub = cleanup.enter_context(coordinator(COORDINATOR_DRAIN_TIMEOUT=0, **settings))
    worker = start_worker(cleanup, server, hub)
    answers, is_over = [], threading.Event()
    cleanup.callback(is_over.set)
    cleanup.callback(server.go_on.set)

    def keep_asking(stream, connection):
        with new_client(Connection=connection) as http:
            while not is_over.wait(0.03):  # Leaves the CPU to the successor's start.
                answers.append(ask(http, hub, stream=stream))
                assert http.get(f"{hub.url}/v1/models").json()["data"]

    def wait_for_answers():
        enough = len(answers) + 20
        wait_until(lambda: len(answers) >= enough or any(each.done() for each in clients))

    long = hub.later(ask, cleanup.enter_context(new_client()), hub, "Wait", stream=True)
    wait_until(lambda: server.running)
    kinds = [(stream, how) for stream in (False, True) for how in ("keep-alive", "close")]
    clients = [hub.later(keep_asking, *kind) for kind in kinds]
    wait_for_answers()
    second = replace(cleanup, hub, hub.process)
    wait_for_answers()
    replace(cleanup, hub, second)
    wait_until(lambda: not second.is_running() or second.status() == psutil.STATUS_ZOMBIE)
    assert not long.done()
    server.go_on.set()
    assert long.result() == GREETING
    assert hub.process.wait(PATIENCE) == 0
    wait_for_answers()
    is_over.set()

    for client in clients:
        client.result()
    assert set(answers) == {GREETING}
    wait_until(lambda: len(hub.workers(MODEL)) == 1)
    assert "ERROR" not in hub.log + worker.log
    assert "No link" not in worker.log


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("COORDINATOR_QUEUE_SIZE=many", "COORDINATOR_QUEUE_SIZE"),
        ("REDIS_URL=redis://127.0.0.1:{port}", "Cannot reach REDIS_URL"),
    ],
)
def test_it_carries_on_and_says_why_if_its_successor_cannot_start(cleanup, line, reason):
    hub = cleanup.enter_context(coordinator())
    worker = hub.worker()
    dotenv = hub.folder / ".env"
    dotenv.write_text(line.format(port=free_port()))
    hub.process.send_signal(signal.SIGUSR2)
    wait_until(lambda: "carries on" in hub.log)
    assert reason in hub.log
    pending = hub.ask_later()
    worker.take().answer("Fine")
    assert pending.result().choices[0].message.content == "Fine"
    assert worker.leaving is None

    dotenv.unlink()
    worker.leave()
    replace(cleanup, hub, hub.process)
    assert hub.process.wait(PATIENCE) == 0
    assert hub.get("/readyz").ok


def test_systemd_hears_which_process_is_the_main_one(cleanup, tmp_path):
    systemd = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    systemd.bind(str(tmp_path / "s"))
    systemd.settimeout(PATIENCE)
    hub = cleanup.enter_context(coordinator(NOTIFY_SOCKET=tmp_path / "s"))
    assert systemd.recv(4096) == b"READY=1"
    successor = replace(cleanup, hub, hub.process)
    assert f"MAINPID={successor.pid}" in systemd.recv(4096).decode().splitlines()


def test_a_worker_joins_its_next_address_while_it_finishes_for_one_that_drains(cleanup, server):
    hubs = [cleanup.enter_context(coordinator()) for _ in range(2)]
    start_worker(cleanup, server, *hubs)
    cleanup.callback(server.go_on.set)
    first, second = hubs if hubs[0].models() else reversed(hubs)
    long = first.later(ask, cleanup.enter_context(new_client()), first, "Wait", stream=True)
    wait_until(lambda: server.running)
    first.process.terminate()
    wait_until(second.models)
    assert ask(second.http, second) == GREETING
    server.go_on.set()
    assert long.result() == GREETING
    assert len(server.calls) == 2


def test_a_worker_with_one_address_links_once_to_one_that_drains_and_then_returns(cleanup, server):
    address = {"COORDINATOR_ADDRESS": f"127.0.0.1:{free_port()}"}
    hub = cleanup.enter_context(coordinator(**address))
    worker = start_worker(cleanup, server, hub)
    cleanup.callback(server.go_on.set)
    long = hub.later(ask, cleanup.enter_context(new_client()), hub, "Wait", stream=True)
    wait_until(lambda: server.running)
    hub.process.terminate()
    wait_until(lambda: "drains" in worker.log)
    threading.Timer(1, server.go_on.set).start()
    assert long.result() == GREETING
    assert hub.process.wait(PATIENCE) == 0
    assert hub.log.count(" joined") == len(server.calls) == 1
    wait_until(cleanup.enter_context(coordinator(**address)).models)


def test_a_renewed_certificate_is_served_and_half_of_one_is_not(tmp_path):
    chain, key = tmp_path / "chain", tmp_path / "key"
    old, new = trustme.CA(), trustme.CA()

    def is_signed_by(authority):
        authority.configure_trust(context := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        host, port = hub.address.split(":")
        with contextlib.suppress(ssl.SSLError), socket.create_connection((host, port)) as plain:
            context.wrap_socket(plain, server_hostname=host).close()
            return True

    issued = old.issue_cert("127.0.0.1", key_type=trustme.KeyType.RSA)
    issued.cert_chain_pems[0].write_to_path(chain)
    issued.private_key_pem.write_to_path(key)
    with coordinator(COORDINATOR_TLS_CERT_FILE=chain, COORDINATOR_TLS_KEY_FILE=key) as hub:
        renewed = new.issue_cert("127.0.0.1")
        renewed.cert_chain_pems[0].write_to_path(chain)
        wait_until(lambda: "Keeping the last TLS certificate" in hub.log)
        assert is_signed_by(old)
        renewed.private_key_pem.write_to_path(key)
        wait_until(lambda: is_signed_by(new))
        assert not is_signed_by(old)
