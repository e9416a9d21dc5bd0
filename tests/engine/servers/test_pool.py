import contextlib
import dataclasses

import gevent
import pytest

from tests.support.engine import FakeServer, Rig, tiny_model
from worker.engine.dialects.lorem import LoremServer
from worker.engine.failures import Kind, ServerError
from worker.engine.servers import pool as replicas
from worker.engine.servers.pool import Claim, DeploymentPool
from worker.protocol.job import GenerateJob
from worker.protocol.limits import Limit
from worker.protocol.prefixes import prefixes_of


def healthy_pool(count, slots):
    pool = DeploymentPool([LoremServer() for _ in range(count)], slots)
    for replica in pool.replicas:
        pool.check(replica)
    return pool


def test_the_least_busy_replica_is_used_unless_it_has_failed_this_request():
    pool = healthy_pool(2, slots=4)
    with pool.lease(Claim()) as first, pool.lease(Claim()) as second:
        assert first.replica is not second.replica
    with (
        pool.lease(Claim()) as busy,
        pool.lease(Claim(failed_on=set(pool.replicas) - {busy.replica})) as chosen,
    ):
        assert chosen.replica is busy.replica


@pytest.mark.parametrize("is_other_answered", [False, True])
def test_a_death_is_laid_on_the_prompt_that_was_being_read_if_there_was_one(is_other_answered):
    pool = healthy_pool(1, slots=2)
    with pool.lease(Claim()) as answered, pool.lease(Claim()) as other:
        pool.note_output(answered)
        if is_other_answered:
            pool.note_output(other)
        answered.replica.note_death()
    assert (answered.saw_death, other.saw_death) == (is_other_answered, True)


def test_overload_lowers_the_slots_and_success_slowly_restores_them():
    pool = healthy_pool(1, slots=8)
    (replica,) = pool.replicas
    for running in (8, 7, 6):
        with contextlib.suppress(GeneratorExit), contextlib.ExitStack() as stack:
            for _ in range(running):
                stack.enter_context(pool.lease(Claim()))
            replica.back_off()
            raise GeneratorExit  # Cancelled, so no success.
    history = []
    for _ in range(20):
        history.append(pool.capacity)
        with pool.lease(Claim()):
            pass
    assert history == [5] * 5 + [6] * 6 + [7] * 7 + [8] * 2


def test_a_request_that_fails_alone_lowers_nothing():
    pool = healthy_pool(1, slots=8)
    with pool.lease(Claim()) as lease:
        lease.replica.back_off()
    assert pool.capacity == 8


def test_a_retry_waits_for_a_replica_that_has_not_failed_it():
    pool = healthy_pool(2, slots=1)
    leased = []

    def retry(failed):
        with pool.lease(Claim(failed_on={failed})) as lease:
            leased.append(lease.replica)

    with pool.lease(Claim()) as busy:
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
                leases[name] = stack.enter_context(pool.lease(Claim(is_suspect=is_suspect)))

            gevent.spawn(take).join(0.01)

        ask("earlier", False), ask("suspect", True), ask("another", True), ask("later", False)
        order = ["earlier", "suspect", "another", "later"]
        for count, name in enumerate(order, 1):
            assert list(leases) == order[:count]
            pool.note_output(leases[name])
            gevent.sleep(0.01)
    assert pool.replicas[0].leases == pool.replicas[0].starting == set()


def test_a_suspect_that_is_cancelled_while_it_waits_frees_the_replica():
    pool = healthy_pool(1, slots=8)
    with pool.lease(Claim()):
        suspect = gevent.spawn(pool.lease(Claim(is_suspect=True)).__enter__)
        suspect.join(0.01)
        suspect.kill()
        with pool.lease(Claim()) as lease:
            assert len(lease.replica.leases) == 2


@pytest.mark.parametrize("running, is_healthy", [(0, False), (1, True)])
def test_a_trial_that_finds_a_server_full_of_our_own_work_proves_nothing(
    monkeypatch, running, is_healthy
):
    pool = Rig(tiny_model(monkeypatch), FakeServer()).pool
    (replica,) = pool.replicas
    replica.server.trial_script = [ServerError(Kind.OVERLOAD, "HTTP 429")]
    with pool.lease(Claim()) if running else contextlib.nullcontext():
        replica.is_trial_due = True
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


