import pytest

from worker.protocol.limits import Context, Limit


@pytest.mark.parametrize(
    "limits, max_new_tokens, budget",
    [
        ([Limit(1024, 512)], 1000, 512),
        ([Limit(1000)], 100, 900),
        ([Limit(1000)], 600, 750),
        ([Limit(1000)], 0, 750),
        ([Limit(1024, 512), Limit(512)], 0, 384),
    ],
)
def test_room_is_reserved_where_only_a_total_is_known(limits, max_new_tokens, budget):
    assert Context(limits).prompt_budget(max_new_tokens) == budget
