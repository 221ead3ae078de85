"""The daemon's settings. A flag beats a KVTIER_* variable, which beats the TOML file."""

import difflib
import logging
import math
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError

from kvtier.core.errors import StartupError
from kvtier.core.text import decode_text
from kvtier.memory.arena import HugePages
from kvtier.policy.costs.profiles import GPUS
from kvtier.policy.eviction.settings import PolicySettings
from kvtier.server.admission.settings import CapacitySettings
from kvtier.server.config.security import AddressList, SecuritySettings
from kvtier.server.config.values import (
    Budget,
    Folder,
    Folders,
    Lifetime,
    PoolSize,
    Price,
    Seconds,
    Size,
)
from kvtier.server.fleet.settings import FleetSettings
from kvtier.tiers.codec import Compression
from kvtier.wire.address import default_address

log = logging.getLogger(__name__)

_ENV_PREFIX = "KVTIER_"
_MAX_FILE_BYTES = 16 * 2**20
# Variables of clients, which look like settings.
_OTHERS_VARIABLES = ("token", "tls_ca", "tls_client_cert", "tls_client_key")
_POLICY = PolicySettings()


def _profile(name: str) -> str:
    if name.lower() not in GPUS:
        raise ValueError(f"{name!r} is not one of {', '.join(GPUS)}")
    return name.lower()


def _default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "kvtier")


class Settings(BaseSettings, SecuritySettings, CapacitySettings, FleetSettings):
    """docs/settings.md describes each key."""

    model_config = SettingsConfigDict(env_prefix=_ENV_PREFIX, env_ignore_empty=True, frozen=True)

    data_dir: Folder = Field(default_factory=_default_data_dir)
    listen: AddressList = Field(default_factory=lambda: str(default_address()))
    socket_mode: Literal["user", "group"] = "user"
    gpu_memory: PoolSize = 0
    host_memory: PoolSize = 2 * 2**30
    huge_pages: HugePages = "auto"
    disk_size: Size = 16 * 2**30
    disk_dirs: Folders = ()
    history_size: Annotated[Size, Field(gt=0, le=2**44)] | None = None
    disk_compression: Compression = "auto"
    s3: str | None = None
    s3_endpoint: str | None = None
    s3_size: PoolSize = 2**40
    s3_compression: Compression = "auto"
    s3_poll: Annotated[Seconds, Field(gt=0)] = 2.0
    s3_grace: Lifetime = 900.0
    kv_ttl: Lifetime = None
    history_ttl: Lifetime = None
    replaced_ttl: Seconds = 7 * 86400.0
    policy: Literal["learned", "lru", "threshold"] = "learned"
    gpu_profile: Annotated[str, AfterValidator(_profile)] = "h100"
    disk_writes_per_day: Budget = None
    s3_dollars_per_put: Price = _POLICY.s3_dollars_per_put
    s3_dollars_per_get: Price = _POLICY.s3_dollars_per_get
    s3_dollars_per_gb_month: Price = _POLICY.s3_dollars_per_gb_month
    worker_dollars_per_hour: Annotated[Price, Field(gt=0)] | None = None
    min_idle: Seconds = _POLICY.min_idle_seconds
    max_idle: Seconds = _POLICY.max_idle_seconds
    threshold_keep: Seconds = _POLICY.keep_seconds
    threshold_swap: Seconds = _POLICY.swap_seconds
    threshold_large_tokens: Annotated[int, Field(ge=0)] = int(_POLICY.large_tokens)
    threshold_cheap: Seconds = _POLICY.cheap_seconds
    trace_file: Folder | None = None
    write_delay: Seconds = 0.5
    shutdown_timeout: Seconds = 25.0
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["text", "json"] = "text"

    @field_validator("s3_endpoint")
    @classmethod
    def _needs_s3(cls, endpoint: str | None, info: ValidationInfo) -> str | None:
        if endpoint and not info.data.get("s3"):
            raise ValueError("it has no effect without s3; set s3 to s3://BUCKET/PREFIX")
        return endpoint

    @field_validator("disk_dirs")
    @classmethod
    def _apart_from_histories(cls, folders: tuple[Path, ...], info: ValidationInfo) -> object:
        if data_dir := info.data.get("data_dir"):
            own = {os.path.realpath(data_dir), os.path.realpath(data_dir / "sessions")}
            for folder in folders:
                if os.path.realpath(folder) in own:
                    raise ValueError(f"{folder} is the histories' own; use {data_dir / 'kv'}")
        return folders

    @field_validator("max_idle")
    @classmethod
    def _not_below_min_idle(cls, seconds: float, info: ValidationInfo) -> float:
        if seconds < info.data.get("min_idle", 0):
            raise ValueError(f"it is {seconds:g} s, which is less than min_idle")
        return seconds

    @property
    def drives(self) -> tuple[Path, ...]:
        """The disk tier's folders. There are none if it is off."""
        return (self.disk_dirs or (self.data_dir / "kv",)) if self.disk_size else ()

    @property
    def policy_settings(self) -> PolicySettings:
        return PolicySettings(
            s3_dollars_per_put=self.s3_dollars_per_put,
            s3_dollars_per_get=self.s3_dollars_per_get,
            s3_dollars_per_gb_month=self.s3_dollars_per_gb_month,
            dollars_per_hour=self.worker_dollars_per_hour or math.inf,
            min_idle_seconds=self.min_idle,
            max_idle_seconds=self.max_idle,
            keep_seconds=self.threshold_keep,
            swap_seconds=self.threshold_swap,
            large_tokens=self.threshold_large_tokens,
            cheap_seconds=self.threshold_cheap,
        )


