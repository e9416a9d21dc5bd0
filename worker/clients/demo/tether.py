"""Runs a command for as long as stdin stays open, then ends it and all that it started.

The kernel closes the demo's end of that pipe however the demo ends, SIGKILL included.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

# SIGKILL alone would leave a server's semaphores behind in /dev/shm.
CHILD_GRACE = 3
STRAGGLER_GRACE = 0.5


def main(command: list[str]) -> int:
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
    is_over = threading.Event()

    def watch_input() -> None:
        os.read(sys.stdin.fileno(), 1)
        is_over.set()

    def watch_child() -> None:
        child.wait()
        is_over.set()

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        for watch in (watch_input, watch_child):
            threading.Thread(target=watch, daemon=True).start()
        is_over.wait()
    _end_group(child)
    code = child.wait()
    return code if code >= 0 else 128 - code


def _end_group(child: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):  # The group is empty.
        os.killpg(child.pid, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            child.wait(CHILD_GRACE)
        deadline = time.monotonic() + STRAGGLER_GRACE
        while time.monotonic() < deadline:
            os.killpg(child.pid, 0)
            time.sleep(0.02)
        os.killpg(child.pid, signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
