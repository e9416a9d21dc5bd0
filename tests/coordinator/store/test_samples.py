"""A store of each format opens whole. Add samples for a new format, and never change these."""

import asyncio
import contextlib
import json
import re
import sqlite3
from pathlib import Path

import pytest

from tests.support.coordinator import coordinator
from tests.support.redis_server import RedisServer
from worker.coordinator.redis.mailbox import redis_client
from worker.coordinator.store.redis import RedisStore
from worker.coordinator.store.sqlite import FILE_NAME, SqliteStore
from worker.coordinator.store.store import FORMAT, Limits, StoreError, UsageRow

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture(params=["sql", "redis.jsonl"])
def load(request, tmp_path):
    """Gives a sample's text, the settings for a coordinator on it, and the store."""

    def load(number):
        text = (SAMPLES / f"format-{number}.{request.param}").read_text()
        if request.param == "sql":
            with contextlib.closing(sqlite3.connect(tmp_path / FILE_NAME)) as db:
                db.executescript(text)
            return text, {"COORDINATOR_DATA_DIR": tmp_path}, SqliteStore(tmp_path, Limits())
        server = cleanup.enter_context(RedisServer())
        for line in text.splitlines():
            server.client.execute_command(*json.loads(line))
        return text, {"REDIS_URL": server.url}, RedisStore(redis_client(server.url), Limits())

    with contextlib.ExitStack() as cleanup:
        yield load


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_its_unfinished_job_goes_on_and_nothing_is_missing(load, number):
    text, settings, store = load(number)

    async def read():
        found = await store.usage(0, 7200), await store.drained()
        await store.close()
        return found

    assert asyncio.run(read()) == ([UsageRow(3600, "ann", "test-model", 1, 2, 3)], {"rack-1"})
    unfinished = re.search(r"journal\W.*?(resp_\w+)", text)[1]
    with coordinator(**settings, COORDINATOR_STORE_DAYS=100_000) as hub:
        work = hub.worker().take()
        assert [message["content"] for message in work.job["messages"]] == ["Q1", "A1", "Q2"]
        work.start(prompt=work.job["dispatch"]["prompt"]).token(" two").finish()
        with hub.openai.responses.stream(response_id=unfinished) as stream:
            response = stream.get_final_response()
        assert response.output_text == "one two"
        assert hub.openai.responses.retrieve(response.previous_response_id).output_text == "A1"


def test_a_later_format_in_redis_is_left_alone():
    with RedisServer() as server, asyncio.Runner() as runner:
        server.client.set("inference:store:format", FORMAT + 1)
        store = RedisStore(redis_client(server.url), Limits())
        with pytest.raises(StoreError, match="later release"):
            runner.run(store.set_drained("a", True))
        runner.run(store.close())
        assert server.client.dbsize() == 1
