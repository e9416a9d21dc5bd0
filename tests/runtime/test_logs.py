import json
import re
import subprocess
import sys

import pytest

from tests.support.coordinator import PATIENCE, clean_environment

LINES = 4000
PROGRAM = """
import sys
if sys.argv[1] == "gevent":
    from gevent import monkey
    monkey.patch_all(subprocess=False, os=False, signal=False)
from loguru import logger
from worker.runtime import logs

logs.configure(log_format="json")
for number in range({lines}):
    logger.info("{{}} {{}}", number, "é" * (5000 if number % 100 == 0 else 100))
print("not held up", flush=True)
sys.stdin.readline()
logs.flush()
logger.info("last")
"""


@pytest.fixture(params=["gevent", "plain"])
def stalled(request):
    """A process that has logged far more than its unread pipe holds."""
    command = [sys.executable, "-c", PROGRAM.format(lines=LINES), request.param]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, env=clean_environment(), text=True, **pipes) as process:
        assert process.stdout.readline() == "not held up\n"
        yield process
        process.kill()


def test_lines_that_nobody_reads_are_dropped_and_counted(stalled):
    messages = []
    while not (messages and messages[-1].startswith("Dropped")):
        messages.append(json.loads(stalled.stderr.readline())["message"])
    *kept, notice = messages
    assert [int(message.split()[0]) for message in kept] == list(range(len(kept)))
    assert int(re.findall(r"\d+", notice)[0]) == LINES - len(kept) > 0
    stalled.stdin.close()
    assert json.loads(stalled.stderr.read())["message"] == "last"


def test_a_reader_that_never_returns_does_not_hold_up_the_exit(stalled):
    stalled.stdin.close()
    assert stalled.wait(PATIENCE) == 0
