"""The config file on a running coordinator."""

import asyncio
import os
from types import SimpleNamespace

import pytest

from tests.support.coordinator import CLIENT_KEY, MODEL, coordinator, wait_until
from worker.coordinator.access import access_policy
from worker.coordinator.settings import CoordinatorSettings


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "team.toml").write_text('[keys.first]\nkey = "secret-1"\n')
    return path


def admits(hub, key):
    return hub.http.get(f"{hub.url}/v1/models", headers={"Authorization": f"Bearer {key}"}).ok


def test_it_is_reloaded_and_a_broken_one_changes_nothing(config):
    with coordinator(COORDINATOR_CONFIG_FILE=config, CLIENT_API_KEYS="") as hub:
        assert admits(hub, "secret-1")
        config.write_text("[keys.second]\nkey = secret-2")
        wait_until(lambda: "not valid TOML" in hub.log)
        assert [admits(hub, key) for key in ("secret-1", "secret-2", "")] == [True, False, False]
        config.write_text('[keys.second]\nkey = "secret-2"\n')
        wait_until(lambda: admits(hub, "secret-2"))
        assert not admits(hub, "secret-1")
        config.write_text("[models.only]")
        wait_until(lambda: not admits(hub, "secret-2"))
        assert not admits(hub, "")
        assert "secret-" not in hub.log


def test_a_model_is_declared_while_it_runs_and_listed_keys_keep_working(config):
    with coordinator(COORDINATOR_CONFIG_FILE=config, COORDINATOR_QUEUE_TIMEOUT=0.1) as hub:
        hub.worker()
        hub.model = "away"
        assert hub.ask_later().exception().status_code == 404
        config.write_text(f'[models."{MODEL}"]\n[models.later]\naliases = ["away"]\n')
        wait_until(lambda: not admits(hub, "secret-1"))
        assert hub.ask_later().exception().status_code == 503
        assert hub.get("/v1/models/away").status_code == 503
        assert admits(hub, CLIENT_KEY)


def test_the_only_named_key_is_revoked_by_commenting_it_out(config):
    with coordinator(COORDINATOR_CONFIG_FILE=config) as hub:
        config.write_text('# [keys.first]\n# key = "secret-1"\n')
        wait_until(lambda: not admits(hub, "secret-1"))
        assert admits(hub, CLIENT_KEY) and not admits(hub, "")


def test_only_a_file_that_stays_empty_counts_as_empty(monkeypatch):
    clock, file = SimpleNamespace(now=1), {"key"}
    monkeypatch.setattr(access_policy, "time", SimpleNamespace(monotonic=lambda: clock.now))
    source = access_policy._Source("KEYS", {"key"}, file.copy)

    def keys_after(seconds, *keys):
        clock.now += seconds
        file.clear()
        file.update(keys)
        asyncio.run(source.reload())
        return source.content

    assert keys_after(1) == keys_after(4) == keys_after(1, "key") == {"key"}
    assert keys_after(60) == keys_after(4) == {"key"}  # Another save, much later.
    assert keys_after(1) == set()
    assert keys_after(1, "new") == {"new"}


def test_deleted_files_lose_their_keys_and_a_pipe_keeps_its_own(config, tmp_path, monkeypatch):
    (worker_keys := tmp_path / "worker-keys").write_text("in-file")
    reader, writer = os.pipe()  # As from CLIENT_API_KEYS_FILE=<(a password manager).
    os.write(writer, b"piped")
    os.close(writer)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COORDINATOR_CONFIG_FILE", str(config))
    monkeypatch.setenv("WORKER_API_KEYS_FILE", str(worker_keys))
    monkeypatch.setenv("CLIENT_API_KEYS_FILE", f"/dev/fd/{reader}")
    monkeypatch.setattr(access_policy, "EMPTY_SECONDS", 0)
    monkeypatch.setattr(access_policy, "RELOAD_INTERVAL", 0)
    policy = access_policy.AccessPolicy(CoordinatorSettings.load())
    assert policy.workers.admit("in-file") and policy.clients.admit("secret-1")
    config.unlink()
    worker_keys.unlink()

    async def stop():
        raise StopAsyncIteration

    with pytest.raises(StopAsyncIteration):
        asyncio.run(asyncio.wait_for(policy.follow_files(stop), 10))
    os.close(reader)
    assert not policy.workers.admit("in-file") and not policy.clients.admit("secret-1")
    assert policy.clients.admit("piped")
