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
    Section,
    Size,
)
from kvtier.server.fleet.settings import FleetSettings
from kvtier.tiers.codec import Compression
from kvtier.wire.address import default_address
from kvtier.wire.variables import CLIENT_VARIABLES

log = logging.getLogger(__name__)

_ENV_PREFIX = "KVTIER_"
_MAX_FILE_BYTES = 16 * 2**20
_POLICY = PolicySettings()


def _profile(name: str) -> str:
    if name.lower() not in GPUS:
        raise ValueError(f"{name!r} is not one of {', '.join(GPUS)}")
    return name.lower()


def _default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "kvtier")


class DaemonSettings(Section):
    """The daemon"""

    data_dir: Folder = Field(default_factory=_default_data_dir)
    """The folder for histories and, unless `disk_dirs` is set, the disk tier. Only one daemon can
    use a folder. The default is `kvtier` in `XDG_DATA_HOME`, or `~/.local/share/kvtier`."""
    listen: AddressList = Field(default_factory=lambda: str(default_address()))
    """Where workers connect: `unix:///path` or `HOST:PORT`, or several joined by commas. The
    default is `unix:///tmp/kvtier-UID/kvtier.sock`. `NAME.mem` and `NAME.lock` lie beside a Unix
    socket, so give a container its whole folder."""
    socket_mode: Literal["user", "group"] = "user"
    """Who may open a Unix socket: the daemon's user alone, or also its group."""
    shutdown_timeout: Seconds = 25.0
    """How long the daemon may spend writing KV down after SIGTERM. Deletes that are still queued
    then finish after the next start."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe messages that are logged."""
    log_format: Literal["text", "json"] = "text"
    """With `json`, each line of the log is one JSON object."""
    recent_memory: Size = 64 * 2**20
    """Memory for the last hour's requests and their prompts' token ids, by which `kvtier-admin
    explain` says why one missed. A request takes about 4 KiB, and 4 bytes for each new token. 0
    keeps none, and most computed tokens then have the reason `unknown`."""


class StorageSettings(DaemonSettings):
    """Tiers and histories"""

    gpu_memory: PoolSize = 0
    """The size of the gpu tier on each visible GPU. At 0 the daemon never loads CUDA."""
    host_memory: PoolSize = 2 * 2**30
    """The size of the host tier. The daemon takes all of it, and not from `/dev/shm`. It must hold
    at least one chunk, which is 32 MiB for an 8B model. At 0, 256 MiB still carry chunks to and
    from the other tiers."""
    huge_pages: HugePages = "auto"
    """The host tier's pages. `auto` takes reserved 2 MiB pages if they can hold all of it, and
    otherwise transparent ones. `transparent` leaves reserved pages to other programs, and `off`
    asks for none. Transparent pages need Linux 6.1, or from 5.14 on, `advise` or `always` in
    `/sys/kernel/mm/transparent_hugepage/shmem_enabled`."""
    disk_size: Size = 16 * 2**30
    """The most that the disk tier's files take on each drive. About 88% of it or more holds KV. On
    a file system with less room the tier stops early, and leaves up to 4 GiB for histories. 0 turns
    the tier off."""
    disk_dirs: Folders = ()
    """A folder on each of the disk tier's drives, as a list or as `A,B,C`. The default is `kv` in
    `data_dir`."""
    disk_writes_per_day: Budget = None
    """How much may be written to each drive in a day, so that it does not wear out: a size, or
    `unlimited`. `auto` is 3 times the size of the drive."""
    disk_compression: Compression = "auto"
    """Whether KV on disk is compressed, without loss. `auto` compresses where the measured speeds
    say that it pays."""
    write_delay: Seconds = 0.5
    """How long new KV waits before it is written to disk and S3. Up to 0.25 s is added, so that
    saves share a batch."""
    kv_ttl: Lifetime = None
    """KV that has been idle this long is dropped. A snapshot counts from its own last use."""
    event_tokens: Annotated[int, Field(ge=0, le=2**32)] = 2**25
    """How many tokens of stored KV the engines may announce to routers, as KV events. Each takes
    about 5 bytes in the daemon and 12 in each engine. With 0 they announce none."""
    history_size: Annotated[Size, Field(gt=0, le=2**44)] | None = None
    """The quota of histories, which take about 4 bytes a token. Without it they grow into the
    disk's free space. At the limit, a save that would grow a history raises `Overloaded`."""
    history_ttl: Lifetime = None
    """A session that has been idle this long is deleted."""
    replaced_ttl: Seconds = 7 * 86400.0
    """How long a history that a save has replaced can be brought back with `kvtier-admin recover`.
    0 keeps none."""

    @field_validator("disk_dirs")
    @classmethod
    def _apart_from_histories(cls, folders: tuple[Path, ...], info: ValidationInfo) -> object:
        if data_dir := info.data.get("data_dir"):
            own = {os.path.realpath(data_dir), os.path.realpath(data_dir / "sessions")}
            for folder in folders:
                if os.path.realpath(folder) in own:
                    raise ValueError(f"{folder} is the histories' own; use {data_dir / 'kv'}")
        return folders

    @property
    def drives(self) -> tuple[Path, ...]:
        """The disk tier's folders. There are none if it is off."""
        return (self.disk_dirs or (self.data_dir / "kv",)) if self.disk_size else ()


