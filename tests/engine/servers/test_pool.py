import contextlib
import dataclasses

import gevent
import pytest

from tests.support.engine import FakeServer, Rig, tiny_model
from worker.engine.failures import CutError, Kind, ServerError
from worker.engine.servers import pool as pools
from worker.engine.servers.pool import Claim, DeploymentPool
from worker.protocol.job import Dispatch, GenerateJob
from worker.protocol.limits import Limit
from worker.protocol.prefixes import prefixes_of


def healthy_pool(count, slots):
    pool = DeploymentPool([FakeServer() for _ in range(count)], slots)
    for deployment in pool.deployments:
        pool.check(deployment)
    return pool


def retry_after_failing_on(deployment):
    deployment.failed_requests.append("trace")
    return Claim(dispatch=Dispatch("trace", is_retry=True))


def survives_a_check(pool):
    pool.confirm(pool.deployments[-1])
    return pool.deployments[-1].is_healthy


def test_the_least_busy_deployment_is_used_unless_it_has_failed_this_request():
    pool = healthy_pool(2, slots=4)
    with pool.lease(Claim()) as first, pool.lease(Claim()) as second:
        assert first.deployment is not second.deployment
    with pool.lease(Claim()) as busy:
        (idle,) = set(pool.deployments) - {busy.deployment}
        with pool.lease(retry_after_failing_on(idle)) as chosen:
            assert chosen.deployment is busy.deployment


def test_overload_lowers_the_slots_and_success_slowly_restores_them():
    pool = healthy_pool(1, slots=8)
    (deployment,) = pool.deployments
    for running in (8, 7, 6):
        with contextlib.suppress(GeneratorExit), contextlib.ExitStack() as stack:
            for _ in range(running):
                stack.enter_context(pool.lease(Claim()))
            deployment.process.back_off()
            raise GeneratorExit  # Cancelled, so no success.
    history = []
    for _ in range(20):
        history.append(pool.capacity)
        with pool.lease(Claim()):
            pass
    assert history == [5] * 5 + [6] * 6 + [7] * 7 + [8] * 2


def test_a_network_that_lost_every_connection_is_no_outage(monkeypatch):
    pool = healthy_pool(1, slots=1)
    server = pool.deployments[0].server
    monkeypatch.setattr(
        server, "drop_idle_connections", lambda: setattr(server, "health_error", None)
    )
    with pytest.raises(CutError), pool.lease(Claim()) as lease:
        server.health_error = CutError("the kept connection broke")
        raise CutError("the connection broke")
    assert survives_a_check(pool) and not lease.saw_outage


def test_a_request_that_fails_alone_lowers_nothing():
    pool = healthy_pool(1, slots=8)
    with pool.lease(Claim()) as lease:
        lease.deployment.process.back_off()
    assert pool.capacity == 8


def test_a_retry_waits_for_a_deployment_that_has_not_failed_it():
    pool = healthy_pool(2, slots=1)
    leased = []

    def retry(failed):
        with pool.lease(retry_after_failing_on(failed)) as lease:
            leased.append(lease.deployment)

    with pool.lease(Claim()) as busy:
        (failed,) = set(pool.deployments) - {busy.deployment}
        waiter = gevent.spawn(retry, failed)
        waiter.join(0.1)
    waiter.join()
    assert leased == [busy.deployment]


def test_a_health_check_that_raises_is_only_a_failed_check(monkeypatch):
    pool = healthy_pool(1, slots=1)
    (deployment,) = pool.deployments
    with monkeypatch.context() as patch:
        patch.setattr(deployment.server, "identify", lambda: 1 / 0)
        pool.check(deployment)
    assert not pool.healthy
    pool.check(deployment)
    assert pool.healthy


@pytest.mark.parametrize("running, is_healthy", [(0, False), (1, True)])
def test_a_trial_that_finds_a_server_full_of_our_own_work_proves_nothing(
    monkeypatch, running, is_healthy
):
    pool = Rig(tiny_model(monkeypatch), FakeServer()).pool
    (deployment,) = pool.deployments
    deployment.server.trial_script = [ServerError(Kind.OVERLOAD, "HTTP 429")]
    with pool.lease(Claim()) if running else contextlib.nullcontext():
        deployment.is_trial_due = True
        assert survives_a_check(pool) == is_healthy


def test_a_deployment_is_out_while_its_trial_hangs(monkeypatch):
    monkeypatch.setattr(pools, "SLOW_TRIAL_SECONDS", 0.05)
    pool, answered = Rig(tiny_model(monkeypatch), FakeServer()).pool, gevent.event.Event()
    (deployment,) = pool.deployments
    deployment.server.trial_script.insert(0, lambda _: answered.wait())
    deployment.is_trial_due = True
    assert not survives_a_check(pool) and "one-token trial" in pool.problem
    answered.set()
    pool.check(deployment)
    assert pool.healthy


