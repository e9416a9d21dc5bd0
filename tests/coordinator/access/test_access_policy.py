"""The config file on a running coordinator."""

import pytest

from tests.support.coordinator import CLIENT_KEY, MODEL, coordinator, wait_until


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "team.toml").write_text('[keys.first]\nkey = "secret-1"\n')
    return path


def admits(hub, key):
    return hub.http.get(f"{hub.url}/v1/models", headers={"Authorization": f"Bearer {key}"}).ok


def test_it_is_reloaded_and_a_broken_one_changes_nothing(config):
    with coordinator(COORDINATOR_CONFIG_FILE=config, CLIENT_API_KEYS="") as hub:
        assert admits(hub, "secret-1")
        faults = {
            "[keys.second]\nkey = secret-2": "not valid TOML",
            "": "is empty",
            "[models.only]": "has no key",
        }
        for text, cause in faults.items():
            config.write_text(text)
            wait_until(lambda cause=cause: cause in hub.log)
            assert [admits(hub, key) for key in ("secret-1", "secret-2", "")] == [
                True,
                False,
                False,
            ]
        config.write_text('[keys.second]\nkey = "secret-2"\n')
        wait_until(lambda: admits(hub, "secret-2"))
        assert not admits(hub, "secret-1")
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
