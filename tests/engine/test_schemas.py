import json
from contextlib import suppress

import gevent
import psutil
import pytest

from worker.engine.schemas import checker, child
from worker.engine.schemas.checker import BoundedChecker
from worker.protocol.job import JobError

NUMBER = {"type": "object", "properties": {"a": {"type": "integer"}}}


def nested(levels):
    """Each level doubles the work."""
    schema = NUMBER
    for _ in range(levels):
        schema = {"allOf": [schema], "unevaluatedProperties": False}
    return schema


def patterns(count):
    """Each takes a third of a megabyte once it is compiled."""
    return {"allOf": [{"pattern": f"^[a-z]{{1,{2000 + n}}}x$"} for n in range(count)]}


def children():
    found = []
    for each in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if each.status() != "zombie" and child.__name__ in each.cmdline():
                found.append(each)
    return found


def fits(schema, value):
    return BoundedChecker().fits(schema, json.dumps(value), "tools")


def test_a_verdict_is_yes_no_or_that_the_schema_cannot_be_checked():
    assert (fits(NUMBER, {"a": 1}), fits(NUMBER, {"a": "1"})) == (True, False)
    assert fits({"$ref": "#/nowhere"}, {}) is None
    assert "nowhere" in BoundedChecker().problem({"$ref": "#/nowhere"}, "tools")
    assert BoundedChecker().fits({}, "[1,", "tools") is False


@pytest.mark.parametrize("schema", [nested(28), patterns(2000)], ids=["time", "memory"])
def test_too_costly_a_schema_is_refused_and_the_next_is_checked(schema):
    with pytest.raises(JobError, match="too costly") as raised:
        fits(schema, {"a": 1})
    assert (raised.value.code, raised.value.param) == ("invalid_request", "tools")
    assert fits(NUMBER, {"a": "1"}) is False


def test_a_large_schema_gets_more_time():
    schema = {"enum": [f"value {n}" for n in range(100_000)]}
    assert (fits(schema, "value 7"), fits(schema, "other")) == (True, False)


def test_costly_checks_hold_up_no_other_and_end_with_their_requests():
    costly = [gevent.spawn(fits, nested(28 + n), {"a": 1}) for n in range(3)]
    gevent.sleep(0.3)
    assert fits(NUMBER, {"a": 1})
    assert not any(each.dead for each in costly)
    gevent.killall(costly)
    gevent.sleep(0.3)
    assert all(each.status() == "sleeping" for each in children())
    assert fits(NUMBER, {"a": "1"}) is False


def test_a_job_has_one_allowance_for_all_of_its_checks(monkeypatch):
    monkeypatch.setattr(checker, "_JOB_SECONDS", 0.02)
    job = BoundedChecker()
    with pytest.raises(JobError, match="too costly"):
        for n in range(10_000):
            job.problem({"pattern": f"^[a-z]{{{n % 100}}}{n}$"}, "tools")


def test_compiled_schemas_do_not_pile_up():
    for n in range(200):
        assert fits({"pattern": f"^[a-z]{{1,{2000 + n}}}x$"}, "ax")
        with suppress(psutil.NoSuchProcess):  # One that has grown is being replaced.
            assert max(each.memory_info().rss for each in children()) < 2**26


@pytest.mark.parametrize("is_fork", [False, True])
def test_a_child_that_was_killed_is_replaced(is_fork):
    assert fits(NUMBER, {"a": 1})
    for each in [each for each in children() if bool(each.children()) != is_fork]:
        each.kill()
    gevent.sleep(0.2)
    assert fits(NUMBER, {"a": "1"}) is False
