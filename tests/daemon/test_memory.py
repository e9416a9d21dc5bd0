from tests.support.coordinator import wait_until
from tests.support.daemon import job
from tests.support.scripted_server import FOREVER, always
from worker.daemon import memory
from worker.protocol.job import GenerateJob, Message

SETTINGS = {"MAX_PARALLEL_REQUESTS": 1}


def test_a_requests_size_is_what_it_takes_once_it_is_decoded():
    def megabytes(**fields):
        return round(memory.size_of(GenerateJob(**fields), frame_bytes=10**6) / 10**6)

    text = "a" * 10**6
    assert megabytes(messages=[Message("user", text)]) == 1
    assert megabytes(messages=[Message("user", text + "🙂")]) == 4
    assert megabytes(tools=[{"function": {text + "🙂": None}}]) == 4


def test_large_requests_past_the_budget_are_refused_and_small_ones_are_not(linked):
    link = linked.link

    def send_large():  # Two of them fit.
        return link.send(job(template_kwargs={"many": [{}] * 2_000_000}))

    def code_when_cancelled(reply):
        link.send({"id": reply.id, "request_type": "cancel"})
        return reply.code

    linked.server.script = always(FOREVER)
    running = link.send(job())
    wait_until(lambda: linked.server.calls)
    first, second, third, small = send_large(), send_large(), send_large(), link.send(job())
    assert third.code == "returned" and "large requests" in third.last["error"]
    assert code_when_cancelled(first) == "cancelled"
    later = send_large()
    assert set(map(code_when_cancelled, [later, second, small, running])) == {"cancelled"}
