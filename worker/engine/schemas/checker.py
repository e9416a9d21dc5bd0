"""Gives each job's schemas their share of two child processes.

A task first gets a moment in the quick one. If that is too little, it starts again in the slow one,
where it waits only behind other costly tasks.
"""

import atexit
import contextlib
import hashlib
import json
import os
import pickle
import subprocess
import sys
from typing import Any

import gevent
from cachetools import LRUCache
from gevent import socket
from gevent.queue import Queue

from worker.engine.schemas import child
from worker.protocol import codec
from worker.protocol.job import JobError, invalid
from worker.text.output.schemas import Schema

_QUICK_SECONDS, _QUICK_MEMORY_BYTES = 0.03, 2**24
_SLOW_SECONDS, _SLOW_MEMORY_BYTES = 2, 2**27
_JOB_SECONDS = 10  # Of CPU, for all of a job's tasks.
_QUICK_TASK_BYTES = 2**20
_MAX_TASK_BYTES = 2**24  # The child must be able to receive it, whatever it then does.
_REPLY_SECONDS = 30
_REMEMBERED_SCHEMAS = 2**13  # Each is a digest, of about 200 bytes with its entry.


class _Process:
    """One child, started when it is first needed. Tasks take turns, in the order they came."""

    def __init__(self, cpu_seconds: float, memory_bytes: int) -> None:
        self._command = [sys.executable, "-P", "-m", child.__name__]
        self._command += [str(cpu_seconds), str(memory_bytes)]
        self._child: subprocess.Popen[bytes] | None = None
        # Not a lock: a greenlet that releases one can take it again before any other runs.
        self._turn: Queue[None] = Queue(items=[None])
        atexit.register(self._close)

    def run(self, task: tuple[Any, ...]) -> child.Reply:
        """Raises JobError. If the calling greenlet is killed, the task ends too."""
        self._turn.get()
        try:
            return self._exchange(task)
        except BaseException as error:
            self._stop()
            if isinstance(error, OSError | EOFError | pickle.UnpicklingError):
                problem = f"the process that checks schemas failed: {error!r}"
                raise JobError("interrupted", problem, cause=problem) from None
            raise
        finally:
            self._turn.put(None)

    def _exchange(self, task: tuple[Any, ...]) -> child.Reply:
        if self._child is None or self._child.poll() is not None:
            self._stop()
            self._start()
        child.send(self._link, task)
        return child.Reply(*child.receive(self._link))

    def _start(self) -> None:
        self._link, theirs = socket.socketpair()
        self._link.settimeout(_REPLY_SECONDS)
        with theirs:
            os.set_blocking(theirs.fileno(), True)
            self._child = subprocess.Popen(
                self._command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # It may quote an answer.
                env={"PYTHONPATH": os.pathsep.join(sys.path)},  # No secrets.
                start_new_session=True,
            )

    def _stop(self) -> None:
        if self._child is None:
            return
        self._link.close()
        with contextlib.suppress(ProcessLookupError, PermissionError):  # It is gone already.
            os.killpg(self._child.pid, child.ABORT)
        gevent.spawn(_reap, self._child)
        self._child = None

    def _close(self) -> None:
        if self._child:
            self._link.close()
            self._child.wait()


def _reap(process: subprocess.Popen[bytes]) -> None:
    while process.poll() is None:
        gevent.sleep(0.1)


_QUICK = _Process(_QUICK_SECONDS, _QUICK_MEMORY_BYTES)
_SLOW = _Process(_SLOW_SECONDS, _SLOW_MEMORY_BYTES)
_CHECKABLE: LRUCache[bytes, bool] = LRUCache(_REMEMBERED_SCHEMAS)


class BoundedChecker:
    """One job's `Checker`. Other greenlets run while it waits."""

    def __init__(self) -> None:
        self._seconds_left: float = _JOB_SECONDS

    def problem(self, schema: Schema, param: str) -> str | None:
        encoded = codec.encode(schema)
        digest = hashlib.sha256(encoded).digest()
        if _CHECKABLE.get(digest):
            return None
        problem: str | None = self._ask("problem", encoded, "", param)
        if problem is None:
            _CHECKABLE[digest] = True
        return problem

    def fits(self, schema: Schema, text: str, param: str) -> bool | None:
        verdict: bool | None = self._ask("fits", codec.encode(schema), text, param)
        return verdict

    def typed(self, schema: Schema, arguments: dict[str, Any]) -> dict[str, Any]:
        text = self._ask("typed", codec.encode(schema), json.dumps(arguments), "tools")
        typed: dict[str, Any] = json.loads(text)
        return typed

    def _ask(self, question: child.Question, schema: bytes, text: str, param: str) -> Any:
        size = len(schema) + sys.getsizeof(text)
        for process, max_size in ((_QUICK, _QUICK_TASK_BYTES), (_SLOW, _MAX_TASK_BYTES)):
            if size <= max_size and self._seconds_left > 0:
                reply = process.run((question, schema, text))
                self._seconds_left -= reply.cpu_seconds
                if reply.is_answered:
                    return reply.answer
        raise invalid(
            param,
            f"has a schema that is too costly to check. One check may take {_SLOW_SECONDS} s and "
            f"{_SLOW_MEMORY_BYTES // 2**20} MiB, and all of a request's {_JOB_SECONDS} s",
        )
