"""Runs the commands as processes, and reads and writes their files."""

import contextlib
import json
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.coordinator import PATIENCE, clean_environment, wait_until


@contextlib.contextmanager
def started(*args):
    """The command is killed with SIGKILL when the block ends."""
    with subprocess.Popen(
        [sys.executable, "-m", "worker", *map(str, args)],
        env=clean_environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def let_run_until(process, condition):
    wait_until(lambda: condition() or process.poll() is not None)
    assert process.poll() is None, process.stderr.read()


def press_ctrl_c(process):
    """Returns what the command said on stderr."""
    process.send_signal(signal.SIGINT)
    _, said = process.communicate(timeout=PATIENCE)
    assert (process.returncode, "Traceback" in said) == (130, False)
    return said


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def asking(*questions):
    """A row of `batch`'s input."""
    return {"conversations": [{"from": "human", "value": question} for question in questions]}


def ids_in(path):
    return sorted(row["conversation_id"] for row in read_jsonl(path) if "finished" not in row)
