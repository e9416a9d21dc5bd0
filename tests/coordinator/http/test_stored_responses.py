"""Responses that are kept, and what a store that fails costs."""

import contextlib
import hashlib
import resource
import sqlite3

import openai
import pytest

from tests.support.coordinator import CLIENT_KEY, coordinator, wait_until
from worker.coordinator.settings import CoordinatorSettings
from worker.coordinator.store.opening import data_folder
from worker.coordinator.store.sqlite import FILE_NAME
from worker.runtime.environment import HostPort

CLOCK = [{"type": "function", "name": "clock", "parameters": {"type": "object"}}]


def respond(hub, worker, *texts, **fields):
    """The response, and the job that it was."""
    request = {"model": hub.model, "input": "Hi"} | fields
    answer = hub.later(hub.openai.responses.create, **request)
    job = worker.take().answer(*texts or ["Fine."]).job
    return answer.result(), job


def said(job):
    return [message["content"] for message in job["messages"]]


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


@pytest.fixture
def mode(request):
    return getattr(request, "param", "alone")


both_stores = pytest.mark.parametrize("mode", ["alone", "across Redis"], indirect=True)


@both_stores
def test_a_conversation_goes_on_without_the_earlier_instructions(hub):
    worker = hub.worker()
    first, _ = respond(hub, worker, "A1", input="Q1", instructions="Be brief.")
    stream, _ = respond(hub, worker, "A2", input="Q2", previous_response_id=first.id, stream=True)
    second = list(stream)[-1].response
    third, job = respond(hub, worker, input="Q3", previous_response_id=second.id)
    assert said(job) == ["Q1", "A1", "Q2", "A2", "Q3"]
    assert (third.store, third.previous_response_id) == (True, second.id)
    assert hub.employer.openai.responses.retrieve(second.id).to_dict() == second.to_dict()

    listed = list(hub.openai.responses.input_items.list(third.id, limit=2, order="asc"))
    assert [item.content[0].text for item in listed] == said(job)
    references = [{"id": listed[0].id}, {"type": "item_reference", "id": second.output[0].id}]
    assert said(respond(hub, worker, input=references)[1]) == ["Q1", "A2"]

    hub.openai.responses.delete(first.id)
    with pytest.raises(openai.BadRequestError, match="goes on from was not found"):
        hub.openai.responses.create(model=hub.model, input="Q4", previous_response_id=third.id)
    with pytest.raises(openai.NotFoundError, match="no item"):
        hub.openai.responses.create(model=hub.model, input=references)


def test_a_stored_call_meets_its_output(hub):
    worker = hub.worker()
    answer = hub.later(hub.openai.responses.create, model=hub.model, input="Time?", tools=CLOCK)
    call = {"index": 0, "name": "clock", "arguments": "{}"}
    worker.take().start().token("", tool_calls=[call]).finish()
    first = answer.result()
    output = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "12"}
    _, job = respond(hub, worker, input=[output], previous_response_id=first.id, tools=CLOCK)
    _, calling, result = job["messages"]
    assert calling["tool_calls"][0]["id"] == result["tool_call_id"]


def test_tokens_are_counted_with_the_earlier_turns(hub):
    worker = hub.worker()
    first, _ = respond(hub, worker)
    count = hub.openai.responses.input_tokens.count
    counted = hub.later(count, model=hub.model, input="More", previous_response_id=first.id)
    job = worker.take().start(prompt_tokens=42).finish().job
    assert (said(job), job["render_only"]) == (["Hi", "Fine.", "More"], True)
    assert counted.result().input_tokens == 42


def test_a_revoked_key_hands_its_responses_to_nobody(tmp_path):
    with coordinator(COORDINATOR_DATA_DIR=tmp_path, CLIENT_API_KEYS=f"{CLIENT_KEY},next") as hub:
        response, _ = respond(hub, hub.worker())
    with coordinator(COORDINATOR_DATA_DIR=tmp_path, CLIENT_API_KEYS=f"next,{CLIENT_KEY}") as hub:
        other = hub.openai.with_options(api_key="next").responses
        for reach in (other.retrieve, other.delete, other.cancel, other.input_items.list):
            with pytest.raises(openai.NotFoundError):
                reach(response.id)
        with pytest.raises(openai.BadRequestError):
            other.create(model=hub.model, input="Hi", previous_response_id=response.id)
        with pytest.raises(openai.NotFoundError, match="no item"):
            other.create(model=hub.model, input=[{"id": response.output[0].id}])
        assert hub.openai.responses.retrieve(response.id).output_text == "Fine."


