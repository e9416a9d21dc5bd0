import subprocess
import sys

import pytest

from tests.support.coordinator import CLIENT_KEY, PATIENCE, clean_environment, coordinator


@pytest.fixture
def hub():
    with coordinator() as hub:
        yield hub


def chat(hub, *flags, key=CLIENT_KEY, typed=""):
    return hub.later(
        subprocess.run,
        [sys.executable, "-m", "worker", "chat", "--url", hub.url, "--api-key", key, *flags],
        env=clean_environment(),
        input=typed,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


def test_stdout_holds_the_answer_alone_and_as_plain_text(hub):
    worker = hub.worker()
    run = chat(hub, "--prompt", "Hi")
    work = worker.take().start(truncated=True)
    work.token("[bold]é\x1b").token("[2J\x9b\r\n\tend").finish()
    assert run.result().stdout == "[bold]é\\x1b[2J\\x9b\n\tend\n"
    assert "shortened" in run.result().stderr
    assert run.result().returncode == 0
    assert work.job.get("truncate", True)


def test_each_question_comes_with_the_conversation_so_far(hub):
    worker = hub.worker()
    run = chat(hub, "--system", "S", "--temperature", "0", typed="A\n\nC\n")
    assert worker.take().answer("B").job["sampling"]["temperature"] == 0
    messages = worker.take().answer("D").job["messages"]
    assert [message["content"] for message in messages] == ["S", "A", "B", "C"]
    assert run.result().stdout == "B\nD\n"


def test_an_error_in_mid_answer_is_a_failure(hub):
    worker = hub.worker()
    run = chat(hub, "--prompt", "Hi")
    worker.take().start().token("Half").fail("failed", "out of \x1bmemory")
    assert (run.result().returncode, run.result().stderr) == (1, "out of \\x1bmemory\n")


@pytest.mark.parametrize(("key", "complaint"), [("wrong", "HTTP 401"), (CLIENT_KEY, "no model")])
def test_what_prevents_a_chat_is_said_in_one_line(hub, key, complaint):
    result = chat(hub, "--prompt", "Hi", key=key).result()
    [line] = result.stderr.splitlines()
    assert (result.returncode, complaint in line) == (1, True)


def test_it_loads_no_model_code():
    check = "import sys, worker.clients.chat; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], env=clean_environment(), check=True)
