import subprocess
import sys

import pytest

from tests.support.coordinator import PATIENCE
from worker.clients.demo import tether


@pytest.mark.parametrize(("then", "code"), [("wait", 137), ("exit 3", 3)])
def test_grandchildren_end_with_the_input_or_with_the_child(then, code):
    script = f"trap '' TERM; sleep 600 & echo started; {then}"
    command = [sys.executable, tether.__file__, "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"started\n"
        if then == "wait":
            process.stdin.close()
        assert process.wait(PATIENCE) == code
        assert process.stdout.read() == b""  # Blocks for as long as `sleep` holds the pipe.
