"""`python -m worker bench envelope`: judges stored rows, for a script or CI to act on."""

import argparse

import msgspec

from worker.clients import flags, storage
from worker.clients.bench.envelope import Limits, judge
from worker.clients.bench.measurements import Measurement, read_measurements
from worker.clients.terminal import remark
from worker.runtime.exits import ConfigError


def main(args: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m worker bench envelope",
        description="Prints a benchmark's figures as JSON, and exits 1 unless they pass.",
    )
    add = parser.add_argument
    add("--outputs", metavar="FILE", type=flags.path, required=True, help="the rows of a run")
    add("--out", metavar="FILE", type=flags.path, help="write the JSON here too")
    add("--concurrency", metavar="N", type=flags.positive, help="the step of a sweep; default: 1")
    Limits.add_flags(parser)
    options = flags.parse(parser, args)

    rows = _one_step(read_measurements(options.outputs), options.concurrency or 1)
    figures, complaint = judge(rows, Limits.from_flags(options))
    report = msgspec.json.format(msgspec.json.encode(figures)) + b"\n"
    print(report.decode(), end="", flush=True)
    if options.out:
        storage.prepare(options.out, options.outputs)
        storage.replace(options.out, [report])
    if complaint:
        remark(f"FAIL: {complaint}.")
    return 1 if complaint else 0


def _one_step(rows: list[Measurement], concurrency: int) -> list[Measurement]:
    steps = sorted({row.concurrency for row in rows if row.concurrency})
    if steps and concurrency not in steps:
        raise ConfigError(f"The rows are a sweep over {steps}. Pick one with --concurrency.")
    return [row for row in rows if row.concurrency in (None, concurrency)]
