import os
import re
from pathlib import Path

import pytest

from worker.coordinator.settings import CoordinatorSettings
from worker.daemon.open_assistant import NAMED_CONFIGS
from worker.daemon.settings import Settings
from worker.runtime.exits import ConfigError

ROOT = Path(__file__).parents[2]
ALL_NAMES = {name.upper() for name in Settings.model_fields | CoordinatorSettings.model_fields}


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {})
    return os.environ


def test_the_example_and_the_docs_have_every_setting():
    example = (ROOT / ".env.example").read_text()
    assert set(re.findall(r"^# ([A-Z_]+)=", example, re.MULTILINE)) == ALL_NAMES
    docs = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert not [name for name in ALL_NAMES if f"`{name}`" not in docs]


@pytest.mark.parametrize("kind", [Settings, CoordinatorSettings])
def test_the_example_shows_the_defaults(kind):
    defaults = kind.load()
    example = (ROOT / ".env.example").read_text()
    Path(".env").write_text(re.sub(r"^# (?=[A-Z_]+=)", "", example, flags=re.MULTILINE))
    assert kind.load() == defaults


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_dotenv_as_people_save_it(environment, encoding, newline):
    lines = [
        'export API_KEY="a key"  # Ours.',
        "MAX_PARALLEL_REQUESTS = 3 ",
        'STOP_WORDS_STR=\'["\\n\\n", "#"]\'',
        "BEARER_TOKEN=",
        "POSTGRES_USER=other",
        "HF_TOKEN=hub",
        "WORKER_NAME=file",
        "TOKEN_TIMEOUT=5",
    ]
    Path(".env").write_bytes(newline.join(lines).encode(encoding))
    environment |= {"WORKER_NAME": "environment", "TOKEN_TIMEOUT": ""}
    settings = Settings.load()
    assert settings.api_key.get_secret_value() == "a key"
    assert (settings.max_parallel_requests, settings.stop_words_str) == (3, ["\n\n", "#"])
    assert (settings.bearer_token, settings.token_timeout) == (None, 5)
    assert (settings.worker_name, environment["HF_TOKEN"]) == ("environment", "hub")


@pytest.mark.parametrize(
    "name, typed, meant",
    [
        ("BACKEND_URL", "http://host:8000/", ["ws://host:8000"]),
        ("BACKEND_URL", "HTTPS://host/api/workers/work", ["wss://host/api"]),
        ("BACKEND_URL", "host:8000/v1", ["ws://host:8000"]),
        ("INFERENCE_SERVER_URL", "a:1/v1/, https://b/v1/completions,", ["http://a:1", "https://b"]),
        ("INFERENCE_SERVER_URL", "a:1/v1/chat/completions", ["http://a:1"]),
        ("SAFETY_SERVER_URL", "a:1/safety/", "http://a:1"),
        ("INFERENCE_SERVER_URL", "[::1]:8001", ["http://[::1]:8001"]),
        ("STATUS_ADDRESS", ":9000", ("0.0.0.0", 9000)),
        ("LOGURU_LEVEL", "debug", "DEBUG"),
    ],
)
def test_values_as_people_type_them(environment, name, typed, meant):
    environment[name] = typed
    assert getattr(Settings.load(), name.lower()) == meant


@pytest.mark.parametrize(
    "name, value",
    [
        ("MAX_PARALLEL_REQUESTS", "0"),
        ("MODEL_CONFIG_NAME", "gpt5"),
        ("OA_PROTOCOL_VERSION", "v3"),
        ("BACKEND_URL", "ftp://host"),
        ("INFERENCE_SERVER_URL", "http://host:port"),
        ("STOP_WORDS_STR", "stop"),
        ("STOP_WORDS_LIST", "[1, 2]"),
        ("TOKEN_TIMEOUT", "nan"),
        ("STATUS_ADDRESS", "9000"),
        ("API_KEY", "hunter\n2"),
        ("API_KEY_FILE", "missing"),
        ("BASIC_AUTH_PASSWORD", "hunter2"),
    ],
)
def test_a_bad_setting_is_named_and_no_secret_is_shown(environment, name, value):
    environment[name] = value
    with pytest.raises(ConfigError, match=name) as bad:
        Settings.load()
    assert "hunter" not in str(bad.value)


