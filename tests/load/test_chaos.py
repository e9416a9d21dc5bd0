import asyncio

import psutil

from tests.load.chaos import faults
from tests.load.chaos.trial import Plan, Trial


def test_every_answer_survives_one_fault_of_each_kind(tmp_path):
    children_before = set(psutil.Process().children())
    plan = Plan(requests=100, faults=len(faults.KINDS), workers=4, time_limit=120)
    outcome = asyncio.run(Trial(plan, tmp_path).run())
    assert not outcome.failures, "\n".join(outcome.failures)
    assert outcome.answers["exact"] >= plan.requests
    assert len(outcome.faults) == len(faults.KINDS)
    assert outcome.hand_overs and outcome.continuations, "the faults hit nothing"
    assert set(psutil.Process().children()) <= children_before
