"""The coordinator's settings. docs/coordinator.md explains each."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeInt, SecretStr, field_validator

from worker.coordinator.access.keys import split_keys
from worker.coordinator.access.origins import parse_origin
from worker.runtime.environment import Address, BaseEnvironment, HostPort, Seconds

SecondsOrZero = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class CoordinatorSettings(BaseEnvironment):
    coordinator_address: Address = HostPort("127.0.0.1", 8000)
    worker_api_keys: SecretStr | None = None
    client_api_keys: SecretStr | None = None
    coordinator_config_file: Path | None = None
    coordinator_allowed_origins: frozenset[str] = frozenset()
    coordinator_tls_cert_file: Path | None = None
    coordinator_tls_key_file: Path | None = None
    redis_url: SecretStr | None = None  # It may hold a password.
    coordinator_data_dir: Path | None = None
    coordinator_store_days: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 7

    coordinator_truncate: bool = False
    coordinator_ignore_fields: frozenset[str] = frozenset()
    coordinator_keepalive_interval: Seconds = 10
    coordinator_startup_grace: SecondsOrZero = 10

    coordinator_queue_size: NonNegativeInt = 256
    coordinator_queue_timeout: Seconds | None = None
    coordinator_heartbeat_timeout: Seconds = 30
    coordinator_stall_timeout: Seconds | None = None
    coordinator_drain_timeout: SecondsOrZero = 120

    @field_validator("worker_api_keys", "client_api_keys")
    @classmethod
    def _holds_a_key(cls, value: SecretStr | None) -> SecretStr | None:
        if value and not split_keys(value.get_secret_value()):
            raise ValueError("expected keys, separated by commas or line breaks")
        return value

    @field_validator("coordinator_allowed_origins", "coordinator_ignore_fields", mode="before")
    @classmethod
    def _comma_separated(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        return {part.strip() for part in value.split(",")} - {""}

    @field_validator("coordinator_allowed_origins")
    @classmethod
    def _as_browsers_spell_them(cls, origins: frozenset[str]) -> frozenset[str]:
        return frozenset(map(parse_origin, origins))