def test_a_deployment_gets_no_work_while_its_check_is_overdue(monkeypatch):
    monkeypatch.setattr(pools, "_OVERDUE_SHARE", 0)
    pool, answered = healthy_pool(1, slots=1), gevent.event.Event()
    (deployment,) = pool.deployments
    monkeypatch.setattr(deployment.server, "identify", answered.wait)
    pool._start_check(deployment).join(0.01)
    job = gevent.spawn(pool.lease(Claim()).__enter__)
    job.join(0.01)
    assert not deployment.process.leased
    answered.set()
    assert job.get(timeout=30).deployment is deployment


def test_a_slow_server_that_hangs_up_after_every_check_is_not_checked_without_end(monkeypatch):
    monkeypatch.setattr(pools, "_UNHEALTHY_POLL_SECONDS", 0.2)
    pool = healthy_pool(1, slots=1)
    (deployment,) = pool.deployments
    monkeypatch.setattr(deployment.server, "identify", lambda: gevent.sleep(0.25))
    pool._note_hang_up(deployment)
    pool._start_check(deployment).join()
    pool._note_hang_up(deployment)
    assert deployment.process.has_room


def test_a_hang_up_is_heeded_however_soon_after_an_outage(monkeypatch):
    monkeypatch.setattr(pools, "_UNHEALTHY_POLL_SECONDS", 3600)
    pool = Rig(tiny_model(monkeypatch), server := FakeServer()).pool
    (deployment,) = pool.deployments
    for _ in range(2):
        server.health_error = ServerError(Kind.UNREACHABLE, "refused")
        pool._note_hang_up(deployment)
        assert not deployment.process.has_room and not survives_a_check(pool)
        server.health_error = None
        pool.check(deployment)
        assert deployment.is_healthy and deployment.process.has_room


def prompt_claim(*texts):
    return Claim(prefixes=prefixes_of(GenerateJob(prompt="".join(text * 2000 for text in texts))))


def test_a_prompt_returns_to_the_deployment_that_has_its_start():
    pool = healthy_pool(3, slots=8)

    def deployment_for(*texts):
        with pool.lease(prompt_claim(*texts)) as lease:
            return lease.deployment

    homes = {system: deployment_for(system) for system in ("Be brief.", "Be kind.", "Be fair.")}
    assert set(homes.values()) == set(pool.deployments)
    for system in [*reversed(homes), *homes]:
        assert deployment_for(system, "Hi") is homes[system]


@pytest.mark.parametrize("slots, at_home", [(100, pools.CACHE_WORTH), (2, 2)])
def test_but_not_if_that_is_much_busier_or_full(slots, at_home):
    pool = healthy_pool(2, slots)
    with contextlib.ExitStack() as stack:
        leases = [
            stack.enter_context(pool.lease(prompt_claim("Be brief."))) for _ in range(at_home + 1)
        ]
    home, other = pool.deployments
    assert [lease.deployment for lease in leases] == [home] * at_home + [other]


def test_a_failure_during_a_trial_brings_another(monkeypatch):
    pool = Rig(tiny_model(monkeypatch), FakeServer()).pool
    (deployment,) = pool.deployments
    deployment.server.trial_script.insert(0, lambda _: setattr(deployment, "is_trial_due", True))
    deployment.is_trial_due = True
    assert survives_a_check(pool) and survives_a_check(pool) and deployment.server.trials == 2


def test_a_deployment_that_never_got_in_does_not_shorten_the_context(monkeypatch):
    rig = Rig(tiny_model(monkeypatch), FakeServer(), FakeServer())
    sick = rig.pool.deployments[1]
    sick.server.info = dataclasses.replace(sick.server.info, limit=Limit(total=10))
    assert survives_a_check(rig.pool) and rig.pool.limits == [Limit(total=10)]
    sick.server.trial_script = [ServerError(Kind.FATAL, "HTTP 404")]
    rig.pool.admit_by(rig.admission)
    assert rig.pool.limits == []


def test_a_slow_trial_is_repeated_once_the_answer_before_it_has_ended(monkeypatch):
    monkeypatch.setattr(pools, "SLOW_TRIAL_SECONDS", 0.05)
    pool = Rig(tiny_model(monkeypatch), server := FakeServer()).pool
    with contextlib.ExitStack() as answer:
        answer.enter_context(pool.lease(Claim()))
        server.trial_script = [lambda _: answer.close(), lambda _: gevent.sleep(60)]
        pool.confirm(pool.deployments[0], by_trial=True)
    assert server.trials == 2 and "did not answer a one-token trial" in pool.problem
