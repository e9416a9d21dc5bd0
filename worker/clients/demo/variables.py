"""The children's environment. Settings meant for a real deployment must not reach the demo."""

import os
from pathlib import Path

import worker
from worker.coordinator.settings import CoordinatorSettings
from worker.daemon.settings import Settings

# Our own commands run here, where they find no .env.
FOLDER_WITHOUT_DOTENV = Path(__file__).parent

_SETTINGS = {name.upper() for name in Settings.model_fields | CoordinatorSettings.model_fields}
_ABOUT_THE_SERVER = (
    "BASIC_AUTH_",
    "BEARER_TOKEN",
    "FORCE_STOP_WORDS",
    "INFERENCE_SERVER_",
    "MAX_INPUT_LENGTH",
    "MAX_TOTAL_LENGTH",
    "MODEL_",
    "SERVED_MODEL_NAME",
    "STOP_WORDS_",
    "TOKENIZER_",
    "USE_STOP_SEQUENCES",
)
_PATH_ENDINGS = ("MODEL_ID", "TOKENIZER_ID", "_FILE", "_DIR", "_HOME", "_CACHE", "_CA_BUNDLE")


def without_settings() -> dict[str, str]:
    """This process's environment, less every setting of the daemon and the coordinator."""
    variables = {
        name: anchored(name, value)
        for name, value in os.environ.items()
        if not _is_setting(name) and name != "CREDENTIALS_DIRECTORY"
    }
    exempt = variables.get("no_proxy") or variables.get("NO_PROXY")
    variables["no_proxy"] = variables["NO_PROXY"] = _join(",", exempt, "127.0.0.1")
    project = str(Path(worker.__file__).parent.parent)  # It may be a checkout, not installed.
    variables["PYTHONPATH"] = _join(os.pathsep, variables.get("PYTHONPATH"), project)
    return variables | {"PYTHONUNBUFFERED": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}


def about_the_server(given: dict[str, str]) -> dict[str, str]:
    """The settings that describe the user's own generation server and its model."""
    return {
        name: anchored(name, value)
        for name, value in given.items()
        if _is_setting(name) and name.startswith(_ABOUT_THE_SERVER)
    }


def anchored(name: str, value: str) -> str:
    """Make a path mean the same in any folder."""
    is_path = name.endswith(_PATH_ENDINGS) and os.path.exists(value)
    return os.path.abspath(value) if is_path else value


def _is_setting(name: str) -> bool:
    return name.upper() in _SETTINGS or name.upper().removesuffix("_FILE") in _SETTINGS


def _join(separator: str, *parts: str | None) -> str:
    return separator.join(filter(None, parts))
