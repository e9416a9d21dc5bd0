"""Reads settings from the environment and `.env`, for the daemon and the coordinator alike."""

import io
import json
import os
import re
import socket
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import dotenv
import dotenv.parser
from pydantic import BeforeValidator, Field, SecretStr, ValidationError, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from worker.runtime.exits import ConfigError

_DOTENV = Path(".env")
# Libraries read these from the process environment, so `.env` has to put them there.
_LIBRARY_PREFIXES = ("HF_", "OTEL_", "SSL_CERT_", "XDG_CACHE_HOME")
_LIBRARY_SUFFIXES = ("_PROXY", "_CA_BUNDLE")
_COMMENT = re.compile(r"(^|\s)#.*")
_UNDECODED = "\ufffd"


class HostPort(NamedTuple):
    host: str
    port: int

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _parse_address(value: object) -> object:
    if not isinstance(value, str):
        return value
    host, colon, port = value.removeprefix("http://").rstrip("/").rpartition(":")
    if not (colon and port.isdecimal() and int(port) < 2**16):
        raise ValueError("expected host:port")
    return HostPort(host.strip("[]") or "0.0.0.0", int(port))


Address = Annotated[HostPort, BeforeValidator(_parse_address)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(gt=0)]
_LogLevel = Literal["TRACE", "DEBUG", "INFO", "SUCCESS", "WARNING", "ERROR", "CRITICAL"]


class BaseEnvironment(BaseSettings):
    """What the daemon's and the coordinator's settings share, and how both are loaded.

    A secret NAME can also come from the file that NAME_FILE names, or a systemd credential.
    A file of API keys may have comments.
    """

    model_config = SettingsConfigDict(
        frozen=True,
        protected_namespaces=(),
        env_ignore_empty=True,
        enable_decoding=False,  # Lists are not always JSON: each has its own validator.
    )

    loguru_level: Annotated[_LogLevel, BeforeValidator(str.upper)] = "INFO"
    log_format: Annotated[Literal["text", "json"], BeforeValidator(str.lower)] = "text"

    @model_validator(mode="before")
    @classmethod
    def _trimmed(cls, values: dict[str, Any]) -> dict[str, Any]:
        """A Kubernetes secret, for one, often ends with a line feed."""
        values = {name: v.strip() if isinstance(v, str) else v for name, v in values.items()}
        return {name: value for name, value in values.items() if value != ""}

    @classmethod
    def load(cls) -> Self:
        """Raises ConfigError, naming each bad setting but never its value."""
        for name in _names_on_broken_lines():
            if {name.lower(), name.lower().removesuffix("_file")} & cls.model_fields.keys():
                raise ConfigError(f"Bad setting. {name}: its line in .env is not NAME=value")
        variables = read_variables()
        given: dict[str, Any] = {}
        for name, field in cls.model_fields.items():
            value = variables.get(name.upper())
            if value is None and field.annotation in (SecretStr, SecretStr | None):
                value = _read_secret(name.upper(), variables)
            if value and _UNDECODED in value:
                raise ConfigError(f"Bad setting. {name.upper()}: save its file as UTF-8")
            if value:
                given[name] = value
        try:
            return cls(**given)
        except ValidationError as error:
            problems = (
                ": ".join([*(str(name).upper() for name in problem["loc"][:1]), problem["msg"]])
                for problem in error.errors()
            )
            message = "; ".join(problems).replace("Value error, ", "")
            raise ConfigError(f"Bad setting. {message}") from None


def read_variables() -> dict[str, str]:
    """The environment over `.env`, with names in upper case and empty variables left out."""
    from_file = _set_only(dotenv.dotenv_values(stream=_open_dotenv()))
    for name, value in from_file.items():
        is_for_library = name.startswith(_LIBRARY_PREFIXES) or name.endswith(_LIBRARY_SUFFIXES)
        if is_for_library and not os.environ.get(name):
            os.environ[name] = value
    return from_file | _set_only(dict(os.environ))


def _set_only(variables: dict[str, str | None]) -> dict[str, str]:
    stripped = {name.upper(): (value or "").strip() for name, value in variables.items()}
    return {name: value for name, value in stripped.items() if value}


def _names_on_broken_lines() -> list[str]:
    broken = (line for line in dotenv.parser.parse_stream(_open_dotenv()) if line.error)
    return re.findall(r"(?m)^\s*(?:export\s+)?(\w+)", "".join(b.original.string for b in broken))


def _open_dotenv() -> io.StringIO:
    try:
        return io.StringIO(_read_text(_DOTENV) if _DOTENV.is_file() else "", newline=None)
    except OSError as error:
        raise ConfigError(f"Cannot read {_DOTENV}: {error.strerror}") from None


def _read_text(path: Path) -> str:
    """Bad bytes do no harm in a comment, so `load` refuses them only in a setting's value."""
    data = path.read_bytes()
    text = data.decode(json.detect_encoding(data), errors="replace")
    return text.replace("\ufeff", "")  # Joined files have BOMs inside.


def secret_file(variable: str, variables: dict[str, str]) -> Path | None:
    """The file that a secret comes from, if it comes from one."""
    if variable in variables:
        return None
    if path := variables.get(f"{variable}_FILE"):
        return Path(path)
    if credentials := variables.get("CREDENTIALS_DIRECTORY"):
        credential = Path(credentials, variable)
        return credential if credential.exists() else None
    return None


def read_secret_file(variable: str, path: Path) -> str:
    """Raises ConfigError, but not for an empty file."""
    bad_file = f"Bad setting. {variable}_FILE:"
    try:
        lines = _read_text(path).splitlines()
    except OSError as error:
        raise ConfigError(f"{bad_file} {error}") from None
    if "API_KEY" in variable:
        lines = [_COMMENT.sub("", line) for line in lines]
    for number, line in enumerate(lines, 1):
        if _UNDECODED in line:
            raise ConfigError(f"Bad setting. {variable}: save its file as UTF-8")
        if not "".join(line.split()).isprintable():
            raise ConfigError(
                f"{bad_file} line {number} of {path} has an invisible character, "
                "such as a terminal's colour code"
            )
    return "\n".join(lines).strip()


def _read_secret(variable: str, variables: dict[str, str]) -> str | None:
    if not (path := secret_file(variable, variables)):
        return None
    if not (secret := read_secret_file(variable, path)):
        raise ConfigError(f"Bad setting. {variable}_FILE: {path} is empty, or has only comments")
    return secret