class S3Settings(Section):
    """S3"""

    s3: str | None = None
    """`s3://BUCKET/PREFIX`, where daemons share histories and KV. Histories from before it was set
    are uploaded too. Keys come from boto3's usual places."""
    s3_endpoint: str | None = None
    """The URL of a store other than AWS."""
    s3_size: PoolSize = 2**40
    """The quota of KV under the prefix, for all daemons together. Give each of them the same value,
    and the same `kv_ttl`."""
    s3_compression: Compression = "auto"
    """Whether KV in S3 is compressed, without loss. `auto` compresses where the measured speeds say
    that it pays."""
    s3_poll: Annotated[Seconds, Field(gt=0)] = 2.0
    """How often the daemon asks the bucket for other daemons' deletes and invalidations, with two
    GETs. Now and then it also lists the deletes that have yet to be announced."""
    s3_grace: Lifetime = 900.0
    """How long the daemon goes on serving when it can't poll. After that it serves no KV and no
    stored history, since they may have been deleted elsewhere. A bucket's only daemon can have
    `never`."""

    @field_validator("s3_endpoint")
    @classmethod
    def _needs_s3(cls, endpoint: str | None, info: ValidationInfo) -> str | None:
        if endpoint and not info.data.get("s3"):
            raise ValueError("it has no effect without s3; set s3 to s3://BUCKET/PREFIX")
        return endpoint


class CostSettings(Section):
    """The cost model"""

    policy: Literal["learned", "lru", "threshold"] = "learned"
    """What decides which KV is kept. `learned` weighs the chance of a return against the cost of
    recomputing, `lru` keeps what was used last, and `threshold` follows the `threshold_*` settings.
    """
    gpu_profile: Annotated[str, AfterValidator(_profile)] = "h100"
    """The GPU whose prefill speed is assumed until workers report their own: `a100`, `l40s`,
    `h100`, `h200`, `b200` or `mi300x`."""
    s3_dollars_per_put: Price = _POLICY.s3_dollars_per_put
    """The price of a PUT. The three default prices are those of S3 Standard in US East, as quoted
    by devnotes.tech."""
    s3_dollars_per_get: Price = _POLICY.s3_dollars_per_get
    """The price of a GET."""
    s3_dollars_per_gb_month: Price = _POLICY.s3_dollars_per_gb_month
    """The price of storing a GB for a month."""
    worker_dollars_per_hour: Annotated[Price, Field(gt=0)] | None = None
    """What an hour of a worker's time is worth. Without it, S3's prices hold back no upload. At 3,
    most chunks of an 8B model are cheaper to recompute than to upload."""
    min_idle: Seconds = _POLICY.min_idle_seconds
    """The least time for which an idle session keeps its place in a scarce tier."""
    max_idle: Seconds = _POLICY.max_idle_seconds
    """The longest such time."""
    threshold_keep: Seconds = _POLICY.keep_seconds
    """Under `threshold`, how long idle KV keeps its place in a scarce tier."""
    threshold_swap: Seconds = _POLICY.swap_seconds
    """Under `threshold`, how long KV may be idle before it is dropped."""
    threshold_large_tokens: Annotated[int, Field(ge=0)] = int(_POLICY.large_tokens)
    """Under `threshold`, a prompt of this many tokens that is also cheap to recompute is never
    written down, and is dropped after `threshold_keep`."""
    threshold_cheap: Seconds = _POLICY.cheap_seconds
    """Under `threshold`, the longest prefill that counts as cheap."""
    trace_file: Folder | None = None
    """A file in which each request is recorded, without token ids, for `kvtier-admin simulate` and
    `plan`."""

    @field_validator("max_idle")
    @classmethod
    def _not_below_min_idle(cls, seconds: float, info: ValidationInfo) -> float:
        if seconds < info.data.get("min_idle", 0):
            raise ValueError(f"it is {seconds:g} s, which is less than min_idle")
        return seconds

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


class Settings(
    BaseSettings,
    StorageSettings,
    SecuritySettings,
    S3Settings,
    FleetSettings,
    CostSettings,
    CapacitySettings,
):
    """All of the daemon's settings. Each is declared in one of the sections."""

    model_config = SettingsConfigDict(env_prefix=_ENV_PREFIX, env_ignore_empty=True, frozen=True)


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
        if (
            name.startswith(_ENV_PREFIX)
            and key not in Settings.model_fields
            and name not in CLIENT_VARIABLES
        ):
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
