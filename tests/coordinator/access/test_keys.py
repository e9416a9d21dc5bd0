import pytest

from worker.coordinator.access.access_policy import AccessPolicy
from worker.coordinator.access.keys import ANONYMOUS, digest
from worker.coordinator.settings import CoordinatorSettings
from worker.runtime.exits import ConfigError


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(is_public=False, **variables):
        monkeypatch.chdir(tmp_path)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return AccessPolicy(CoordinatorSettings.load(), is_public).clients

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_comment_in_a_key_file_is_no_key(load, tmp_path, encoding, newline):
    text = "# laptop, desk\none\n\n\ufeff# joined\ntwo\t# build, test\n  #off\nthr#ee, four\n"
    (path := tmp_path / "keys").write_text(text, encoding, newline=newline)
    keys = load(CLIENT_API_KEYS_FILE=path)
    names = [keys.admit(key).name for key in ("one", "two", "thr#ee", "four")]
    assert names[0] == "unnamed:7692c3ad"  # printf one | sha256sum
    assert len(set(names)) == 4
    assert len(keys.by_digest) == 4


def test_a_file_of_comments_does_not_admit_everyone(load, tmp_path):
    (path := tmp_path / "keys").write_text("# laptop\n")
    with pytest.raises(ConfigError, match=r"CLIENT_API_KEYS_FILE: .* has only comments"):
        load(CLIENT_API_KEYS_FILE=path)


def test_a_variable_has_no_comments(load):
    assert load(CLIENT_API_KEYS="#one").admit("#one")


def test_a_listed_key_is_the_same_wherever_it_stands(load):
    before = load(CLIENT_API_KEYS="one,two")
    after = load(CLIENT_API_KEYS="two")
    assert before.admit("two") == after.admit("two") != before.admit("one")


@pytest.mark.parametrize("text", ["", "\ufeff\r\n", "# [keys.a]\n", "[keys]\n[workers]\n"])
def test_an_empty_config_file_is_an_error_at_the_start(load, tmp_path, text):
    (path := tmp_path / "team.toml").write_text(text)
    with pytest.raises(ConfigError, match=r"COORDINATOR_CONFIG_FILE: .* is empty"):
        load(COORDINATOR_CONFIG_FILE=path)


LONG = "0123456789abcdef"


@pytest.mark.parametrize(
    ("variable", "text", "place"),
    [
        ("WORKER_API_KEYS", f"{LONG},tiny-1", "WORKER_API_KEYS: key number 2"),
        ("CLIENT_API_KEYS", "tiny-1", "CLIENT_API_KEYS: key number 1"),
        ("CLIENT_API_KEYS_FILE", "tiny-1 # and a long comment", "CLIENT_API_KEYS_FILE: key number"),
        ("COORDINATOR_CONFIG_FILE", '[keys.a]\nkey = "tiny-1"', "keys.a.key"),
        ("COORDINATOR_CONFIG_FILE", '[workers.a]\nkey = "tiny-1"', "workers.a.key"),
    ],
)
def test_a_short_key_is_refused_only_off_loopback(load, tmp_path, variable, text, place):
    (path := tmp_path / "file").write_text(text)
    load(**{variable: path if variable.endswith("_FILE") else text})
    with pytest.raises(ConfigError, match=f"{place}.* openssl rand") as error:
        load(is_public=True)
    assert "tiny-1" not in str(error.value)


def test_a_short_key_behind_its_hash_is_not_admitted_off_loopback(load, tmp_path):
    tables = {"keys.short": "0000", "keys.long": LONG, "workers.rack": LONG[::-1]}
    text = "".join(f'[{name}]\nsha256 = "{digest(key)}"\n' for name, key in tables.items())
    (path := tmp_path / "team.toml").write_text(text)
    keys = load(is_public=True, COORDINATOR_CONFIG_FILE=path)
    assert keys.admit(LONG) and not keys.admit("0000")


def test_no_salt_of_a_clients_own_reaches_another_keys_cache(load):
    one, two = map(load(CLIENT_API_KEYS="one,two").admit, ("one", "two"))
    own = [None, "a", one.cache_salt(None), one.cache_scope]
    salts = [key.cache_salt(salt) for key in (one, two, ANONYMOUS) for salt in own]
    assert len(set(salts)) == 12
    assert ANONYMOUS.cache_salt(None) is None
