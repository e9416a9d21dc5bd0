"""The latency envelope: its limits, and the figures that say whether rows keep within them."""

import argparse
from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

import msgspec
from msgspec import Struct

from worker.clients import flags, storage
from worker.clients.bench.measurements import Measurement, read_measurements
from worker.clients.terminal import remark
from worker.runtime.exits import ConfigError


class Limits(NamedTuple):
    """The envelope: how slow an answer may be, and how many may be slower or fail."""

    ttft_ms: float = 4000
    tpot_ms: float = 20
    long_above: int = 32768
    long_ttft_ms: float = 25000
    long_e2e_ms: float = 75000
    max_violation_share: float = 0.01
    max_error_share: float = 0.01

    @classmethod
    def add_flags(cls, parser: argparse.ArgumentParser) -> None:
        group = parser.add_argument_group("limits of the envelope")
        milliseconds = flags.number(float, 0)
        for name, unit, kind, meaning in [
            ("ttft_ms", "MS", milliseconds, "time to the first token"),
            ("tpot_ms", "MS", milliseconds, "time per output token"),
            ("long_above", "TOKENS", flags.count, "a larger prompt is long"),
            ("long_ttft_ms", "MS", milliseconds, "time to the first token of a long prompt"),
            ("long_e2e_ms", "MS", milliseconds, "total latency of a long prompt"),
            ("max_violation_share", "SHARE", flags.share, "of answered items over a limit"),
            ("max_error_share", "SHARE", flags.share, "of requests that fail"),
        ]:
            group.add_argument(
                "--" + name.replace("_", "-"),
                metavar=unit,
                type=kind,
                default=cls._field_defaults[name],
                help=f"{meaning}; {flags.SHOW_DEFAULT}",
            )

    @classmethod
    def from_flags(cls, options: argparse.Namespace) -> "Limits":
        return cls(*(getattr(options, name) for name in cls._fields))

    def is_long(self, row: Measurement) -> bool:
        return (row.prompt_tokens or 0) > self.long_above

    def is_over(self, row: Measurement) -> bool:
        ttft, latency = row.ttft_ms or 0, row.latency_ms or 0
        if (row.completion_tokens or 0) > 1 and (row.tpot_ms or 0) > self.tpot_ms:
            return True
        if self.is_long(row):
            return ttft > self.long_ttft_ms or latency > self.long_e2e_ms
        return ttft > self.ttft_ms


class Figures(Struct):
    """Its fields are the keys that `bench envelope` prints."""

    items: int
    over: int
    violation_share: float
    envelope_pass: bool
    ttft_p95_ms: float
    ttft_p95_short_ms: float
    ttft_p95_long_ms: float
    e2e_p95_long_ms: float
    tpot_p95_ms: float
    completion_tokens_mean: float
    cut_off: int
    errors: int


def judge(rows: list[Measurement], limits: Limits) -> tuple[Figures, str | None]:
    """The figures, and why the rows fail if they do."""
    answered = [row for row in rows if row.is_answered]
    long = [row for row in answered if limits.is_long(row)]
    over = sum(map(limits.is_over, answered))
    share = over / len(answered) if answered else 1.0
    figures = Figures(
        items=len(answered),
        over=over,
        violation_share=round(share, 4),
        envelope_pass=bool(answered) and share <= limits.max_violation_share,
        ttft_p95_ms=p95(row.ttft_ms for row in answered),
        ttft_p95_short_ms=p95(row.ttft_ms for row in answered if not limits.is_long(row)),
        ttft_p95_long_ms=p95(row.ttft_ms for row in long),
        e2e_p95_long_ms=p95(row.latency_ms for row in long),
        tpot_p95_ms=p95(row.tpot_ms for row in answered),
        completion_tokens_mean=round(fmean([r.completion_tokens or 0 for r in answered] or [0]), 1),
        cut_off=sum(row.finish_reason == "length" for row in answered),
        errors=sum(row.is_error for row in rows),
    )
    if not answered:
        return figures, "nothing was answered"
    if figures.errors / len(rows) > limits.max_error_share:
        return figures, f"{figures.errors} of {len(rows)} requests were errors"
    if not figures.envelope_pass:
        return figures, f"{over} of {len(answered)} items are over a limit"
    return figures, None


def p95(values: Iterable[float | None]) -> float:
    ordered = sorted(value for value in values if value is not None)
    return ordered[len(ordered) * 95 // 100] if ordered else 0.0


def main(args: list[str]) -> int:
    """`bench envelope`: judges stored rows, for a script or CI to act on."""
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
