import asyncio

import pytest

from worker.coordinator.scheduler.pending_job import MAX_ANSWER_LENGTH, PendingJob, Setback
from worker.coordinator.service import Conversation, ServiceError
from worker.protocol.job import Job
from worker.protocol.to_coordinator import Token

CONVERSATION = Conversation("key", is_under_way=False)


async def read(ticket):
    assert ticket.is_over
    return [event async for event in ticket]


@pytest.mark.parametrize("job", [Job(json_schema={}), Job(tool_choice="required")])
def test_constrained_output_moves_only_before_its_first_token(job):
    ticket = PendingJob(job, CONVERSATION)
    ticket.suffer(Setback("interrupted", "lost"))
    assert not ticket.is_over
    ticket.add(Token("id", "", -1, None, raw="{"))
    ticket.suffer(Setback("interrupted", "lost"))
    with pytest.raises(ServiceError, match="constrained output"):
        asyncio.run(read(ticket))


def test_an_endless_answer_is_cut_off():
    ticket = PendingJob(Job(), CONVERSATION)
    for _ in range(3):
        ticket.add(Token("id", "x" * (MAX_ANSWER_LENGTH // 2), -1, None))
    with pytest.raises(ServiceError, match="size limit"):
        asyncio.run(read(ticket))
