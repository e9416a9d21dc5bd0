import asyncio

import pytest

from worker.coordinator.scheduler.pending_job import MAX_ANSWER_LENGTH, PendingJob
from worker.coordinator.service import AffinityKey, ServiceError
from worker.coordinator.workers.executor import Setback
from worker.protocol.job import Job
from worker.protocol.to_coordinator import Token


def pending_job(job):
    return PendingJob(job, AffinityKey("key", is_under_way=False), 0, requeue=lambda *_: None)


async def read(pending):
    assert pending.is_over
    return [event async for event in pending]


@pytest.mark.parametrize("job", [Job(json_schema={}), Job(tool_choice="required")])
def test_constrained_output_moves_only_before_its_first_token(job):
    pending = pending_job(job)
    pending.give_back(Setback("interrupted", "lost"))
    assert not pending.is_over
    pending.add(Token("id", "", -1, None, raw="{"))
    pending.give_back(Setback("interrupted", "lost"))
    with pytest.raises(ServiceError, match="constrained output"):
        asyncio.run(read(pending))


def test_an_endless_answer_is_cut_off():
    pending = pending_job(Job())
    for _ in range(3):
        pending.add(Token("id", "x" * (MAX_ANSWER_LENGTH // 2), -1, None))
    with pytest.raises(ServiceError, match="size limit"):
        asyncio.run(read(pending))
