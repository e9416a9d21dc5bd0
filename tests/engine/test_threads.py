import threading
import time

import gevent
import pytest

from worker.engine.threads import in_thread, without_stalling

HUGE, SMALL = 2**21, 5000


def test_small_work_does_not_wait_behind_huge_work():
    release = threading.Event()
    huge = [gevent.spawn(in_thread, lambda: release.wait(20), HUGE) for _ in range(4)]
    gevent.sleep(0.01)
    assert without_stalling(lambda check: "done", SMALL) == "done"
    assert not any(greenlet.ready() for greenlet in huge)
    release.set()
    gevent.joinall(huge)


def test_abandoned_work_stops_or_never_starts():
    started, finished = [], []

    def work(check):
        started.append(True)
        for _ in range(2000):
            check()
            time.sleep(0.005)
        finished.append(True)

    waiting = [gevent.spawn(without_stalling, work, HUGE) for _ in range(3)]
    while not started:
        gevent.sleep(0.01)
    gevent.killall(waiting[::-1])
    in_thread(lambda: None, HUGE)  # Returns once the thread is free again.
    assert not finished and len(started) == 1


def test_the_works_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        without_stalling(lambda check: 1 / 0, SMALL)
