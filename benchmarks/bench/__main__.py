"""Measures what the worker and the coordinator cost. Use a machine that is otherwise idle."""

import argparse
import json

import pytest

from benchmarks import command
from benchmarks.bench import (
    api,
    cancel,
    capacity,
    fairness,
    growing_chat,
    idle,
    llama,
    memory,
    mixed,
    model_swaps,
    prefix_cache,
    prompt,
    relay,
    routing,
    rush,
    scale_out,
    storing,
    worker_memory,
)
from benchmarks.rig import Rig

# Each has `measure(rig, options)`, which returns tables by their titles.
BENCHMARKS = {
    "relay": relay,
    "prompt": prompt,
    "api": api,
    "rush": rush,
    "storing": storing,
    "growing": growing_chat,
    "routing": routing,
    "mixed": mixed,
    "fairness": fairness,
    "swaps": model_swaps,
    "cancel": cancel,
    "llama": llama,
    "cache": prefix_cache,
    "replicas": scale_out,
    "capacity": capacity,
    "idle": idle,
    "peaks": worker_memory,
    "memory": memory,
}


def parse_options():
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description=__doc__,
        epilog="\n".join(f"{name:10}{module.__doc__}" for name, module in BENCHMARKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="from the list below; default all")
    parser.add_argument("--json", action="store_true", help="print one JSON object, not tables")
    parser.add_argument(
        "--redis",
        action="store_true",
        help="use two coordinators and Valkey, wherever a benchmark has a coordinator",
    )

    def size(flag, default, meaning, kind=command.positive):
        parser.add_argument(
            flag, type=kind, default=default, metavar="N", help=f"{meaning} (default: {default})"
        )

    size(
        "--streams",
        "128",
        "relay, api, rush, storing, capacity: streams at once, or a list of them",
        _numbers,
    )
    size("--seconds", 10, "how long each stream or load lasts")
    size("--idle", 1000, "idle: simulated workers")
    size("--long-answer", 10_000, "relay: tokens of the long answer")
    size("--stored", 100_000, "storing: responses in the store")
    size("--turns", 60, "cache: the chat's length")
    size("--repeats", 5, "prompt: samples. cancel takes 4 times as many, llama 10, api 20")
    options = parser.parse_intermixed_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"unknown: {', '.join(sorted(unknown))}. Choose from {', '.join(BENCHMARKS)}")
    return options


def _numbers(text):
    return [command.positive(number) for number in text.split(",")]


async def main(options):
    results = {}
    for name in options.names or BENCHMARKS:
        command.progress(f"Running {name}")
        try:
            async with Rig() as rig:
                results[name] = await BENCHMARKS[name].measure(rig, options)
        except pytest.skip.Exception as missing_program:
            command.progress(f"Skipped {name}: {missing_program}")
            continue
        if not options.json:
            for title, rows in results[name].items():
                print(f"\n{title}\n{command.table(rows)}\n", flush=True)
    if options.json:
        print(json.dumps(results, indent=2))
    return 1 if set(options.names) - set(results) else 0


if __name__ == "__main__":
    command.run(main(parse_options()))
