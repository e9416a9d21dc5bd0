import gevent
import pytest

from tests.support.engine import END, FakeServer, Rig, tiny_model
from worker.engine import failures
from worker.engine.servers import pool


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(pool, "_LONG_SILENCE_SECONDS", 0.01)
    return tiny_model(monkeypatch)


def fleet(model, script):
    """The first server gets the job. Its steps may call `freeze`."""

    def freeze(server):
        server.health_error = failures.timed_out("no answer from /health")
        rig.pool.check(rig.pool.deployments[0])

    rig = Rig(model, FakeServer(script(freeze)), FakeServer([" spare", END]))
    return rig


def wait(server):
    gevent.sleep(0.1)


def test_a_prompt_leaves_a_frozen_server_for_a_healthy_one(model):
    rig = fleet(model, lambda freeze: [freeze, wait, " late", END])
    error = rig.failure()
    assert error.code == "server_died"
    assert "no answer from /health" in error.cause
    assert rig.retry(deaths=1).text == " spare"


def test_a_slow_prompt_stays_on_a_healthy_server(model):
    assert fleet(model, lambda freeze: [wait, " late", END]).answer().text == " late"


def test_an_answer_under_way_is_left_to_the_token_timeout(model):
    rig = fleet(model, lambda freeze: [" one", freeze, wait, " two", END])
    assert rig.answer().text == " one two"
