"""The flags of `bench`, and its run from start to report."""

import argparse
import time
from contextlib import nullcontext
from functools import partial
from typing import Any

from worker.clients import flags, storage
from worker.clients.bench import envelope, report
from worker.clients.bench.envelope import Limits
from worker.clients.bench.items import Item, read_items, synthetic_items
from worker.clients.bench.measurements import Measurement, measure
from worker.clients.bench.report import Step
from worker.clients.bench.results import Results, open_results, resume
from worker.clients.client import Client
from worker.clients.concurrency import run_concurrently
from worker.clients.terminal import progress

_LEAST_SYNTHETIC_ITEMS = 20
_SYNTHETIC_ITEMS_PER_STREAM = 4


def main(args: list[str]) -> int:
    if args[:1] == ["envelope"]:
        return envelope.main(args[1:])
    options = flags.parse(_parser(), args)
    levels = sorted({level for group in options.concurrency for level in group})
    is_sweep = len(levels) > 1
    client = Client(options.url, options.api_key, options.timeout)
    given = read_items(options.items) if options.items else []
    if options.out:
        storage.prepare(options.out, options.items)
    if options.plot:
        report.prepare_plot(options.plot, options.items, options.out)
    fields = {"model": options.model or client.first_model(), "seed": options.seed}
    fields |= {"max_tokens": options.max_tokens} | ({"stop": options.stop} if options.stop else {})
    settings = {
        "--model": fields["model"],
        "--max-tokens": options.max_tokens,
        "--stop": options.stop,
        "--seed": options.seed,
        "--prompt-tokens": None if given else options.prompt_tokens,
        "--concurrency": "sweep" if is_sweep else levels[0],
    }
    with open_results(options.out, settings, given) if options.out else nullcontext() as results:
        steps = [
            _run_step(client, fields, _items(given, level, options), level, is_sweep, results)
            for level in levels
        ]
    limits = Limits.from_flags(options)
    report.print_table(steps, limits)
    if options.plot:
        report.plot(steps, limits, options.plot)
    return 0 if any(row.is_answered for step in steps for row in step.rows) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m worker bench",
        description="Times greedy, streamed answers. `bench envelope` judges the stored rows.",
    )
    flags.add_server_flags(parser, "--server", "--url")
    add, default = parser.add_argument, flags.SHOW_DEFAULT
    add("--items", metavar="FILE", type=flags.path, help="JSONL; default: synthetic prompts")
    add("--prompt-tokens", metavar="N", type=flags.positive, default=512, help=f"theirs; {default}")
    add("--out", metavar="FILE", type=flags.path, help="JSONL; run again to resume")
    add("--concurrency", metavar="N", type=_levels, nargs="+", default=[[1]], help="1,4,16 sweeps")
    add("--max-tokens", metavar="N", type=flags.positive, default=3072, help=default)
    add("--stop", metavar="TEXT", nargs="+", action="extend", default=[], help="stop sequences")
    add("--seed", metavar="N", type=int, default=0, help=default)
    add("--limit", metavar="N", type=flags.count, help="only the first N items")
    add("--longest-first", action="store_true", help="start with the longest prompts")
    add("--timeout", metavar="SECONDS", type=flags.seconds, default=300, help=default)
    add(
        "--plot",
        metavar="FILE",
        type=flags.path,
        nargs="?",
        const="bench.png",
        help="draw latency against throughput; without a name, in bench.png",
    )
    Limits.add_flags(parser)
    return parser


def _levels(text: str) -> list[int]:
    return [flags.positive(level) for level in text.replace(",", " ").split() or [text]]


def _items(given: list[Item], level: int, options: argparse.Namespace) -> list[Item]:
    count = options.limit or max(_LEAST_SYNTHETIC_ITEMS, _SYNTHETIC_ITEMS_PER_STREAM * level)
    items = given or synthetic_items(count, options.prompt_tokens, options.seed, level)
    items = items[: options.limit or None]
    return sorted(items, key=lambda item: -item.characters) if options.longest_first else items


def _run_step(
    client: Client,
    fields: dict[str, Any],
    items: list[Item],
    level: int,
    is_sweep: bool,
    results: Results | None,
) -> Step:
    tag = level if is_sweep else None
    rows = resume(results, items, tag) if results else []
    done = {row.item_id for row in rows}
    pending = [item for item in items if item.item_id not in done]
    with progress(f"Concurrency {level}", len(items), len(done)) as advance:

        def record(row: Measurement) -> None:
            row.concurrency = tag
            if results:
                results.append(row)
            rows.append(row)
            advance()

        start = time.perf_counter()
        run_concurrently(pending, partial(measure, client, fields), record, level)
        return Step(level, rows, None if done else time.perf_counter() - start)
