"""The process that works on schemas. It reads tasks from its input, a socket, and answers there.

The work is done in a fork. The kernel ends a fork that passes a limit, and another takes its place
within a millisecond, where a new interpreter would take fifty.
"""

import functools
import json
import mmap
import os
import pickle
import resource
import signal
import socket
import sys
import time
from typing import Any, Literal, NamedTuple

import psutil

from worker.text.output import schemas

Question = Literal["problem", "fits", "typed"]
ABORT = signal.SIGUSR1  # Sent to the whole group, it ends only the fork.

# Compiled schemas are kept, as an agent sends the same tools each time. Only the process's size
# tells how large they are, so a fork that has grown by this much gives way to a fresh one.
_CACHE_BYTES = 2**24


class Reply(NamedTuple):
    is_answered: bool  # False if the task passed a limit.
    answer: Any
    cpu_seconds: float


def send(link: socket.socket, message: tuple[Any, ...]) -> None:
    link.sendall(pickle.dumps(message))


def receive(link: socket.socket) -> Any:
    """Raises EOFError or UnpicklingError if the other end is gone."""
    with link.makefile("rb") as stream:  # One message is under way at most, so it reads no more.
        return pickle.load(stream)


@functools.cache
def _compiled(schema: bytes) -> schemas.Fits | str:
    """The validator, or why there is none."""
    try:
        return schemas.validator(json.loads(schema))
    except ValueError as error:
        return str(error)


def _answer(question: Question, schema: bytes, text: str) -> Any:
    if question == "typed":
        return json.dumps(schemas.typed_arguments(json.loads(text), json.loads(schema)))
    fits = _compiled(schema)
    if question == "problem":
        return fits if isinstance(fits, str) else None
    if isinstance(fits, str):
        return None
    try:
        return fits(schemas.load_json(text))
    except ValueError:  # Such as a value that is nested too deeply to be checked.
        return False


def _serve(link: socket.socket, is_busy: mmap.mmap, cpu_seconds: float, memory_bytes: int) -> None:
    """Until the cache is full."""
    process = psutil.Process()
    full = process.memory_info().vms + _CACHE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (full + memory_bytes, full + memory_bytes))
    signal.signal(ABORT, signal.SIG_DFL)
    while process.memory_info().vms < full:
        task = receive(link)
        # Not the process's clock, which only moves in ticks while the timer runs.
        is_busy[0], began_at = True, time.thread_time()
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # Its signal ends the process.
        answer = _answer(*task)
        signal.setitimer(signal.ITIMER_PROF, 0)
        is_busy[0] = False
        send(link, (True, answer, time.thread_time() - began_at))


def _supervise(link: socket.socket, cpu_seconds: float, memory_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # A service manager may send SIGTERM to every process, and the worker still has to drain.
    for number in (ABORT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    is_busy = mmap.mmap(-1, 1)  # Shared with the forks.
    while True:
        is_busy[0] = False
        if not (fork := os.fork()):
            _serve(link, is_busy, cpu_seconds, memory_bytes)
            os._exit(0)
        _, status = os.waitpid(fork, 0)
        if is_busy[0]:
            send(link, (False, None, cpu_seconds))
        elif status:  # The worker has hung up, or a message may be half read or half written.
            return


if __name__ == "__main__":
    _supervise(socket.socket(fileno=0), float(sys.argv[1]), int(sys.argv[2]))
