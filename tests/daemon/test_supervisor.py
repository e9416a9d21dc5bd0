"""The daemon with INFERENCE_SERVER_COMMAND."""

import contextlib
import json
import os
import shlex
import signal
import sys
import threading
import time

import psutil
import pytest

from tests.support.coordinator import wait_until
from tests.support.daemon import bench
from tests.support.ports import free_port
from tests.support.scripted_server import GREETING, Http, always

# Stands in for a server's process: it has a child, and passes requests to the scripted server.
PROGRAM = """
import asyncio, json, os, subprocess, sys

async def pump(reader, writer):
    try:
        while data := await reader.read(65536):
            writer.write(data)
    finally:
        writer.close()

async def relay(reader, writer):
    from_server, to_server = await asyncio.open_connection("127.0.0.1", sys.argv[2])
    await asyncio.gather(pump(reader, to_server), pump(from_server, writer), return_exceptions=True)

async def main():
    helper = subprocess.Popen(["sleep", "300"], start_new_session=True)
    with open(sys.argv[3], "a") as lives:
        print(json.dumps({"pids": [os.getpid(), helper.pid], "env": dict(os.environ)}), file=lives)
    print("listening {now}", file=sys.stderr)
    await (await asyncio.start_server(relay, "127.0.0.1", sys.argv[1])).serve_forever()

asyncio.run(main())
"""


@pytest.fixture
def rig(tmp_path):
    with bench("vllm") as rig:
        port, lives = free_port(), tmp_path / "its lives"
        (program := tmp_path / "server.py").write_text(PROGRAM)
        command = [sys.executable, program, port, rig.server.port, lives]
        rig.settings["INFERENCE_SERVER_COMMAND"] = shlex.join(map(str, command))
        rig.settings["INFERENCE_SERVER_URL"] = f"127.0.0.1:{port}"
        rig.lives = lambda: [json.loads(line) for line in lives.read_text().splitlines()]
        yield rig


def is_gone(life):
    for pid in life["pids"]:
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def test_it_gets_no_keys_is_logged_and_stops_after_the_drain(rig):
    link = rig.connect(API_KEY="secret-1", bearer_token="secret-2", CUDA_VISIBLE_DEVICES="3")
    [life] = rig.lives()
    assert life["env"]["CUDA_VISIBLE_DEVICES"] == "3"
    assert "secret-" not in json.dumps(life["env"])
    assert "Server: listening {now}" in rig.daemon.log
    usual = rig.server.script
    rig.server.script = lambda call: [1, *usual(call)]
    reply = link.ask()
    wait_until(lambda: rig.server.running)
    rig.daemon.process.terminate()
    assert reply.text == GREETING
    assert rig.daemon.exit_code() == 0 and is_gone(life)


def test_it_is_restarted_when_it_exits_or_hangs_and_ends_with_a_killed_worker(rig):
    link = rig.connect(SERVER_DOWN_TIMEOUT=1)
    for count, number in enumerate([signal.SIGKILL, signal.SIGSTOP], 1):
        life = rig.lives()[-1]
        os.kill(life["pids"][0], number)
        wait_until(lambda count=count: len(rig.lives()) > count, 60)
        assert is_gone(life)
        wait_until(lambda: link.ask().last["response_type"] == "generated_text")
    rig.daemon.process.kill()
    wait_until(lambda: all(map(is_gone, rig.lives())))


def test_it_is_restarted_for_as_long_as_it_answers_but_does_not_generate(rig):
    link = rig.connect(SERVER_DOWN_TIMEOUT=0.5)
    rig.server.script = rig.server.trial_script = always(Http(500))
    assert link.ask().last["response_type"] == "error"
    wait_until(lambda: len(rig.lives()) == 3, 60)
    assert all(f"has not worked for {seconds} s" in rig.daemon.log for seconds in (0.5, 1))


@pytest.mark.parametrize("is_suspended", [False, True])
def test_it_is_not_restarted_under_a_prompt_unless_it_is_suspended(rig, is_suspended):
    link = rig.connect(SERVER_DOWN_TIMEOUT=1)
    usual, has_read = rig.server.script, threading.Event()
    rig.server.script = lambda call: [has_read, *usual(call)]
    reply = link.ask()
    wait_until(lambda: rig.server.running)
    rig.server.pages["/health"] = Http(503)
    wait_until(lambda: link.capacities and not link.capacities[-1]["slots"])
    if is_suspended:
        os.kill(rig.lives()[0]["pids"][0], signal.SIGSTOP)
    else:
        time.sleep(1.5)
        has_read.set()
        assert reply.text == GREETING
    wait_until(lambda: len(rig.lives()) == 2)


@pytest.mark.parametrize("settings", [{}, {"MODEL_ID": ""}], ids=["one model", "a machine"])
def test_while_idle_it_is_stopped_and_its_model_stays_on_offer(rig, settings):
    usual = rig.server.chat_script = rig.server.script
    link = rig.connect(INFERENCE_SERVER_IDLE_TIMEOUT=0.5, **settings)
    wait_until(lambda: link.capacities and link.capacities[-1].get("warmth"))
    wait_until(lambda: is_gone(rig.lives()[-1]))
    rig.server.script = rig.server.chat_script = lambda call: [1, *usual(call)]
    assert link.ask().text == GREETING
    assert len(rig.lives()) == 2
    assert all(capacity["slots"] for capacity in link.capacities)
    rig.daemon.process.terminate()
    assert rig.daemon.exit_code() == 0 and all(map(is_gone, rig.lives()))


def test_check_runs_it_for_as_long_as_it_takes(rig):
    assert rig.launch("check").exit_code() == 0
    assert [is_gone(life) for life in rig.lives()] == [True]


def test_one_that_never_starts_is_tried_ever_more_slowly(rig):
    worker = rig.launch(INFERENCE_SERVER_COMMAND="sh -c 'echo no such GPU; exit 3'")
    wait_until(lambda: worker.log.count("exited with code 3") >= 3)
    lines = [line for line in worker.log.splitlines() if "exited with" in line]
    first, _, third, *_ = (float(line.split()[-2]) for line in lines)
    assert third > first and "Server: no such GPU" in worker.log


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("no-such-program", "must be a program"),
        ("sleep 1 > log", "no shell"),
        ("", "needs INFERENCE_SERVER_COMMAND"),
    ],
)
def test_a_bad_setting_is_named(rig, command, complaint):
    worker = rig.launch(INFERENCE_SERVER_COMMAND=command, INFERENCE_SERVER_IDLE_TIMEOUT=5)
    assert worker.exit_code() == 2 and complaint in worker.log