def test_the_files_are_private_and_hold_only_what_was_to_be_kept(tmp_path):
    with coordinator(COORDINATOR_DATA_DIR=(folder := tmp_path / "data")) as hub:
        worker, chat = hub.worker(), hub.ask_later("secret")
        worker.take().answer("secret")
        chat.result()
        assert respond(hub, worker, "secret", input="secret", store=False)[0].store is False
        kept, _ = respond(hub, worker, "private" * 2000)
        assert b"private" in on_disk(folder)
        assert b"secret" not in on_disk(folder)
        assert not any(path.stat().st_mode & 0o077 for path in [folder, *folder.iterdir()])
        hub.openai.responses.delete(kept.id)
        assert b"private" not in on_disk(folder)


def test_an_expired_response_is_erased(tmp_path):
    with coordinator(COORDINATOR_DATA_DIR=tmp_path, COORDINATOR_STORE_DAYS=0.5 / 86_400) as hub:
        response, _ = respond(hub, hub.worker(), "private")
        assert response.store
        wait_until(lambda: b"private" not in on_disk(tmp_path))
        assert hub.get(f"/v1/responses/{response.id}").status_code == 404


def garbage(path):
    path.write_bytes(b"not a database" * 1000)


def torn(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript("PRAGMA user_version = 1; CREATE TABLE responses (id)")
    path.write_bytes(path.read_bytes()[:4096] + b"\xff" * 4096)


def later(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript("PRAGMA user_version = 99")


@pytest.mark.parametrize(
    ("spoil", "cause"), [(garbage, "damaged"), (torn, "damaged"), (later, "later release")]
)
def test_a_file_that_cannot_be_used_is_left_alone_and_costs_only_storage(tmp_path, spoil, cause):
    spoil(path := tmp_path / FILE_NAME)
    before = hashlib.sha256(path.read_bytes()).digest()
    with coordinator(COORDINATOR_DATA_DIR=tmp_path) as hub:
        worker = hub.worker()
        whole, _ = respond(hub, worker)
        streamed = list(respond(hub, worker, stream=True)[0])[-1].response
        assert [(it.output_text, it.store) for it in (whole, streamed)] == [("Fine.", False)] * 2
        with pytest.raises(openai.InternalServerError, match=cause):
            hub.openai.responses.create(model=hub.model, input="Hi", background=True)
        assert cause in hub.log
        hub.process.terminate()
        assert hub.process.wait() == 0
    assert hashlib.sha256(path.read_bytes()).digest() == before


def test_a_folder_that_cannot_be_made_is_tried_again(tmp_path):
    (obstacle := tmp_path / "file").touch()
    with coordinator(COORDINATOR_DATA_DIR=obstacle / "data") as hub:
        worker = hub.worker()
        assert respond(hub, worker)[0].store is False
        obstacle.unlink()
        assert respond(hub, worker)[0].store is True


def test_with_no_days_nothing_is_kept(tmp_path):
    with coordinator(COORDINATOR_DATA_DIR=tmp_path, COORDINATOR_STORE_DAYS=0) as hub:
        assert respond(hub, hub.worker(), "private")[0].store is False
        with pytest.raises(openai.BadRequestError, match="COORDINATOR_STORE_DAYS"):
            hub.openai.responses.create(model=hub.model, input="Hi", background=True)
        assert b"private" not in on_disk(tmp_path)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="Only Linux can limit another process")
def test_a_full_disk_costs_only_storage_and_only_while_it_is_full():
    with coordinator() as hub:
        worker = hub.worker()
        kept, _ = respond(hub, worker)
        before = resource.prlimit(hub.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(hub.process.pid, resource.RLIMIT_FSIZE, (20_000, before[1]))
        assert respond(hub, worker, previous_response_id=kept.id)[0].store is False
        with pytest.raises(openai.InternalServerError, match="The store failed"):
            hub.openai.responses.create(model=hub.model, input="Hi", background=True)
        resource.prlimit(hub.process.pid, resource.RLIMIT_FSIZE, before)
        assert respond(hub, worker)[0].store is True


def test_services_at_different_addresses_have_their_own_folders(monkeypatch, tmp_path):
    def folder(host, port):
        address = HostPort(host, port)
        return data_folder(CoordinatorSettings.model_construct(coordinator_address=address), port)

    monkeypatch.delenv("STATE_DIRECTORY", raising=False)
    assert len({folder("::1", 8000), folder("127.0.0.1", 8000), folder("::1", 8001)}) == 3
    monkeypatch.setenv("STATE_DIRECTORY", f"{tmp_path}:/another")
    assert folder("::1", 8000) == tmp_path
