"""Runs INFERENCE_SERVER_COMMAND: starts it, restarts it, and stops it while it is idle."""

import contextlib
import math
import os
import re
import subprocess
from collections.abc import Callable, Iterator
from time import monotonic
from typing import IO, Any, Literal, TypeAlias

import gevent
import psutil
from gevent.event import Event
from gevent.fileobject import FileObjectPosix
from loguru import logger

from worker.daemon.settings import Settings
from worker.daemon.worker import server_options
from worker.engine.failures import Kind, ServerError
from worker.engine.servers.health import ServerProcess, State
from worker.engine.servers.server import Server
from worker.runtime.backoff import backoff
from worker.runtime.environment import read_variables
from worker.runtime.exits import ExitError
from worker.runtime.logs import log_bug
from worker.runtime.tether import tethered

_Task: TypeAlias = "gevent.Greenlet[..., Any]"

_POLL_SECONDS = 0.1
_START_SECONDS = 3600  # It may have to download its model.
_STOP_SECONDS = 10
_STABLE_SECONDS = 10  # After so long, the next restart is quick again.
_BACKOFF_SECONDS = 0.5, 60
_LINE_BYTES = 4096
# Keys, URLs that may hold one, and the worker's channel to systemd.
_PRIVATE = re.compile(
    r"(API_KEY|BEARER_TOKEN|BASIC_AUTH_\w+|(WORKER|CLIENT)_API_KEYS|(BACKEND|REDIS)_URL)(_FILE)?"
    r"|(INFERENCE|SAFETY)_SERVER_URL|CREDENTIALS_DIRECTORY|NOTIFY_SOCKET|WATCHDOG_(PID|USEC)",
    re.IGNORECASE,
)


class Supervisor:
    """The Program of a ServerProcess. The process's own checks say when the server hangs."""

    def __init__(self, settings: Settings, process: ServerProcess) -> None:
        self.is_resting = False
        self._settings, self._process = settings, process
        self._server = Server(process.url, server_options(settings))
        self._server.may_load = False
        self._is_up = False
        self._wanted = Event()
        self._wanted_at = -math.inf
        self._problem = "it did not start"
        self._failures = 0
        self._sick_starts = 0  # In a row. A server that is slow to warm up needs more patience.
        process.program = self

    @contextlib.contextmanager
    def running(self, may_rest: Callable[[], bool]) -> Iterator[None]:
        """The block ends only once the program and all that it started are gone."""
        keeper = gevent.spawn(self._keep, may_rest)
        try:
            yield
        finally:
            keeper.kill()

    def answers(self) -> bool:
        try:
            self._server.identify()
        except ServerError as error:
            return error.kind is Kind.FATAL  # Such as a wrong key, which no waiting cures.
        return True

    def wake(self) -> None:
        """Returns once it is up. Raises ServerError if this start fails."""
        failures, self._wanted_at = self._failures, monotonic()
        self._wanted.set()
        while not self._is_up:
            if self._failures > failures:
                raise ServerError(Kind.UNREACHABLE, self._problem)
            gevent.sleep(_POLL_SECONDS / 2)

    def _keep(self, may_rest: Callable[[], bool]) -> None:
        delays = backoff(*_BACKOFF_SECONDS)
        while True:
            began_at = monotonic()
            try:
                problem = self._run_once(may_rest)
            except OSError as error:
                problem = f"could not be started ({error.strerror})"
            except Exception as error:  # Or nothing would ever start it again.
                log_bug("The watch over the generation server failed unexpectedly", error)
                problem = "was stopped"
            if problem is None or monotonic() > began_at + _STABLE_SECONDS:
                delays = backoff(*_BACKOFF_SECONDS)
            if problem is None:
                self._wanted.wait()
                continue
            self.is_resting = False  # So that the checks find it down.
            self._problem, self._failures = f"it {problem}", self._failures + 1
            delay = next(delays)
            logger.warning(
                "The generation server {}. Starting it again in {:.1f} s", problem, delay
            )
            gevent.sleep(delay)

    def _run_once(self, may_rest: Callable[[], bool]) -> str | None:
        """Why it ended, or None if it was idle."""
        command = self._settings.inference_server_command
        logger.info("Starting the generation server: {}", command[0])  # The rest may hold a key.
        program = subprocess.Popen(
            tethered(command),
            env=_environment(),
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C must not reach it before the drain is over.
        )
        assert program.stdin and program.stdout
        relay: _Task = gevent.spawn(_log_output, program.stdout)
        watch: _Task = gevent.spawn(self._watch, program.pid, may_rest)
        ending: _Task = gevent.spawn(_exit_code, program)
        try:
            gevent.wait([watch, ending], count=1)
            return f"exited with code {ending.value}" if ending.ready() else watch.get()
        finally:
            self._is_up = False
            watch.kill(block=False)
            program.stdin.close()
            gevent.joinall([ending, relay], _STOP_SECONDS)

    def _watch(self, pid: int, may_rest: Callable[[], bool]) -> str | None:
        """Returns when the program should be stopped: with the problem, or None if it is idle."""
        give_up_at = monotonic() + _START_SECONDS
        while not self.answers():
            if monotonic() > give_up_at:
                return f"was not up after {_START_SECONDS} s"
            gevent.sleep(_POLL_SECONDS)
        self._is_up, self.is_resting, self._process.has_stopped_working = True, False, False
        idle_timeout = self._settings.inference_server_idle_timeout or math.inf
        well_at, busy_at = math.inf, monotonic()  # Its first trial may take long.
        while True:
            gevent.sleep(_POLL_SECONDS)
            now, process, condition = monotonic(), self._process, self._condition()
            if condition == "well" and process.deployments:
                self._sick_starts = 0
            patience = self._settings.server_down_timeout * 2**self._sick_starts
            if condition == "well" or (process.has_stopped_working and well_at > now):
                well_at = now
            elif process.attempts and not _is_suspended(pid):
                well_at = now  # Work may silence its health route, and has timeouts of its own.
            elif condition == "sick" and now > well_at + patience:
                self._sick_starts += patience < _START_SECONDS / 2
                return f"has not worked for {patience:g} s"
            if condition != "well" or not may_rest():
                busy_at = now
            if now > max(busy_at, process.leased_at, self._wanted_at) + idle_timeout:
                logger.info("Stopping the generation server, idle for {:g} s", idle_timeout)
                self._wanted.clear()
                self._is_up, self.is_resting = False, True
                return None

    def _condition(self) -> Literal["well", "sick", "untried"]:
        """A health route can answer while the engine behind it hangs, so the models count too."""
        deployments = self._process.deployments
        if self._process.has_stopped_working:
            return "sick"
        if any(each.is_healthy for each in deployments) or not deployments:
            return "well"
        is_down = self._process.health.state is State.OUT
        return "sick" if is_down or all(each.has_served for each in deployments) else "untried"


