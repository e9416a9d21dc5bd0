import pytest

from worker.engine.servers.health import Health, State

WAYS_TO = {State.OUT: [], State.SERVING: ["passed"], State.IN_DOUBT: ["passed", "doubted"]}


@pytest.mark.parametrize(
    "before, event, after, outages",
    [
        (State.OUT, "passed", State.SERVING, 0),
        (State.OUT, "doubted", State.OUT, 0),
        (State.OUT, "failed", State.OUT, 0),
        (State.SERVING, "passed", State.SERVING, 0),
        (State.SERVING, "doubted", State.IN_DOUBT, 0),
        (State.SERVING, "failed", State.OUT, 1),
        (State.IN_DOUBT, "passed", State.SERVING, 0),
        (State.IN_DOUBT, "doubted", State.IN_DOUBT, 0),
        (State.IN_DOUBT, "failed", State.OUT, 1),
    ],
)
def test_every_event_in_every_state(before, event, after, outages):
    health = Health()
    for step in WAYS_TO[before]:
        health.meet(step)
    health.meet(event, "refused" if event == "failed" else None)
    assert (health.state, health.outages) == (after, outages)
    assert bool(health.problem) == (after is State.OUT)


def test_only_a_new_state_or_a_new_problem_is_news():
    health = Health()
    events = [("failed", "refused"), ("failed", "refused"), ("doubted",), ("failed", "loading")]
    events += [("passed",), ("passed",)]
    assert [health.meet(*event) for event in events] == [True, False, False, True, True, False]
