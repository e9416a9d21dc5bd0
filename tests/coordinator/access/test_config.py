import hashlib

import pytest

from worker.coordinator.access.config import read_config
from worker.coordinator.access.keys import ANONYMOUS, KeyRules, Keys, WorkerKey, digest
from worker.runtime.exits import ConfigError

SECRET = "sk-4711"
CONFIG = f"""
[keys."zoë"]  # The operator.
key = "{SECRET}"
admin = true

[keys.nightly]
sha256 = "{hashlib.sha256(b"night").hexdigest().upper()}"
priority = "low"
max_running = 4
models = ["small", "other"]
cache_group = "bots"

[workers."gpu.lan"]
key = "rack"
models = ["small"]

[models."org/Small-1.5B"]
aliases = ["small"]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_it_is_read_however_it_was_saved(tmp_path, encoding, newline):
    (path := tmp_path / "team.toml").write_text(CONFIG, encoding, newline=newline)
    config = read_config(path)
    keys = Keys(ANONYMOUS)
    keys.replace(config.keys)
    assert keys.admit(SECRET) == KeyRules("zoë", is_admin=True, cache_scope=digest(SECRET))
    models = {"org/Small-1.5B", "other"}
    assert keys.admit("night") == KeyRules("nightly", "low", 4, models, False, "group:bots")
    assert config.workers == {digest("rack"): WorkerKey("gpu.lan", True, {"org/Small-1.5B"})}
    assert keys.admit("") is keys.admit(hashlib.sha256(b"night").hexdigest()) is None
    assert (config.models, config.aliases) == ({"org/Small-1.5B"}, {"small": "org/Small-1.5B"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[keys.a]\nkey = KEY", "line 2"),
        ('[keys.a]\nkey = "KEY\n', "line 2"),
        ('[keys."KEY"]\n[keys."KEY"]\n', "Cannot declare twice (at line 2"),
        ('keys = {"KEY" = 1, "KEY" = 2}\n', "Duplicate inline table key (at line 1"),
        ('[keys]\n"KEY" = "alice"', "keys.(not shown) must be a table"),
        ('[keys]\nalice = "KEY"', "keys.alice must be a table"),
        ('[keys."KEY"]\nadmin = true', "key number 1, needs either `key` or `sha256`"),
        ('[keys."KEY"]\nadmin = "yes"', "admin should be a valid boolean"),
        ('[keys."KEY"]\nkey = "KEY"', "its own name"),
        ('[keys.a]\n"KEY" = true', "keys.a.(not shown) is not a known field"),
        ('[keys.a-1]\nkey = "KEY"\nprioirty = "low"', "keys.a-1.prioirty is not a known field"),
        ('[keys.a]\nkey = "b"\npriority = "KEY"', "keys.a.priority should be 'low', 'normal' or"),
        ('[keys.a]\nkey = "KEY"\nmax_running = 0', "max_running should be greater than 0"),
        ('[keys.a]\nkey = "KEY"\nmodels = [1]', "keys.a.models.0 should be a valid string"),
        ('[keys.a]\nkey = " "', "keys.a.key"),
        ('[keys.a]\nsha256 = "KEY"', "64 hex digits"),
        (f'[keys.a]\nsha256 = "{hashlib.sha256().hexdigest()}"', "64 hex digits"),
        ('[keys.a]\nkey = "KEY"\nsha256 = "KEY"', "either"),
        ('[keys.a]\nkey = "KEY"\n[keys.b]\nkey = "KEY"', "keys.b has the same key as keys.a"),
        ('[keys."unnamed:1"]\nkey = "KEY"', "needs a name"),
        ('[key.a]\nkey = "KEY"', "key is not a known field"),
        ('[models.a]\naliases = ["b"]\n[models.b]', "'b' stands for two models"),
        ("[models.Qwen2.5]", "is not a known field. A name with a dot needs quotes"),
        ('[keys.a.b]\nkey = "KEY"', "A name with a dot needs quotes"),
        ('[keys.a]\nkey = "KEY"\nmax-running = 2', "keys.a.max-running is not a known field"),
        ('[keys.a]\nkey = "KEY\u200b"', "an invisible character"),
        ('[workers.a]\nkey = "KEY"\nmodels = ["m\u200b"]', "a.models.0 has an invisible"),
        ('[keys.a]\nkey = "KEY"\ncache_group = "\u200bg"', "a.cache_group has an invisible"),
        ('[models."m\u200b"]', "has an invisible character"),
        ('[models.""]', "needs an id"),
        ('[workers.a]\nkey =\u00a0"KEY"', "column 6), where it has a no-break space"),
        ("[workers.a]\nkey = \u201cKEY\u201d", "a left double quotation mark"),
        ('[workers.a]\nmodels = ["KEY"]', "workers.a, which is key number 1, needs either"),
        ('[workers.gpu.lan]\nkey = "KEY"', "A name with a dot needs quotes"),
        ('[workers."a b"]\nkey = "KEY"', "needs a name of up to 64 letters, digits and"),
        ('[workers.a]\nkey = "KEY"\nadmin = true', "workers.a.admin is not a known field"),
        ('[workers.a]\nkey = "KEY"\n[workers.b]\nkey = "KEY"', "the same key as workers.a"),
    ],
)
def test_a_fault_is_named_and_no_key_is_shown(tmp_path, text, cause):
    (path := tmp_path / "team.toml").write_text(text.replace("KEY", SECRET))
    with pytest.raises(ConfigError, match="COORDINATOR_CONFIG_FILE") as error:
        read_config(path)
    assert cause in str(error.value)
    assert SECRET not in str(error.value)