def test_a_replica_gets_no_work_while_its_check_is_overdue(monkeypatch):
    monkeypatch.setattr(replicas, "_OVERDUE_SHARE", 0)
    pool, answered = healthy_pool(1, slots=1), gevent.event.Event()
    (replica,) = pool.replicas
    monkeypatch.setattr(replica.server, "identify", answered.wait)
    pool.start_check(replica).join(0.01)
    job = gevent.spawn(pool.lease(Claim()).__enter__)
    job.join(0.01)
    assert not replica.leases
    answered.set()
    assert job.get(timeout=30).replica is replica


def test_a_slow_server_that_hangs_up_after_every_check_is_not_checked_without_end(monkeypatch):
    monkeypatch.setattr(replicas, "_UNHEALTHY_POLL_SECONDS", 0.2)
    pool = healthy_pool(1, slots=1)
    (replica,) = pool.replicas
    monkeypatch.setattr(replica.server, "identify", lambda: gevent.sleep(0.25))
    pool._note_hang_up(replica)
    pool.start_check(replica).join()
    pool._note_hang_up(replica)
    assert replica.has_room


def test_a_hang_up_is_heeded_however_soon_after_an_outage(monkeypatch):
    monkeypatch.setattr(replicas, "_UNHEALTHY_POLL_SECONDS", 3600)
    pool = Rig(tiny_model(monkeypatch), server := FakeServer()).pool
    (replica,) = pool.replicas
    for _ in range(2):
        server.health_error = ServerError(Kind.UNREACHABLE, "refused")
        pool._note_hang_up(replica)
        assert not replica.has_room and not pool.confirm(replica)
        server.health_error = None
        pool.check(replica)
        assert replica.is_healthy and replica.has_room


def prompt_claim(*texts):
    return Claim(prefixes=prefixes_of(GenerateJob(prompt="".join(text * 2000 for text in texts))))


def test_a_prompt_returns_to_the_replica_that_has_its_start():
    pool = healthy_pool(3, slots=8)

    def replica_for(*texts):
        with pool.lease(prompt_claim(*texts)) as lease:
            return lease.replica

    homes = {system: replica_for(system) for system in ("Be brief.", "Be kind.", "Be fair.")}
    assert set(homes.values()) == set(pool.replicas)
    for system in [*reversed(homes), *homes]:
        assert replica_for(system, "Hi") is homes[system]


@pytest.mark.parametrize("slots, at_home", [(100, replicas.CACHE_WORTH), (2, 2)])
def test_but_not_if_that_is_much_busier_or_full(slots, at_home):
    pool = healthy_pool(2, slots)
    with contextlib.ExitStack() as stack:
        leases = [
            stack.enter_context(pool.lease(prompt_claim("Be brief."))) for _ in range(at_home + 1)
        ]
    home, other = pool.replicas
    assert [lease.replica for lease in leases] == [home] * at_home + [other]


def test_a_failure_during_a_trial_brings_another(monkeypatch):
    pool = Rig(tiny_model(monkeypatch), FakeServer()).pool
    (replica,) = pool.replicas
    replica.server.trial_script.insert(0, lambda _: setattr(replica, "is_trial_due", True))
    replica.is_trial_due = True
    assert pool.confirm(replica) and pool.confirm(replica) and replica.server.trials == 2


def test_a_replica_that_never_got_in_does_not_shorten_the_context(monkeypatch):
    rig = Rig(tiny_model(monkeypatch), FakeServer(), FakeServer())
    sick = rig.pool.replicas[1]
    sick.server.info = dataclasses.replace(sick.server.info, limit=Limit(total=10))
    assert rig.pool.confirm(sick) and rig.pool.limits == [Limit(total=10)]
    sick.server.trial_script = [ServerError(Kind.FATAL, "HTTP 404")]
    rig.pool.admit_by(rig.admission)
    assert rig.pool.limits == []
