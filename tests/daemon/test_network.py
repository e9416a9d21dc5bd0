import contextlib
import socket
import ssl
import time

import pytest
import trustme

from tests.support.coordinator import wait_until
from tests.support.daemon import bench as new_bench
from tests.support.scripted_server import GREETING, End, always, event
from tests.support.tcp_relay import TcpRelay
from worker.runtime.network import proxy_for


@pytest.fixture
def private_ca(tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return context, tmp_path / "ca.pem"


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_any_usual_variable_makes_a_private_ca_trusted_on_both_sides(private_ca, variable):
    context, path = private_ca
    with new_bench(tls=context) as bench:
        link = bench.connect(**{variable: path})
        assert [reply.text for reply in [link.ask() for _ in range(8)]] == [GREETING] * 8


def test_many_streams_stay_whole_over_a_tls_link_that_keeps_filling_up(private_ca):
    context, path = private_ca
    words = [f"{number:04}" * 1000 for number in range(200)]
    with new_bench(tls=context) as bench:
        bench.server.script = always(
            *(event({"token": {"id": 9000, "text": w}}) for w in words), End()
        )
        link = bench.connect(SSL_CERT_FILE=path, MAX_PARALLEL_REQUESTS=24)
        replies = [link.ask() for _ in range(24)]
        for _ in range(3):
            link.reading.clear()
            time.sleep(0.5)
            link.reading.set()
            time.sleep(0.1)
        assert all(reply.text == "".join(words) for reply in replies)


def test_the_hub_is_reached_with_the_same_cas(private_ca, tmp_path):
    context, path = private_ca
    with new_bench(tls=context) as bench:
        hub = {"HF_ENDPOINT": bench.server.url, "HF_HUB_OFFLINE": 0, "HF_HOME": tmp_path}
        daemon = bench.launch(MODEL_ID="no/model", WEBSOCKET_CLIENT_CA_BUNDLE=path, **hub)
        wait_until(lambda: "CERTIFICATE" in daemon.log or "Cannot load a tokenizer" in daemon.log)
        assert "CERTIFICATE" not in daemon.log


def test_an_unknown_ca_is_refused_on_both_sides(private_ca):
    with new_bench(tls=private_ca[0]) as bench:
        daemon = bench.launch()
        wait_until(lambda: "certificate is not trusted" in daemon.log)
        daemon = bench.launch(MODEL_CONFIG_NAME="_lorem", RETRY_ON_ERROR="false")
        assert daemon.exit_code() == 1 and "set SSL_CERT_FILE" in daemon.log


def test_the_link_goes_through_the_proxy_unless_it_is_exempt(bench):
    with contextlib.closing(TcpRelay(bench.port, is_proxy=True)) as proxy:
        settings = {"MODEL_CONFIG_NAME": "_lorem", "http_proxy": f"http://127.0.0.1:{proxy.port}"}
        assert bench.connect(**settings).ask().text
        assert proxy.tunnels == [f"127.0.0.1:{bench.port}"]
        for exempt in ("127.0.0.1", f"127.0.0.1:{bench.port}"):
            assert bench.connect(**settings, NO_PROXY=exempt).ask().text
        assert len(proxy.tunnels) == 1


@pytest.mark.parametrize(
    "url, exempt, is_direct",
    [
        ("ws://10.0.0.7:8000", "10.0.0.7:8000", True),
        ("ws://10.0.0.7:8000", "10.0.0.7:8001", False),
        ("ws://10.0.0.7:8000", "10.0.0.0/8", True),
        ("wss://hub.example", "other, hub.example:443", True),
        ("ws://hub.example", "hub.example:443", False),
        ("http://me:x@[::1]:8000", "[::1]:8000", True),
    ],
)
def test_an_exemption_may_name_a_port(monkeypatch, url, exempt, is_direct):
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, "http://proxy.example:3128")
    monkeypatch.setenv("no_proxy", exempt)
    assert (proxy_for(url) is None) == is_direct


def test_a_silent_network_is_noticed_but_an_idle_link_is_kept(bench):
    with contextlib.closing(TcpRelay(bench.port)) as network:
        url = f"ws://127.0.0.1:{network.port}"
        link = bench.connect(BACKEND_URL=url, MODEL_CONFIG_NAME="_lorem", HEARTBEAT_TIMEOUT=1.5)
        assert not link.closed.wait(3.5) and bench.links.empty()
        network.go_silent()
        assert bench.next_link().ask().text
        assert "silent for 1.5 s" in bench.daemon.log


def test_it_moves_on_to_the_next_coordinator(bench):
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        urls = f"ws://127.0.0.1:{nobody.getsockname()[1]}, {bench.settings['BACKEND_URL']}"
        bench.connect(BACKEND_URL=urls, MODEL_CONFIG_NAME="_lorem").connection.close()
        assert bench.next_link().ask().text
        assert "cannot connect" in bench.daemon.log