@contextlib.contextmanager
def server_for_a_command(settings: Settings) -> Iterator[None]:
    """For `check` and `probe`: runs the server, unless a worker does already. Raises ExitError."""
    supervisor = Supervisor(settings, ServerProcess(settings.inference_server_url[0], None))
    with contextlib.ExitStack() as stack:
        if settings.inference_server_command and not supervisor.answers():
            stack.enter_context(supervisor.running(may_rest=lambda: False))
            try:
                supervisor.wake()
            except ServerError as error:
                hint = "LOGURU_LEVEL=DEBUG shows its output"
                raise ExitError(f"INFERENCE_SERVER_COMMAND failed, as {error}. {hint}") from None
        yield


def _environment() -> dict[str, str]:
    """The worker's own, with what `.env` adds."""
    known = {name.upper() for name in os.environ}
    added = {name: value for name, value in read_variables().items() if name not in known}
    variables = {"PYTHONUNBUFFERED": "1", **added, **os.environ}
    return {name: value for name, value in variables.items() if not _PRIVATE.fullmatch(name)}


def _is_suspended(pid: int) -> bool:
    """Only then is a silent server surely not reading a prompt."""
    try:
        family = psutil.Process(pid).children(recursive=True)
        return any(each.status() == psutil.STATUS_STOPPED for each in family)
    except psutil.Error:
        return False


def _exit_code(program: subprocess.Popen[bytes]) -> int:
    """`wait` would block every greenlet, as gevent leaves this module unpatched."""
    while (code := program.poll()) is None:
        gevent.sleep(_POLL_SECONDS)
    return code


def _log_output(pipe: IO[bytes]) -> None:
    with pipe, FileObjectPosix(pipe.fileno(), "rb", close=False) as output:
        while data := output.readline(_LINE_BYTES):
            for line in filter(str.strip, data.decode(errors="replace").splitlines()):
                logger.info("Server: {}", line)
            gevent.sleep(0)  # A flood must not stall the answers.