def load_settings(config: Path | None, flags: Mapping[str, object]) -> Settings:
    """`flags` holds None for each flag that was not given."""
    from_file = _read_file(config) if config else {}
    try:
        from_env = EnvSettingsSource(Settings)()
    except SettingsError as error:
        raise StartupError(f"{error}; a table in a variable is written as JSON") from None
    from_flags = {key: value for key, value in flags.items() if value is not None}
    values: dict[str, Any] = from_file | from_env | from_flags

    def describe(key: str) -> str:
        if key in from_flags:
            return f"{key} (--{key.replace('_', '-')})"
        if key in from_env:
            return f"{key} ({_ENV_PREFIX}{key.upper()})"
        return f"{key} (in {config})" if key in from_file else key

    for key in from_file.keys() - Settings.model_fields.keys():
        near = difflib.get_close_matches(key, Settings.model_fields, n=1)
        advice = f"did you mean {near[0]}?" if near else f"see {', '.join(Settings.model_fields)}"
        raise StartupError(f"{describe(key)} is not a setting; {advice}")
    for name in os.environ:
        key = name.removeprefix(_ENV_PREFIX).lower()
        if name.startswith(_ENV_PREFIX) and key not in {*Settings.model_fields, *_OTHERS_VARIABLES}:
            for near_key in difflib.get_close_matches(key, Settings.model_fields, 1, cutoff=0.8):
                log.warning(
                    "%s is not a setting; did you mean %s?", name, _ENV_PREFIX + near_key.upper()
                )
    try:
        return Settings(**values)
    except ValidationError as error:
        lines = (
            ".".join([describe(str(problem["loc"][0])), *map(str, problem["loc"][1:])])
            + f": {problem['msg'].removeprefix('Value error, ')}"
            for problem in error.errors()
        )
        raise StartupError("\n".join(lines)) from None


def _read_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise StartupError(f"the config file {path} is over {_MAX_FILE_BYTES} bytes, the limit")
        table = tomllib.loads(text := decode_text(data))
    except OSError as error:
        raise StartupError(f"can't read the config file {path}: {error}") from None
    except tomllib.TOMLDecodeError as error:
        # Text that is copied from a web page has them, and nobody can see them.
        advice = "; replace its no-break spaces with plain ones" if "\xa0" in text else ""
        raise StartupError(f"can't read the config file {path}: {error}{advice}") from None
    except UnicodeError:
        raise StartupError(f"the config file {path} is not UTF-8 text; save it as that") from None
    except RecursionError:
        raise StartupError(f"the config file {path} is nested too deeply") from None
    except ValueError:
        raise StartupError(f"the config file {path} has a number with too many digits") from None
    for key in table:
        if "-" in key and key.replace("-", "_") in table:
            raise StartupError(f"{path} sets both {key} and {key.replace('-', '_')}; keep one")
    return {key.replace("-", "_"): value for key, value in table.items()}