@pytest.mark.parametrize("line", ['API_KEY="hunter2', "export API_KEY hunter2", "API_KEY: hunter2"])
def test_a_broken_line_is_an_error_only_if_it_is_ours(line):
    Path(".env").write_text(line.replace("API_KEY", "THEIR_KEY") + "\nWORKER_NAME=read\n")
    assert Settings.load().worker_name == "read"
    Path(".env").write_text(f"WORKER_NAME=read\n\n{line}\n")
    with pytest.raises(ConfigError, match="API_KEY") as bad:
        Settings.load()
    assert "hunter" not in str(bad.value)


def test_bytes_that_are_not_unicode_matter_only_in_a_value_of_ours():
    Path(".env").write_bytes("# Café\nTHEIRS=é\nWORKER_NAME=gpu  # Zoë's\n".encode("cp1252"))
    assert Settings.load().worker_name == "gpu"
    Path(".env").write_bytes("API_KEY=a\nWORKER_NAME=café".encode("cp1252"))
    with pytest.raises(ConfigError, match="WORKER_NAME: save its file as UTF-8"):
        Settings.load()


def test_a_blank_variable_does_not_hide_the_keys_in_dotenv(environment):
    Path(".env").write_text("CLIENT_API_KEYS=one\n")
    environment["CLIENT_API_KEYS"] = " "
    assert CoordinatorSettings.load().client_api_keys.get_secret_value() == "one"


def test_a_key_file_has_comments_at_both_ends_and_a_password_has_none(environment):
    Path("key").write_bytes("# Zoë's\r\nke#y  # gpu-1\r\n".encode("cp1252"))
    Path("token").write_text("#a #b")
    environment |= {"API_KEY_FILE": "key", "WORKER_API_KEYS_FILE": "key"}
    environment["BEARER_TOKEN_FILE"] = "token"
    assert Settings.load().api_key.get_secret_value() == "ke#y"
    assert CoordinatorSettings.load().worker_api_keys.get_secret_value() == "ke#y"
    assert Settings.load().bearer_token.get_secret_value() == "#a #b"


@pytest.mark.parametrize("key", ["\x1b[32mhunter2\x1b[0m", "hunter2\u200b", "hunter2\x1a"])
@pytest.mark.parametrize(
    "kind, name", [(Settings, "API_KEY_FILE"), (CoordinatorSettings, "CLIENT_API_KEYS_FILE")]
)
def test_an_invisible_character_never_becomes_part_of_a_key(environment, kind, name, key):
    Path("key").write_text(f"# Ours\n{key}\n")
    environment[name] = "key"
    with pytest.raises(ConfigError, match=f"{name}: line 2 of key has an invisible") as bad:
        kind.load()
    assert "hunter" not in str(bad.value)


def test_space_around_a_value_is_dropped(environment):
    environment |= {"API_KEY": "key\n", "API_KEY_FILE": "unused", "TOKEN_TIMEOUT": " "}
    settings = Settings.load()
    assert (settings.api_key.get_secret_value(), settings.token_timeout) == ("key", 30)


def test_secrets_come_from_files_and_systemd_credentials(environment, tmp_path):
    Path("key").write_text("from a file\n", encoding="utf-16")
    Path("BEARER_TOKEN").write_text("from systemd")
    environment |= {"API_KEY_FILE": "key", "CREDENTIALS_DIRECTORY": str(tmp_path)}
    settings = Settings.load()
    assert settings.api_key.get_secret_value() == "from a file"
    assert settings.bearer_token.get_secret_value() == "from systemd"


def test_kubernetes_service_links_are_not_settings(environment):
    defaults = Settings.load(), CoordinatorSettings.load()
    for service in ("WORKER", "COORDINATOR", "REDIS", "BACKEND", "INFERENCE_SERVER", "STATUS"):
        for suffix in ("PORT", "SERVICE_HOST", "SERVICE_PORT", "PORT_80_TCP", "PORT_80_TCP_ADDR"):
            environment[f"{service}_{suffix}"] = "tcp://127.0.0.1:80"
    assert (Settings.load(), CoordinatorSettings.load()) == defaults


def test_every_named_config_is_accepted():
    assert len({Settings(model_config_name=name).model_config_name for name in NAMED_CONFIGS}) == 25
