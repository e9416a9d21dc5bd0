import json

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


@pytest.mark.parametrize(("field", "is_too_old"), [("from_the_future", True), ("stop", False)])
def test_a_job_with_a_field_of_a_later_release_asks_for_an_upgrade(field, is_too_old):
    frame = {"request_type": "job", "id": "1", "job": {"task": "generate", field: 1}}
    with pytest.raises(to_worker.UnreadableError) as unreadable:
        to_worker.parse(json.dumps(frame).encode())
    assert ("upgrade" in str(unreadable.value), unreadable.value.work_id) == (is_too_old, "1")
