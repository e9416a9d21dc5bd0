"""Reads settings from the environment and `.env`, for the daemon and the coordinator alike."""

import codecs
import io
import os
import re
import socket
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import dotenv
import dotenv.parser
from pydantic import BeforeValidator, Field, SecretStr, ValidationError, field_validator
from pydantic_settings import (
    BaseSettings,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from worker.runtime.exits import ConfigError

# Libraries read these from the process environment, so `.env` has to put them there.
_LIBRARY_PREFIXES = ("HF_", "SSL_CERT_", "XDG_CACHE_HOME")
_LIBRARY_SUFFIXES = ("_PROXY", "_CA_BUNDLE")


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


Address = Annotated[HostPort, NoDecode, BeforeValidator(_parse_address)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(gt=0)]


class BaseEnvironment(BaseSettings):
    """A secret NAME can also come from the file that NAME_FILE names, or a systemd credential."""

    model_config = SettingsConfigDict(frozen=True, protected_namespaces=())

    loguru_level: Literal["TRACE", "DEBUG", "INFO", "SUCCESS", "WARNING", "ERROR", "CRITICAL"] = (
        "INFO"
    )
    log_format: Literal["text", "json"] = "text"

    @field_validator("loguru_level", mode="before")
    @classmethod
    def _any_case(cls, value: str) -> str:
        return value.upper()

    @field_validator("log_format", mode="before")
    @classmethod
    def _lower_case(cls, value: str) -> str:
        return value.lower()

    @classmethod
    def load(cls) -> Self:
        """Raises ConfigError, naming each bad setting but never its value."""
        for name in _names_on_broken_lines():
            if {name.lower(), name.lower().removesuffix("_file")} & cls.model_fields.keys():
                raise ConfigError(f"Bad setting. {name}: its line in .env is not NAME=value")
        variables = read_variables()
        values: dict[str, Any] = {}
        for name, field in cls.model_fields.items():
            variable = name.upper()
            if variable in variables:
                values[name] = variables[variable]
            elif field.annotation in (SecretStr, SecretStr | None) and (
                secret := _read_secret(variable, variables)
            ):
                values[name] = secret
        try:
            return cls(**values)
        except ValidationError as error:
            problems = (
                ": ".join([*(str(name).upper() for name in problem["loc"][:1]), problem["msg"]])
                for problem in error.errors()
            )
            message = "; ".join(problems).replace("Value error, ", "")
            raise ConfigError(f"Bad setting. {message}") from None

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # The stock sources stumble over UTF-16, blank values and NAME_FILE.
        return (init_settings,)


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
    path = Path(".env")
    if not path.is_file():
        return io.StringIO()
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}") from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    return io.StringIO(text, newline=None)


def _read_secret(variable: str, variables: dict[str, str]) -> str | None:
    path = variables.get(f"{variable}_FILE")
    if path is None and (credentials := variables.get("CREDENTIALS_DIRECTORY")):
        credential = Path(credentials, variable)
        path = str(credential) if credential.exists() else None
    if path is None:
        return None
    try:
        secret = Path(path).read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Bad setting. {variable}_FILE: {error}") from None
    if not secret:
        raise ConfigError(f"Bad setting. {variable}_FILE: {path} is empty")
    return secret
