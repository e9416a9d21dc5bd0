"""The table and the plot that end a run."""

import importlib.util
import sys
from pathlib import Path
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

from worker.clients import storage
from worker.clients.bench.envelope import Limits, judge, p95
from worker.clients.bench.measurements import Measurement
from worker.clients.terminal import remark, show
from worker.runtime.exits import ConfigError


class Step(NamedTuple):
    """The run at one concurrency."""

    concurrency: int
    rows: list[Measurement]
    seconds: float | None  # None if some rows are from an earlier run.

    @property
    def tokens_per_second(self) -> float:
        answered = [row for row in self.rows if row.is_answered]
        busy = sum(row.latency_ms or 0 for row in answered) / 1000
        seconds = self.seconds or busy / min(self.concurrency, len(answered) or 1)
        return sum(row.completion_tokens or 0 for row in answered) / seconds if seconds else 0


def print_table(steps: list[Step], limits: Limits) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    counts = ["Concurrency", "Answered", "Errors", "Over"]
    for title in [*counts, "TTFT p95\nms", "TPOT p95\nms", "Output\ntokens/s", "Envelope"]:
        table.add_column(title, justify="right")
    inside = []
    for step in steps:
        figures, complaint = judge(step.rows, limits)
        inside += [] if complaint else [step.concurrency]
        table.add_row(
            *map(str, (step.concurrency, figures.items, figures.errors, figures.over)),
            f"{figures.ttft_p95_ms:,.0f}",
            f"{figures.tpot_p95_ms:,.1f}",
            f"{'' if step.seconds else '~'}{step.tokens_per_second:,.1f}",
            "fail" if complaint else "pass",
        )
    Console(width=None if sys.stdout.isatty() else 100).print(table)
    if len(steps) > 1:
        show(f"Highest concurrency inside the envelope: {max(inside, default='none')}\n")
    _remark_on([row for step in steps for row in step.rows])


def _remark_on(rows: list[Measurement]) -> None:
    if error := next((row for row in rows if row.is_error), None):
        remark(f"The first error, on item {error.item_id}: {error.error}")
    if any(row.is_answered and row.prompt_tokens is None for row in rows):
        remark("Warning: the server sent no usage, so each streamed piece counts as one token.")


def prepare_plot(path: Path, *inputs: Path | None) -> None:
    """Raises ExitError now, rather than after a long run."""
    if importlib.util.find_spec("matplotlib") is None:
        raise ConfigError(
            "--plot needs matplotlib. In the project's folder, run: pip install '.[plot]'"
        )
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ConfigError("--plot takes a file name that ends in .png, .svg or .pdf.")
    storage.prepare(path, *inputs)


def plot(steps: list[Step], limits: Limits, path: Path) -> None:
    from matplotlib.figure import Figure

    steps = [step for step in steps if any(row.is_answered for row in step.rows)]
    throughputs = [step.tokens_per_second for step in steps]
    figure = Figure(figsize=(13, 4), layout="constrained")
    figure.suptitle("Latency against throughput, labelled by concurrency")
    panels = [
        ("ttft_ms", "Time to first token", limits.ttft_ms),
        ("tpot_ms", "Time per output token", limits.tpot_ms),
        ("latency_ms", "Total latency", None),
    ]
    for axes, (name, title, limit) in zip(figure.subplots(1, 3), panels, strict=True):
        latencies = [p95(getattr(row, name) for row in s.rows if row.is_answered) for s in steps]
        axes.plot(throughputs, latencies, marker="o")
        for step, point in zip(steps, zip(throughputs, latencies, strict=True), strict=True):
            label = str(step.concurrency)  # To the left, because the line leaves to the right.
            axes.annotate(label, point, xytext=(-5, 5), textcoords="offset points", ha="right")
        if limit is not None:
            axes.axhline(limit, color="firebrick", linestyle="--", label="limit")
            axes.legend()
        axes.update_datalim([(0, 0)])  # From zero, so that a small gain looks small.
        axes.margins(0.15)
        axes.set(xlim=(0, None), ylim=(0, None))
        axes.set(xlabel="Output tokens/s", ylabel=f"{title}, p95 (ms)")
    with storage.writing(path):
        figure.savefig(path)
