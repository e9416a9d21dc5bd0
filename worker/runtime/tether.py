"""Runs a command for as long as stdin stays open, then ends it and all that it started.

The kernel closes the parent's end of that pipe however the parent ends, SIGKILL included.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil

# SIGKILL alone would leave a server's semaphores behind in /dev/shm.
CHILD_GRACE = 3
STRAGGLER_GRACE = 0.5
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def tethered(command: list[str]) -> list[str]:
    """What to run instead, with a pipe for stdin and in a session of its own."""
    return [sys.executable, "-P", __file__, *command]


def main(command: list[str]) -> int:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans come to us, even from another process group.
    try:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            process_group=0,
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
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
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    code = _end_all(child)
    return code if code >= 0 else 128 - code


def _end_all(child: subprocess.Popen[bytes]) -> int:
    _signal_group(child, signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        child.wait(CHILD_GRACE)
    child.kill()
    code = child.wait()
    for number in (signal.SIGTERM, signal.SIGKILL):
        stragglers = psutil.Process().children(recursive=True)
        for straggler in stragglers:
            with suppress(psutil.Error):
                straggler.send_signal(number)
        psutil.wait_procs(stragglers, STRAGGLER_GRACE)
    _signal_group(child, signal.SIGKILL)  # Where orphans do not come to us.
    return code


def _signal_group(child: subprocess.Popen[bytes], number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # The group is empty.
        os.killpg(child.pid, number)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
