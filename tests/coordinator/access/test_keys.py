import pytest

from worker.coordinator.access.access_policy import AccessPolicy
from worker.coordinator.settings import CoordinatorSettings
from worker.runtime.exits import ConfigError


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(**variables):
        monkeypatch.chdir(tmp_path)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return AccessPolicy(CoordinatorSettings.load()).clients

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_comment_in_a_key_file_is_no_key(load, tmp_path, encoding, newline):
    text = "# laptop, desk\none\n\n\ufeff# joined\ntwo\t# build, test\n  #off\nthr#ee, four\n"
    (path := tmp_path / "keys").write_text(text, encoding, newline=newline)
    keys = load(CLIENT_API_KEYS_FILE=path)
    names = [keys.admit(key).name for key in ("one", "two", "thr#ee", "four")]
    assert names == [f"unnamed:{place}" for place in (1, 2, 3, 4)]
    assert len(keys.by_digest) == 4


def test_a_file_of_comments_does_not_admit_everyone(load, tmp_path):
    (path := tmp_path / "keys").write_text("# laptop\n")
    with pytest.raises(ConfigError, match=r"CLIENT_API_KEYS_FILE: .* has only comments"):
        load(CLIENT_API_KEYS_FILE=path)


def test_a_variable_has_no_comments(load):
    assert load(CLIENT_API_KEYS="#one").admit("#one")
