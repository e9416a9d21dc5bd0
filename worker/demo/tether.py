"""Runs a command for as long as stdin stays open, then kills it and all that it started.

The kernel closes the demo's end of that pipe however the demo ends, SIGKILL included.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress


def main(command: list[str]) -> int:
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)

    def kill(*_: object) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)

    def kill_at_end_of_input() -> None:
        os.read(sys.stdin.fileno(), 1)
        kill()

    signal.signal(signal.SIGTERM, kill)
    threading.Thread(target=kill_at_end_of_input, daemon=True).start()
    code = child.wait()
    kill()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
