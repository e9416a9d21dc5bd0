import threading

from worker.engine.dialects.lorem import LoremServer
from worker.engine.replicas import ReplicaPool


def healthy_pool(replicas, slots):
    pool = ReplicaPool([LoremServer() for _ in range(replicas)], slots)
    for replica in pool.replicas:
        pool.check(replica)
    return pool


def test_the_least_busy_replica_is_used_unless_it_has_failed_this_request():
    pool = healthy_pool(2, slots=4)
    with pool.lease() as first, pool.lease() as second:
        assert first is not second
    with pool.lease() as busy, pool.lease(avoid=set(pool.replicas) - {busy}) as chosen:
        assert chosen is busy


def test_overload_lowers_the_slots_and_success_slowly_restores_them():
    pool = healthy_pool(1, slots=8)
    (replica,) = pool.replicas
    for replica.busy in (8, 7, 6):
        replica.back_off()
    replica.busy, history = 0, []
    for _ in range(20):
        history.append(pool.capacity)
        with pool.lease():
            pass
    assert history == [5] * 5 + [6] * 6 + [7] * 7 + [8] * 2


def test_a_request_that_fails_alone_lowers_nothing():
    pool = healthy_pool(1, slots=8)
    with pool.lease() as replica:
        replica.back_off()
    assert pool.capacity == 8


def test_a_retry_waits_for_a_replica_that_has_not_failed_it():
    pool = healthy_pool(2, slots=1)
    leased = []

    def retry(failed):
        with pool.lease(avoid={failed}) as replica:
            leased.append(replica)

    with pool.lease() as busy:
        (failed,) = set(pool.replicas) - {busy}
        waiter = threading.Thread(target=retry, args=(failed,))
        waiter.start()
        waiter.join(0.1)
    waiter.join()
    assert leased == [busy]


def test_a_health_check_that_raises_is_only_a_failed_check(monkeypatch):
    pool = healthy_pool(1, slots=1)
    (replica,) = pool.replicas
    monkeypatch.setattr(replica.server, "check_health", lambda: 1 / 0)
    pool.check(replica)
    assert not pool.healthy
    pool.check(replica)
    assert pool.healthy
