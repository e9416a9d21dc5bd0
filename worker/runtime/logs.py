"""One log stream on stderr, for this package and for the libraries under it."""

import atexit
import json
import logging
import re
import traceback
from datetime import datetime
from typing import TYPE_CHECKING, cast

from loguru import logger

from worker.runtime.stderr import LineWriter

if TYPE_CHECKING:
    from loguru import Message, Record

_TRACEBACK_FRAMES = 30
_FLUSH_SECONDS = 1
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+@")

_stderr = LineWriter(describe_loss=str)


def configure(level: str = "INFO", log_format: str = "text") -> None:
    render = _as_json if log_format == "json" else _as_text

    def write(message: "Message") -> None:
        _stderr.write(render(message.record))

    _stderr.describe_loss = lambda count: render(_loss_record(count))
    logger.remove()
    logger.add(write, level=level, format="{message}", backtrace=False, diagnose=False)
    logging.basicConfig(handlers=[_ToLoguru()], level=logging.WARNING, force=True)
    logging.captureWarnings(True)


@atexit.register
def flush() -> None:
    """Give a slow reader a moment for the last lines."""
    _stderr.flush(_FLUSH_SECONDS)


def adopt(*library_loggers: str) -> None:
    """Take over from libraries that add a handler of their own when they are imported."""
    for name in library_loggers:
        library = logging.getLogger(name)
        library.handlers.clear()
        library.propagate = True


def log_bug(summary: str, error: BaseException) -> None:
    """Log where an unexpected exception arose. Its message may quote a user, so that is DEBUG."""
    stack = "".join(traceback.format_tb(error.__traceback__, limit=-_TRACEBACK_FRAMES))
    logger.bind(traceback=stack).error("{}: {}", summary, type(error).__name__)
    logger.debug("{}: {!r}", summary, error)


class _ToLoguru(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = "ERROR" if record.levelno >= logging.ERROR else "WARNING"
        if record.levelno >= logging.WARNING:
            logger.log(level, "{}: {}", record.name, record.getMessage())


def without_credentials(text: str) -> str:
    """Take user names and passwords out of any URLs."""
    return _URL_CREDENTIALS.sub("", text)


def one_line(text: str) -> str:
    """Escape whatever could start a new line or steer a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _loss_record(count: int) -> "Record":
    message = f"Dropped {count} log lines, as the log's reader did not keep up"
    head = {"time": datetime.now().astimezone(), "level": logger.level("WARNING")}
    return cast("Record", head | {"message": message, "extra": {}})


def _as_text(record: "Record") -> str:
    fields = "".join([f" {name}={value}" for name, value in record["extra"].items()])
    line = one_line(without_credentials(record["message"]) + fields)
    local_time = record["time"].isoformat(" ", "milliseconds")[:23]  # Without the zone.
    return f"{local_time} {record['level'].name:<7} {line}"


def _as_json(record: "Record") -> str:
    head = {"time": record["time"].isoformat(), "level": record["level"].name}
    return json.dumps(
        head | {"message": without_credentials(record["message"])} | record["extra"], default=str
    )
