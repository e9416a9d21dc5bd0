import pytest

from worker.protocol import to_worker


@pytest.mark.parametrize(
    "data, work_id",
    [
        (b"{oops", None),
        (b"[]", None),
        (b"[" * 100_000, None),
        (b'{"id": "a", "request_type": "new"}', None),
        (b'{"id": 7, "request_type": "work"}', None),
        (b'{"id": "a", "request_type": "work", "thread": 7}', "a"),
        (b'{"id": "a", "request_type": "job", "job": {"task": "generate", "stop": 1}}', "a"),
    ],
    ids=range(7),
)
def test_only_unreadable_work_is_answered(data, work_id):
    with pytest.raises(to_worker.UnreadableError) as unreadable:
        to_worker.parse(data)
    assert unreadable.value.work_id == work_id
