"""The gateway's TOML file."""

import hashlib
import ipaddress
import logging
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, Field, PositiveInt, ValidationError, model_validator

from kvtier.core.errors import StartupError
from kvtier.core.limits import check_tenant
from kvtier.core.text import decode_text

log = logging.getLogger(__name__)

_RELOADED = ("keys", "monitor_key")
_HASHED = re.compile(r"sha256:[0-9a-fA-F]{64}")
_Key = Annotated[str, Field(min_length=1)]
_Seconds = Annotated[float, Field(ge=0, le=86400)]


def key_digest(key: str) -> str:
    """Keys are looked up by hash, so that the time taken tells nothing of them."""
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def listed_digest(entry: str) -> str:
    return entry.removeprefix("sha256:").lower() if _HASHED.fullmatch(entry) else key_digest(entry)


def _check_url(url: str) -> str:
    if not re.fullmatch(r"https?://[^/@\s]+(/\S*)?", url):
        raise ValueError("write it like http://127.0.0.1:8000, with any password as api_key")
    return url.rstrip("/").removesuffix("/v1")


class BackendConfig(BaseModel, extra="forbid", hide_input_in_errors=True):
    """One engine, and the daemon that admits to it."""

    model: str = Field(min_length=1, description="The name under which the engine serves.")
    url: Annotated[str, AfterValidator(_check_url)] = Field(description="The engine's address.")
    daemon: str | None = Field(
        None,
        description="The engine's daemon. In a fleet, give it as that node advertises itself. "
        "The default is that of `kvtier.Client`.",
    )
    api_key: _Key | None = Field(None, description="The engine's own `--api-key`, if it has one.")
    slots: PositiveInt | None = Field(
        None,
        description="The batch limit of an engine that does not report its own capacity. "
        "Several gateways must divide it among them.",
    )


class Config(BaseModel, extra="forbid", hide_input_in_errors=True):
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8080, ge=0, lt=2**16, description="The port to listen on.")
    processes: int | None = Field(
        None,
        ge=1,
        le=64,
        description="How many processes take requests. The default is a quarter of the "
        "machine's cores, from 1 to 16.",
    )
    keys: dict[_Key, Annotated[str, AfterValidator(check_tenant)]] | None = Field(
        None,
        description="API keys, each with its tenant. A key may be given as `sha256:HEX`. Without "
        "this table anyone may call, and sessions belong to the engines' own tenant. A change "
        "to it or to `monitor_key` needs no restart.",
    )
    monitor_key: _Key | None = Field(
        None, description="The key for `/metrics`, which needs one wherever there are `keys`."
    )
    allow_unauthenticated: bool = Field(False, description="Listen beyond loopback without `keys`.")
    patience_seconds: _Seconds = Field(30.0, description="How long a request may queue.")
    engine_timeout_seconds: _Seconds = Field(
        15.0,
        gt=0,
        description="An engine whose `/health` is silent this long loses its requests to others.",
    )
    request_log: Path | None = Field(
        None, description="A file for one line of JSON per request. The default is stdout."
    )
    backends: list[BackendConfig] = Field(min_length=1, description="The engines.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.keys is None and not (self.allow_unauthenticated or _is_loopback(self.host)):
            raise ValueError(
                f"host {self.host!r} is beyond loopback, where anyone could call; "
                "add a table [keys], or allow_unauthenticated = true"
            )
        engines = [(one.url, one.model) for one in self.backends]
        if len(set(engines)) < len(engines):
            raise ValueError("two backends have the same url and model")
        return self


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class ConfigFile:
    """Raises `StartupError` at first. Later, a mistake leaves the keys as they were."""

    def __init__(self, path: Path, flags: Mapping[str, object]) -> None:
        self._path, self._flags = path, flags
        self._stamp = _stamp(path)
        self.config = _read(path, flags)
        self.is_refused = False

    def reload(self) -> bool:
        """Takes the keys from a file that has changed, and says whether it did."""
        if (stamp := _stamp(self._path)) == self._stamp:
            return False
        self._stamp, old = stamp, self.config
        try:
            new = _read(self._path, self._flags)
            if (new.keys is None) != (old.keys is None):
                raise StartupError("it takes a restart to add or to remove the table [keys]")
        except StartupError as error:
            log.error("the keys stay as they were: %s", error)
            self.is_refused = True
            return False
        self.config = old.model_copy(update={name: getattr(new, name) for name in _RELOADED})
        self.is_refused = False
        log.info("%d keys are in force", len(new.keys or ()))
        if others := [name for name, value in self.config if getattr(new, name) != value]:
            log.warning("it takes a restart to change %s", ", ".join(others))
        return True


def _stamp(path: Path) -> bytes | None:
    """Its content, since a file's times are too coarse. None for a pipe, which reads but once."""
    try:
        return path.read_bytes() if path.is_file() else None
    except OSError:
        return None


def _read(path: Path, flags: Mapping[str, object]) -> Config:
    text = ""
    try:
        text = decode_text(path.read_bytes())
        return Config.model_validate({**tomllib.loads(text), **flags})
    except ValidationError as error:
        lines = []
        for problem in error.errors():
            # The rest of such a place is an API key.
            place = ["keys"] if problem["loc"][:1] == ("keys",) else problem["loc"]
            parts = str(path), ".".join(map(str, place)), problem["msg"]
            lines.append(": ".join(filter(None, parts)).replace("Value error, ", ""))
        raise StartupError("\n".join(lines)) from None
    except (OSError, ValueError, RecursionError) as error:
        advice = "; replace its no-break spaces with plain ones" if "\xa0" in text else ""
        raise StartupError(f"can't read {path}: {error}{advice}") from None
