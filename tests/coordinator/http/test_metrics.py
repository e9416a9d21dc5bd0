import openai
import pytest

from tests.support.coordinator import wait_until
from worker.coordinator.workers.pace import WINDOW_SECONDS, Pace

GAUGES = ("requests_queued", "requests_running", "workers", "slots")


def ended(hub, outcome, **labels):
    return hub.metric("coordinator_requests_total", outcome=outcome, **labels)


def gauges(hub):
    hubs = {hub, hub.employer}
    return [sum(h.metric(f"coordinator_{n}", model=hub.model) for h in hubs) for n in GAUGES]


def test_gauges_and_outcomes(hub):
    worker = hub.worker(slots=2)
    assert ended(hub, "error") == 0
    good = hub.ask_later()
    good_work = worker.take().start()
    bad = hub.ask_later(stream=True)
    bad_work = worker.take().start().token("Half")
    stream = bad.result()
    impatient = hub.ask_without_reading()
    wait_until(lambda: gauges(hub) == [1, 2, 1, 2])
    with pytest.raises(openai.RateLimitError):
        hub.ask_later().result()
    impatient.close()
    wait_until(lambda: gauges(hub) == [0, 2, 1, 2])

    bad_work.fail("failed")
    with pytest.raises(openai.APIError):
        list(stream)
    good_work.token("Whole").finish(usage={"prompt_tokens": 5, "completion_tokens": 3})
    good.result()
    assert [ended(hub, name) for name in ("ok", "error", "queue_full", "cancelled")] == [1] * 4
    assert hub.metric("coordinator_first_token_seconds_count") == 2
    assert hub.metric("coordinator_tokens_total", kind="completion") == 3
    worker.vanish()
    wait_until(lambda: gauges(hub) == [0, 0, 0, 0])


def test_a_name_that_a_client_made_up_is_no_label(hub):
    hub.worker()  # Before any worker has connected, every name gets 503.
    hub.model = f"made-up-{hub.model}"
    before = ended(hub, "refused", model="") or 0
    with pytest.raises(openai.NotFoundError):
        hub.ask_later().result()
    assert ended(hub, "refused", model="") == before + 1
    assert hub.model not in hub.get("/metrics").text


def test_the_pace_is_that_of_the_last_seconds():
    pace = Pace()
    for tenth in range(200):
        pace.count(5, now=tenth / 10)
    assert pace.tokens_per_second(now=20) == 50
    assert pace.tokens_per_second(now=20 + WINDOW_SECONDS) == 0
