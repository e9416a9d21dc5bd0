import subprocess

import pytest

from tests.support.coordinator import PATIENCE
from worker.runtime.tether import tethered


@pytest.mark.parametrize(("then", "code"), [("wait", 137), ("exit 3", 3)])
@pytest.mark.parametrize("launcher", ["", "setsid"], ids=["in its group", "in another"])
def test_grandchildren_end_with_the_input_or_with_the_child(launcher, then, code):
    script = f"trap '' TERM; {launcher} sleep 600 & sleep 0.1; echo started; {then}"
    command = tethered(["sh", "-c", script])
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"started\n"
        if then == "wait":
            process.stdin.close()
        assert process.wait(PATIENCE) == code
        assert process.stdout.read() == b""  # Blocks for as long as `sleep` holds the pipe.
