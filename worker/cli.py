"""Picks the command. Its module is imported only when it runs, so each starts fast."""

import argparse
import os
import sys
from typing import NamedTuple

from worker import __version__
from worker.runtime.exits import ExitError
from worker.runtime.imports import import_quickly


class Command(NamedTuple):
    """`module` has a `main(args: list[str]) -> int`, which parses the command's own flags."""

    module: str
    summary: str
    under_gevent: bool = False
    extra: str | None = None


DAEMON = Command("worker.daemon.main", "run the daemon", under_gevent=True)
COMMANDS = {
    "check": Command("worker.daemon.check", "try the settings and every peer", under_gevent=True),
    "probe": Command("worker.daemon.probe.main", "measure the server's limits", under_gevent=True),
    "demo": Command(
        "worker.clients.demo.main", "chat with a small model on this machine", extra="local"
    ),
    "coordinator": Command(
        "worker.coordinator.main", "serve workers behind an OpenAI API", extra="coordinator"
    ),
    "chat": Command("worker.clients.chat", "chat with an OpenAI-compatible URL"),
    "batch": Command("worker.clients.batch.main", "regenerate conversations with a model"),
    "bench": Command("worker.clients.bench.main", "measure latency against an envelope"),
    "verify": Command("worker.clients.verify", "compare answers with a golden file"),
}


def main(args: list[str] | None = None) -> int:
    # loguru would read LOGURU_LEVEL on import, and crash on a value that the settings can explain.
    os.environ["LOGURU_AUTOINIT"] = "False"
    args = sys.argv[1:] if args is None else args
    name = _parser().parse_args(args[:1]).command
    command = COMMANDS[name] if name else DAEMON
    try:
        return _run(command, args[1:])
    except ExitError as error:
        print(error, file=sys.stderr)
        return error.code
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m worker",
        description="Without a command, runs the daemon.\n"
        "Settings come from the environment, then from .env.",
        epilog="commands:\n" + "\n".join(f"  {n:<13}{c.summary}" for n, c in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument(
        "command", nargs="?", choices=COMMANDS, metavar="COMMAND", help="each has its own --help"
    )
    return parser


def _run(command: Command, args: list[str]) -> int:
    if command.under_gevent:
        from gevent import monkey

        # gevent's subprocess module works only in the main thread.
        monkey.patch_all(subprocess=False, os=False, signal=False)
    try:
        module = import_quickly(command.module)
    except ModuleNotFoundError as error:
        if command.extra is None:
            raise
        raise ExitError(
            f"This command needs the package {error.name}. "
            f"Install again with the extra `{command.extra}`: pip install '.[{command.extra}]' in "
            f"the project's folder, or pip install 'inference-worker[{command.extra}] @ git+URL'"
        ) from error
    code: int = module.main(args)
    return code
