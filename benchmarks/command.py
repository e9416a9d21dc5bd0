"""What `scripts/chaos` and `scripts/bench` share as commands."""

import argparse
import asyncio
import signal
import sys

import uvloop
from huggingface_hub.utils import disable_progress_bars


def run(main):
    """Exit with the coroutine's result. A signal unwinds it, which ends its processes."""

    async def interruptible():
        task = asyncio.current_task()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        return await main

    disable_progress_bars()
    try:
        sys.exit(uvloop.run(interruptible()))
    except asyncio.CancelledError:
        sys.exit("Interrupted")


def positive(text):
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return number


def progress(text):
    print(text, file=sys.stderr, flush=True)


def table(rows):
    """Rows are dicts with the same keys. The first column is their label."""
    lines = [list(rows[0]), *([_cell(value) for value in row.values()] for row in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in lines
    )


def _cell(value):
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else value
