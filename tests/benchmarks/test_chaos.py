import asyncio

import psutil
import pytest

from benchmarks.chaos import faults
from benchmarks.chaos.trial import Plan, Trial


@pytest.mark.parametrize("redis", [False, True], ids=["alone", "with Redis"])
@pytest.mark.timeout(420)
def test_every_answer_survives_one_fault_of_each_kind(tmp_path, redis):
    kinds = faults.REDIS_KINDS if redis else faults.KINDS
    children_before = set(psutil.Process().children())
    slow = 0.03  # Leaves the CPU to restarts.
    plan = Plan(requests=100, faults=len(kinds), time_limit=300, redis=redis, token_interval=slow)
    outcome = asyncio.run(Trial(plan, tmp_path).run())
    assert not outcome.failures, "\n".join(outcome.failures)
    assert outcome.answers["exact"] >= plan.requests
    assert outcome.in_background
    assert len(outcome.faults) == len(kinds)
    assert outcome.hand_overs and outcome.continuations and outcome.resumptions, (
        "the faults hit nothing"
    )
    assert set(psutil.Process().children()) <= children_before
