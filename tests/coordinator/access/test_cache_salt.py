"""What one key can learn of another from the prefix caches, over the whole path."""

import contextlib

import pytest

from tests.support.coordinator import WORKER_KEY, coordinator, wait_until
from tests.support.daemon import daemon
from tests.support.dialects import CACHED_TOKENS
from tests.support.scripted_server import ScriptedServer
from tests.support.vocabularies import SMOL_EOS, save_model, smol_tokenizer
from worker.protocol.job import GenerateJob, Message

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
CONFIG = """
keys.ann = { key = "ann-key" }
keys.bob = { key = "bob-key", cache_group = "team" }
keys.eve = { key = "eve-key", cache_group = "team" }
"""
ASKERS = [("ann", None), ("ann", None), ("bob", None), ("eve", None), ("ann", "her own")]


@pytest.mark.parametrize(
    ("dialect", "settings"),
    [("vllm", {}), ("vllm", {"MODEL_PROMPT_FORMAT": "server"}), ("sglang", {}), ("llamacpp", {})],
)
def test_keys_share_a_cache_only_within_a_group(tmp_path, dialect, settings):
    (config := tmp_path / "team.toml").write_text(CONFIG)
    model = save_model(tmp_path / "model", smol_tokenizer(), TEMPLATE, eos_token=SMOL_EOS)
    with contextlib.ExitStack() as cleanup:
        server = ScriptedServer(dialect)
        server.chat_script = server.script
        cleanup.callback(server.stop)
        hub = cleanup.enter_context(coordinator(COORDINATOR_CONFIG_FILE=config))
        link = {"BACKEND_URL": hub.backend_url, "API_KEY": WORKER_KEY, "MAX_TOTAL_LENGTH": 1024}
        cleanup.enter_context(
            daemon(INFERENCE_SERVER_URL=server.url, MODEL_ID=model, **link | settings)
        )
        [hub.model] = wait_until(hub.models, 90)
        salts, cached = [], []
        for name, own_salt in ASKERS:
            headers, body = {"Authorization": f"Bearer {name}-key"}, {"cache_salt": own_salt}
            usage = (
                hub.ask_later("word " * 20, extra_headers=headers, extra_body=body).result().usage
            )
            salts.append((server.chats or server.calls)[-1].body.get("cache_salt"))
            cached.append(getattr(usage.prompt_tokens_details, "cached_tokens", None))
    if dialect == "llamacpp":
        assert set(salts) == {None}
    else:
        assert all(salts) and [salts.index(salt) for salt in salts] == [0, 0, 2, 2, 4]
    hits = [1] * 5 if dialect == "vllm" else [0, 1, 0, 1, 0]  # The script always claims a hit.
    if not settings:  # The scripted chat route reports no cache.
        assert cached == [CACHED_TOKENS * hit for hit in hits]


@pytest.mark.parametrize(("salts_cache", "loads"), [(True, [2, 1]), (False, [3, 0])])
def test_routing_follows_another_keys_prefix_only_into_a_shared_cache(fleet, salts_cache, loads):
    workers = [fleet.worker(slots=10, salts_cache=salts_cache) for _ in range(2)]
    for salt in ("ann", "bob", "ann"):
        fleet.ask(job=GenerateJob([Message("user", "long " * 8000)]), cache_salt=salt)
    assert [len(worker.jobs) for worker in workers] == loads
