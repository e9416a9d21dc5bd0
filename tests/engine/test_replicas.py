import contextlib

import gevent
import pytest

from tests.support.engine import FakeServer, Rig, tiny_model
from worker.engine import replicas
from worker.engine.dialects.lorem import LoremServer
from worker.engine.failures import Kind, ServerError
from worker.engine.replicas import ReplicaPool


def healthy_pool(count, slots):
    pool = ReplicaPool([LoremServer() for _ in range(count)], slots)
    for replica in pool.replicas:
        pool.check(replica)
    return pool


def test_the_least_busy_replica_is_used_unless_it_has_failed_this_request():
    pool = healthy_pool(2, slots=4)
    with pool.lease() as first, pool.lease() as second:
        assert first.replica is not second.replica
    with pool.lease() as busy, pool.lease(avoid=set(pool.replicas) - {busy.replica}) as chosen:
        assert chosen.replica is busy.replica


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
    with pool.lease() as lease:
        lease.replica.back_off()
    assert pool.capacity == 8


def test_a_retry_waits_for_a_replica_that_has_not_failed_it():
    pool = healthy_pool(2, slots=1)
    leased = []

    def retry(failed):
        with pool.lease(avoid={failed}) as lease:
            leased.append(lease.replica)

    with pool.lease() as busy:
        (failed,) = set(pool.replicas) - {busy.replica}
        waiter = gevent.spawn(retry, failed)
        waiter.join(0.1)
    waiter.join()
    assert leased == [busy.replica]


def test_a_health_check_that_raises_is_only_a_failed_check(monkeypatch):
    pool = healthy_pool(1, slots=1)
    (replica,) = pool.replicas
    with monkeypatch.context() as patch:
        patch.setattr(replica.server, "identify", lambda: 1 / 0)
        pool.check(replica)
    assert not pool.healthy
    pool.check(replica)
    assert pool.healthy


def test_a_suspect_waits_for_its_first_token_alone():
    pool, leases = healthy_pool(1, slots=8), {}
    with contextlib.ExitStack() as stack:

        def ask(name, is_suspect):
            def take():
                leases[name] = stack.enter_context(pool.lease(is_suspect=is_suspect))

            gevent.spawn(take).join(0.01)

        ask("earlier", False), ask("suspect", True), ask("another", True), ask("later", False)
        order = ["earlier", "suspect", "another", "later"]
        for count, name in enumerate(order, 1):
            assert list(leases) == order[:count]
            leases[name].note_output()
            gevent.sleep(0.01)
    assert (pool.replicas[0].busy, pool.replicas[0].starting) == (0, 0)


def test_a_suspect_that_is_cancelled_while_it_waits_frees_the_replica():
    pool = healthy_pool(1, slots=8)
    with pool.lease():
        suspect = gevent.spawn(pool.lease(is_suspect=True).__enter__)
        suspect.join(0.01)
        suspect.kill()
        with pool.lease() as lease:
            assert lease.replica.busy == 2


@pytest.mark.parametrize("running, is_healthy", [(0, False), (1, True)])
def test_a_trial_that_finds_a_server_full_of_our_own_work_proves_nothing(
    monkeypatch, running, is_healthy
):
    pool = Rig(tiny_model(monkeypatch), FakeServer()).pool
    (replica,) = pool.replicas
    replica.server.trial_script = [ServerError(Kind.OVERLOAD, "HTTP 429")]
    replica.busy, replica.is_trial_due = running, True
    assert pool.confirm(replica) == is_healthy


def test_a_replica_is_out_while_its_trial_hangs(monkeypatch):
    monkeypatch.setattr(replicas, "SLOW_TRIAL_SECONDS", 0.05)
    pool, answered = Rig(tiny_model(monkeypatch), FakeServer()).pool, gevent.event.Event()
    (replica,) = pool.replicas
    replica.server.trial_script.insert(0, lambda _: answered.wait())
    replica.is_trial_due = True
    assert not pool.confirm(replica) and "one-token trial" in pool.problem
    answered.set()
    pool.check(replica)
    assert pool.healthy
