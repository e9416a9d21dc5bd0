import asyncio

import psutil
import pytest

from benchmarks.chaos import faults
from benchmarks.chaos.trial import Plan, Trial

ACROSS_REDIS = (
    *(kind for kind in faults.REDIS_KINDS if kind not in faults.KINDS),
    faults.FlapLink,
    faults.KillServer,
    faults.PoisonServers,
)


@pytest.mark.parametrize(
    ("redis", "kinds"), [(False, faults.KINDS), (True, ACROSS_REDIS)], ids=["alone", "with Redis"]
)
@pytest.mark.timeout(600)
def test_every_answer_survives_one_fault_of_each_kind(tmp_path, redis, kinds):
    children_before = set(psutil.Process().children())
    light = {"clients_per_worker": 3, "token_interval": 0.04}  # Leaves the CPU to restarts.
    plan = Plan(tour=kinds, time_limit=480, redis=redis, **light)
    outcome = asyncio.run(Trial(plan, tmp_path).run())
    assert not outcome.failures, "\n".join(outcome.failures)
    assert outcome.answers["exact"] > outcome.in_background > 0
    assert len(outcome.faults) == len(kinds)
    assert outcome.hand_overs and outcome.continuations and outcome.resumptions, (
        "the faults hit nothing"
    )
    assert set(psutil.Process().children()) <= children_before
