import json
import socket
import subprocess
import sys

import pytest

from tests.support.coordinator import clean_environment, coordinator, wait_until
from tests.support.daemon import PLAIN
from tests.support.scripted_server import DROP, GREETING, End, Http, always, in_turn


def test_health_is_up_while_waiting_and_readiness_follows_the_link(bench):
    bench.server.pages["/health"] = Http(503)
    bench.launch()
    assert wait_until(lambda: bench.status("/healthz")).status_code == 200
    assert bench.status("/readyz").status_code == 503
    bench.server.pages["/health"] = Http(200)
    bench.next_link()
    assert bench.status("/readyz").status_code == 200


def test_metrics_and_one_json_line_per_request(bench):
    bench.server.script = in_turn([Http(500)], ["One", DROP], [" two", End()])
    link = bench.connect(
        PLAIN, LOG_FORMAT="json", MAX_INPUT_LENGTH=100, TRANSFORMERS_VERBOSITY="info"
    )
    good, bad = link.ask("word " * 200), link.ask(sampling={"top_p": 7})
    assert good.text and bad.error
    expected = {
        'requests_total{outcome="ok"}': 1,
        'requests_total{outcome="refused"}': 1,
        "prompt_tokens_total": 100,
        "completion_tokens_total": 3,
        "truncations_total": 1,
        "retries_total": 1,
        "continuations_total": 1,
        "time_to_first_token_seconds_count": 1,
        "time_per_token_seconds_count": 1,
        "slots_used": 0,
    }
    assert {name: bench.metric(f"worker_{name}") for name in expected} == expected
    lines = [json.loads(line) for line in bench.daemon.log.splitlines()]
    (line,) = (line for line in lines if line.get("request_id") == good.id)
    assert (line["outcome"], line["prompt_tokens"], line["completion_tokens"]) == ("ok", 100, 3)
    assert 0 < line["first_token_ms"] < line["total_ms"]


def test_even_a_bad_setting_is_logged_as_json(bench):
    daemon = bench.launch(LOG_FORMAT="json", TOKEN_TIMEOUT="soon")
    assert daemon.exit_code() == 2 and "TOKEN_TIMEOUT" in json.loads(daemon.log)["message"]


def test_a_background_tasks_crash_is_logged_as_json(tmp_path):
    program = (
        "import gevent; from worker.daemon.main import run_with_settings;"
        "run_with_settings(lambda settings: gevent.spawn(divmod, 1, 0).join() or gevent.sleep())"
    )
    log = subprocess.run(
        [sys.executable, "-c", program],
        env=clean_environment(LOG_FORMAT="json"),
        cwd=tmp_path,
        capture_output=True,
    ).stderr
    assert "ZeroDivisionError" in json.loads(log)["message"]


def test_systemd_hears_of_readiness_progress_and_the_stop(bench, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(tmp_path / "s"))
        systemd.settimeout(30)
        bench.server.pages["/health"] = Http(503)
        daemon = bench.launch(NOTIFY_SOCKET=tmp_path / "s", WATCHDOG_USEC=600_000)
        heard = []

        def hears(text, times=1):
            heard.append(systemd.recv(4096).decode())
            return sum(text in message for message in heard) >= times

        wait_until(lambda: hears("STATUS=Waiting for the generation server"))
        wait_until(lambda: hears("WATCHDOG=1", times=3))
        assert heard[0] == "READY=1"
        daemon.process.terminate()
        wait_until(lambda: hears("STOPPING=1"))


def test_check_passes_without_taking_work_and_gives_advice(bench):
    bench.server.pages["/info"] = Http(200, {"max_concurrent_requests": 8})
    daemon = bench.launch("check", MAX_PARALLEL_REQUESTS=1)
    assert daemon.exit_code() == 0
    verdicts = [line.split()[0] for line in daemon.output.splitlines()]
    assert verdicts == ["ok"] * 5 + ["warning"]
    assert "Output format: calls: none" in daemon.output
    assert "unset MAX_PARALLEL_REQUESTS" in daemon.output
    assert bench.links.empty()


def test_check_names_everything_that_is_wrong(bench):
    bench.server.script = always(Http(401, {"error": "no such key"}))
    with coordinator() as hub:
        settings = {"ENABLE_SAFETY": "true", "SAFETY_SERVER_URL": bench.server.url}
        daemon = bench.launch("check", BACKEND_URL=hub.backend_url, API_KEY="stale", **settings)
        assert daemon.exit_code() == 1
    server, safety, link = (line for line in daemon.output.splitlines() if "FAILED" in line)
    assert "no such key" in server and "SAFETY_SERVER_URL" in safety and "check API_KEY" in link


@pytest.mark.parametrize("answer, passes", [(GREETING, True), ("Hello there, fiend.", False)])
def test_a_server_must_reproduce_the_golden_file_before_the_worker_registers(
    bench, tmp_path, answer, passes
):
    entry = {"prompt": "Hi\n", "output_prompt": [GREETING], "max_tokens": 9}
    (tmp_path / "golden.json").write_text(json.dumps([entry]))
    bench.server.script = always(answer, End())
    daemon = bench.launch(GOLDEN_FILE=tmp_path / "golden.json")
    if passes:
        bench.next_link()
    else:
        assert daemon.exit_code() == 1 and "scores 0.500" in daemon.log and bench.links.empty()
    (call,) = bench.server.calls
    assert "user\nHi\n<|im_end|>" in call.prompt and call.max_tokens == 9


def test_a_server_that_comes_up_late_serves_only_if_it_reproduces_the_golden_file(bench, tmp_path):
    entry = {"prompt": "Hi\n", "output_prompt": [GREETING], "max_tokens": 9}
    (tmp_path / "golden.json").write_text(json.dumps([entry]))
    right, wrong = bench.add_server(), bench.add_server()
    wrong.script = always("Hello there, fiend.", End())
    right.stop(), wrong.stop()
    urls = ",".join(server.url for server in (wrong, right, bench.server))
    link = bench.connect(INFERENCE_SERVER_URL=urls, GOLDEN_FILE=tmp_path / "golden.json")
    right.start(), wrong.start()
    wait_until(lambda: "scores 0.500" in bench.daemon.log)
    wait_until(lambda: bench.metric("worker_healthy_servers") == 2)
    assert link.ask().text == GREETING
    assert (len(wrong.calls), len(right.calls)) == (1, 2)


def test_a_server_that_returns_is_checked_against_the_golden_file_again(bench, tmp_path):
    entry = {"prompt": "Hi\n", "output_prompt": [GREETING], "max_tokens": 9}
    (tmp_path / "golden.json").write_text(json.dumps([entry]))
    bench.connect(GOLDEN_FILE=tmp_path / "golden.json")
    for answer, verdict in [("Hello there, fiend.", "scores 0.500"), (GREETING, "ok")]:
        bench.server.stop()
        wait_until(lambda: "cannot connect" in bench.status("/readyz").text)
        bench.server.script = always(answer, End())
        bench.server.start()
        wait_until(lambda verdict=verdict: verdict in bench.status("/readyz").text)
