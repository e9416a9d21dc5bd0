"""Which names and models a worker's key allows, and who learns of it."""

import pytest

from tests.support.coordinator import MODEL, WORKER_KEY, coordinator, wait_until
from worker.coordinator.access.keys import WorkerKey, WorkerKeys

CONFIG = """
[keys.ops]
key = "secret-ops"
admin = true

[workers.rack]
key = "secret-rack"

[workers.laptop]
key = "secret-laptop"
models = ["tiny"]
"""


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "team.toml").write_text(CONFIG)
    return path


@pytest.mark.parametrize(
    ("name", "allowed"),
    [
        ("rack", "rack"),
        ("rack-1", "rack"),
        ("rack.lan", "rack"),
        ("rack-22", "rack"),
        ("rack-2", "rack-2"),
        ("rack-2/0", "rack-2"),
        ("racket", "shared"),
        ("my-rack", "shared"),
    ],
)
def test_a_name_belongs_to_the_nearest_bound_key(name, allowed):
    all_keys = [WorkerKey("rack", True), WorkerKey("rack-2", True), WorkerKey("shared")]
    keys = WorkerKeys(WorkerKey("anonymous"))
    keys.replace({key.name: key for key in all_keys})
    assert [key.name for key in all_keys if not keys.objection(key, name, MODEL)] == [allowed]


def test_only_an_admin_learns_the_keys_and_addresses_of_workers(new_hub, config):
    hub = new_hub(COORDINATOR_CONFIG_FILE=config)
    hub.worker("rack-1", key="secret-rack")
    for name, key, cause in [
        ("rack-1", "secret-laptop", "its key is bound to another name"),
        ("rack-2", WORKER_KEY, "its name is bound to another key"),
        ("laptop", "secret-laptop", f"may not offer the model {MODEL}"),
    ]:
        link = hub.link(key)
        link.send(config={"model_config": {"model_id": MODEL}}, hardware_info={}, name=name)
        assert cause in link.receive("error")["error"]
    hub.link("wrong")
    wait_until(lambda: len(hub.get("/status").json()["absent_workers"]) == 4)
    assert hub.workers() == ["rack-1"]
    assert "127.0.0.1" not in hub.get("/status").text

    hub.http.headers["Authorization"] = "Bearer secret-ops"
    status = hub.get("/status").json()
    seen = [*status["models"][0]["workers"], *status["absent_workers"]]
    assert {worker["address"] for worker in seen} == {"127.0.0.1"}
    assert {(w["name"], w["state"], w["key_name"]) for w in seen} > {
        ("rack-1", "serving", "rack"),
        ("rack-1", "refused", "laptop"),
        ("laptop", "refused", "laptop"),
        ("unknown", "refused", None),
    }


def test_a_nameless_worker_gets_its_keys_name_and_leaves_when_its_model_is_taken_away(config):
    with coordinator(COORDINATOR_CONFIG_FILE=config, WORKER_API_KEYS="") as hub:
        hub.link("").receive("wrong_api_key")
        hub.model = "tiny"
        plain = hub.worker(plain=True, key="secret-laptop")
        hub.worker("rack", key="secret-rack")
        assert hub.workers() == ["laptop", "rack"]
        config.write_text(CONFIG.replace("tiny", "other"))
        assert plain.is_dismissed()
        wait_until(lambda: hub.workers() == ["rack"])
