"""The entry point of `python -m worker`. gevent has patched the standard library by now."""

import os
import sys
from collections.abc import Callable

import gevent
from loguru import logger

from worker.daemon import memory
from worker.daemon.daemon import Daemon
from worker.daemon.settings import Settings
from worker.runtime import logs, traces
from worker.runtime.environment import read_variables
from worker.runtime.exits import ExitError


def main(args: list[str]) -> int:
    memory.return_freed_blocks()
    return run_with_settings(lambda settings: Daemon(settings).run())


def run_with_settings(command: Callable[[Settings], int | None]) -> int:
    """Load the settings, set up the log, and send every failure there."""
    logs.configure(log_format=read_variables().get("LOG_FORMAT", "text").lower())
    gevent.get_hub().print_exception = _log_uncaught  # type: ignore[method-assign,assignment]
    try:
        settings = Settings.load()
        logs.configure(settings.loguru_level, settings.log_format)
        traces.configure("inference-worker")
        code = command(settings) or 0
    except ExitError as error:
        logger.error("{}", error)
        code = error.code
    except KeyboardInterrupt:
        logger.warning("Interrupted")
        code = 130
    except Exception as error:
        logs.log_bug("The worker failed unexpectedly", error)
        code = 1
    sys.stdout.flush()
    traces.flush()
    logs.flush()
    os._exit(code)  # A thread may still be in a download, and nothing is left to clean up.


def _log_uncaught(context: object, kind: object, error: object, traceback: object) -> None:
    """gevent would print these past the log, as several lines of plain text."""
    if isinstance(error, Exception):
        logs.log_bug("A background task failed unexpectedly", error)
