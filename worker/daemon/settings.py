"""The daemon's settings. docs/configuration.md explains each."""

import json
import os
import shlex
import shutil
import socket
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit, urlunsplit

from pydantic import (
    Field,
    NonNegativeInt,
    SecretStr,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from worker.daemon.open_assistant import NAMED_CONFIGS
from worker.engine import dialects
from worker.protocol import to_worker
from worker.protocol.features import Task
from worker.protocol.job import PROMPT_SECONDS
from worker.runtime.environment import Address, BaseEnvironment, Count, Seconds

SafetyLevel = Annotated[int, Field(ge=0, le=9)]


class Settings(BaseEnvironment):
    backend_url: list[str] = ["ws://localhost:8000"]
    api_key: SecretStr = SecretStr("0000")
    worker_name: str = Field(default_factory=socket.gethostname)
    oa_protocol_version: Literal["v2"] = "v2"
    retry_on_error: bool = True
    heartbeat_timeout: Seconds = 45
    drain_timeout: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 120
    max_parallel_requests: Count | Literal["auto"] | None = None

    offer_models: list[str] = ["*"]
    model_config_name: str | None = None
    model_id: str | None = None
    tokenizer_id: str | None = None
    tokenizer_revision: str | None = None
    served_model_name: str | None = None
    max_input_length: Count | None = None
    max_total_length: Annotated[int, Field(gt=1)] | None = None
    model_prompt_format: Literal["oasst", "chatml", "template", "server"] | None = None
    model_output_format: str | None = None
    model_task: Literal["auto", "generate", "embed", "rerank"] = "auto"
    chat_template_file: Path | None = None
    allow_user_template: bool = False

    use_stop_sequences: bool = False
    stop_words_str: list[Annotated[str, Field(min_length=1)]] = []
    stop_words_list: list[Annotated[list[NonNegativeInt], Field(min_length=1)]] = []
    force_stop_words: bool = False

    inference_server_url: list[str] = ["http://localhost:8001"]
    inference_server_route: str = "/generate_stream"
    inference_server_api: str = "auto"
    inference_server_command: Annotated[list[str], Field(repr=False)] = []
    inference_server_idle_timeout: Seconds | None = None
    bearer_token: SecretStr | None = None
    basic_auth_username: str | None = None
    basic_auth_password: SecretStr | None = None
    first_token_timeout: Seconds = PROMPT_SECONDS
    token_timeout: Seconds = 30
    server_down_timeout: Seconds = 20

    enable_safety: bool = False
    safety_server_url: str = "http://localhost:8002"
    safety_min_level: SafetyLevel = 1
    safety_caution_level: SafetyLevel = 1
    safety_timeout: Seconds = 10
    safety_fail_open: bool = False

    perform_oom_test: bool = False
    oom_test_max_length: Annotated[int, Field(ge=16)] | None = None
    probe_typical_length: Annotated[int, Field(ge=16)] = 2048
    probe_timeout: Seconds = 900

    golden_file: Path | None = None
    status_address: Address | None = None

    @property
    def task(self) -> Task | None:
        """None: the server is asked."""
        return None if self.model_task == "auto" else self.model_task

    @property
    def is_for_one_model(self) -> bool:
        """Whether a setting names a model, or could not hold for every model of a machine."""
        names = self.model_config_name, self.model_id, self.served_model_name, self.tokenizer_id
        files = self.chat_template_file, self.golden_file, self.stop_words_list
        renders = self.model_output_format or self.model_prompt_format not in (None, "server")
        probes = self.perform_oom_test or self.max_parallel_requests == "auto"
        return any([*names, *files, renders, probes, self.task])

    @field_validator("offer_models", mode="before")
    @classmethod
    def _patterns(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if not (patterns := [each.strip() for each in value.split(",") if each.strip()]):
            raise ValueError("expected names or patterns, with commas between them")
        return patterns

    @field_validator("inference_server_api")
    @classmethod
    def _known_dialect(cls, value: str) -> str:
        if value not in ("auto", *dialects.NAMES):
            raise ValueError(f"expected auto, or one of {', '.join(dialects.NAMES)}")
        return value

    @field_validator("max_parallel_requests", mode="wrap")
    @classmethod
    def _count_or_auto(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(value.lower() if isinstance(value, str) else value)
        except ValueError:
            raise ValueError("expected a number above 0, or auto") from None

    @field_validator("backend_url", mode="before")
    @classmethod
    def _websocket_urls(cls, value: Any) -> list[str]:
        return [_base_url(url, "ws", to_worker.PATH, "/v1") for url in _split(value)]

    @field_validator("inference_server_url", mode="before")
    @classmethod
    def _server_urls(cls, value: Any) -> list[str]:
        routes = ("/generate_stream", "/completions", "/completion", "/chat", "/v1")
        return list(dict.fromkeys(_base_url(url, "http", *routes) for url in _split(value)))

    @field_validator("inference_server_command", mode="before")
    @classmethod
    def _command(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        words = [os.path.expanduser(word) for word in shlex.split(value.replace("\\\n", " "))]
        if not (words and shutil.which(words[0])):
            raise ValueError("its first word must be a program on the PATH, or the path of one")
        if {"|", "||", "&", "&&", ";", ">", ">>", "2>&1"} & set(words):
            raise ValueError("no shell reads it, so put what needs one in a script")
        return words

    @field_validator("safety_server_url")
    @classmethod
    def _safety_url(cls, value: str) -> str:
        return _base_url(value, "http", "/safety")

    @field_validator("inference_server_route")
    @classmethod
    def _rooted(cls, value: str) -> str:
        return "/" + value.lstrip("/")

    @field_validator("stop_words_str", "stop_words_list", mode="before")
    @classmethod
    def _json_list(cls, value: Any) -> Any:
        try:
            return json.loads(value) if isinstance(value, str) else value
        except ValueError:
            raise ValueError("expected a JSON list") from None

    @field_validator("api_key", "bearer_token")
    @classmethod
    def _fits_a_header(cls, value: SecretStr | None) -> SecretStr | None:
        secret = value.get_secret_value() if value else ""
        if not (secret.isascii() and secret.isprintable()):
            raise ValueError("expected printable ASCII characters")
        return value

    @field_validator("model_config_name")
    @classmethod
    def _known_name(cls, value: str | None) -> str | None:
        if value is not None and value not in NAMED_CONFIGS:
            raise ValueError(
                f"expected one of {', '.join(NAMED_CONFIGS)}. For any other model, set MODEL_ID"
            )
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.max_total_length and (self.max_input_length or 0) >= self.max_total_length:
            raise ValueError("MAX_INPUT_LENGTH must be below MAX_TOTAL_LENGTH")
        if self.offer_models != ["*"] and self.is_for_one_model:
            raise ValueError("OFFER_MODELS cannot go with settings for one model, such as MODEL_ID")
        if (self.basic_auth_username is None) != (self.basic_auth_password is None):
            raise ValueError("Set both BASIC_AUTH_USERNAME and BASIC_AUTH_PASSWORD, or neither")
        if self.inference_server_idle_timeout and not self.inference_server_command:
            raise ValueError("INFERENCE_SERVER_IDLE_TIMEOUT needs INFERENCE_SERVER_COMMAND")
        if self.inference_server_command and len(self.inference_server_url) > 1:
            raise ValueError("With INFERENCE_SERVER_COMMAND, set only one INFERENCE_SERVER_URL")
        return self


def _split(value: str | list[str]) -> list[str]:
    urls = value.replace(",", " ").split() if isinstance(value, str) else value
    if not urls:
        raise ValueError("expected a URL")
    return urls


def _base_url(url: str, scheme: str, *routes: str) -> str:
    """A URL as people type it, with `scheme` or its secure twin and without a route at its end."""
    try:
        parts = urlsplit(url if "://" in url else f"{scheme}://{url}")
        is_valid = parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or parts.scheme not in ("http", "https", "ws", "wss"):
        raise ValueError(f"expected a URL such as {scheme}://host:port")
    if parts.query or parts.fragment:
        raise ValueError("expected a URL without ? or #")
    path = parts.path.rstrip("/")
    for route in routes:
        path = path.removesuffix(route)
    secure = "s" if parts.scheme in ("https", "wss") else ""
    return urlunsplit((scheme + secure, parts.netloc, path, "", ""))
