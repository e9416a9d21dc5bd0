"""Streams answers through real processes while faults strike, and checks every byte.

Exits 1 if an answer is lost, duplicated or altered, or if a long-lived process grows. The seed
fixes the answers and the faults on offer. One whose target is busy with another is skipped.
"""

import argparse
import asyncio
import shutil
import tempfile
import time
from pathlib import Path

from benchmarks import command
from benchmarks.chaos import verdict
from benchmarks.chaos.trial import Plan, Trial

_FAILURES_SHOWN = 10
_OPTIONS = {
    "seed": "decides the answers and the faults",
    "requests": "at least this many",
    "faults": "at least this many",
    "workers": "3 or more",
    "time_limit": "seconds after which the run fails",
}


def parse_plan():
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    for name, meaning in _OPTIONS.items():
        parser.add_argument(
            "--" + name.replace("_", "-"),
            type=command.positive,
            default=getattr(Plan, name),
            help=f"{meaning} (default: %(default)s)",
        )
    parser.add_argument(
        "--redis", action="store_true", help="two coordinators and Valkey, with faults of their own"
    )
    plan = Plan(**vars(parser.parse_args()))
    if plan.workers < 3:
        parser.error("--workers must be 3 or more: one to spare, one to watch and one to kill")
    return plan


async def main(plan):
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    command.progress(f"Logs are in {folder}, and are removed if the run passes")
    trial, began_at = Trial(plan, folder), time.monotonic()
    reporter = asyncio.create_task(report_progress(trial.outcome))
    outcome = await trial.run()
    reporter.cancel()

    print(f"Seed {plan.seed}, {time.monotonic() - began_at:.0f} s: {summary(outcome)}")
    print(f"{outcome.in_background:,} of the requests were background responses")
    print(f"{outcome.hand_overs:,} hand-overs, {outcome.continuations:,} continued calls")
    print(f"{outcome.resumptions:,} resumed sessions, {outcome.set_asides:,} workers set aside")
    print(f"{outcome.hidden_deaths} further servers died of poison behind a lost link")
    if outcome.faults:
        kinds = [{"fault": kind, "count": count} for kind, count in sorted(outcome.faults.items())]
        print("", command.table(kinds), "", command.table(outcome.resources), "", sep="\n")
    if outcome.failures:
        print(*outcome.failures[:_FAILURES_SHOWN], f"FAILED: see {folder}", sep="\n")
        return 1
    shutil.rmtree(folder)
    print("Passed")
    return 0


async def report_progress(outcome):
    while True:
        await asyncio.sleep(15)
        command.progress(summary(outcome))


def summary(outcome):
    kinds = [*verdict.KINDS, *filter(outcome.answers.get, verdict.EXCUSED)]
    verdicts = ", ".join(f"{outcome.answers[kind]:,} {kind}" for kind in kinds)
    return f"{outcome.answers.total():,} requests, {outcome.faults.total():,} faults, {verdicts}"


if __name__ == "__main__":
    command.run(main(parse_plan()))
