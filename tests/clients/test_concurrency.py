from itertools import count

import pytest

from worker.clients.concurrency import run_concurrently


def test_reading_keeps_no_further_ahead_than_there_are_threads():
    read, leads = [], []

    def items():
        for item in range(500):
            read.append(item)
            yield item

    run_concurrently(items(), str, lambda _: leads.append(len(read) - len(leads)), 4)
    assert (len(leads), max(leads) <= 4) == (500, True)


def test_nothing_is_recorded_after_a_record_fails():
    recorded = []

    def record(result):
        recorded.append(result)
        if len(recorded) == 50:
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        run_concurrently(count(), str, record, 8)
    assert len(recorded) == 50
