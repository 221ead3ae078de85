"""A capacity plan. Its fields are the JSON that `kvtier-admin plan --json` prints."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class LayerSizes:
    """Layers that are alike. The bytes are for all of them."""

    count: int
    keeps: str
    bytes_per_token: float = 0
    window: int | None = None
    state_bytes: int = 0


@dataclass(frozen=True)
class SessionSize:
    tokens: int
    kv_bytes: int
    """With any state."""
    per_worker: int | None
    """How many of this length its memory holds."""


@dataclass(frozen=True)
class Concurrency:
    per_gpu: float
    per_worker: int
    bound_by: str
    limits: dict[str, int]
    """For a worker, by memory, batch and bandwidth."""


@dataclass(frozen=True)
class WorkerSize:
    gpu: str
    gpus: int
    weight_bytes: int
    kv_memory_bytes: int
    """For live requests, so without the gpu tier."""
    request_bytes: int
    """What a running request takes of that, on average."""
    ttft_goal_seconds: float
    tpot_goal_seconds: float


@dataclass(frozen=True)
class Stored:
    """What a worker's ranks put in a tier. A session is the median one."""

    bytes_per_token: int
    bytes_per_snapshot: int
    tokens_per_turn: float
    snapshots_per_turn: float
    bytes_per_turn: int
    bytes_per_day: int
    """At full load, whatever a write budget then lets in."""
    snapshots_per_session: float
    bytes_per_session: int
    load_bytes_per_session: int
    recompute_seconds: float
    payback_tokens: int
    """So many take as long to compute as a snapshot takes to go to disk and back."""


@dataclass(frozen=True)
class Served:
    """The most that meets the goals. The figures of a load are None where no load does."""

    requests_per_second_per_gpu: float
    users_per_gpu: float
    limited_by: str
    hit_ratio: float | None = None
    ttft_p90_seconds: float | None = None
    tpot_seconds: float | None = None
    gpus_needed: int | None = None
    users: float | None = None
    """On the GPUs of the plan's check, with the redundancy kept free."""
    gpus_per_worker: int | None = None
    dollars_per_month: float | None = None
    """Of the GPUs needed, and their tiers."""


@dataclass(frozen=True)
class Fleet:
    """What to buy: for the peak, or for `--gpus`. With neither, it is one server."""

    gpu: str
    gpus: int
    gpus_per_worker: int
    servers: int
    host_bytes: int
    host_bytes_per_server: int
    drives: int
    drives_per_server: int
    drive_bytes: int
    drive_writes_per_day: float
    """How often each drive is filled, at full load all day."""
    s3_bytes: int
    dollars_per_month: float
    dollars: dict[str, float]
    """For a month, by part: gpus, host, disk and s3."""
    prices: dict[str, float]
    """For an hour of a gpu, and for a GB-month of host, disk and s3."""
    settings: dict[str, str]
    """Of each server's daemon."""


@dataclass(frozen=True)
class Alternative:
    """The cheapest fleet of a kind of GPU, or of a size of worker if the GPU is given."""

    gpu: str
    gpus_per_worker: int
    gpus_needed: int | None
    dollars_per_month: float | None
    dollars_per_user_month: float
    dollars_per_user_month_without_tiering: float | None


@dataclass(frozen=True)
class LoadCheck:
    """Little's law: arrival rate x service time, against what the GPUs hold."""

    gpus: int
    requests_per_second: float
    service_seconds: float
    in_flight: float
    slots: int
    users: float
    load: float
    """The rate, as a share of the most that meets the goals."""
    fits: bool
    most_requests_per_second: float
    """The rate above which these GPUs miss a goal."""
    hit_ratio: float
    ttft_p90_seconds: float | None
    """At this rate. None if the queue grows without end."""
    tpot_seconds: float | None


@dataclass(frozen=True)
class TierSize:
    size_bytes: int
    """For each worker."""
    total_bytes: int | None
    is_given: bool
    hit_ratio: float
    holds_seconds: float
    keep_seconds: float
    break_even_seconds: float
    write_bytes_per_day: int
    """For each worker."""
    load_seconds: float
    """For the median session, with no other reads."""
    stored_share: float
    """Of new KV. The rest finds no bandwidth or write budget."""


@dataclass(frozen=True)
class Replayed:
    """The share of input tokens that are found in one tier of this size."""

    tier: str
    estimate: float
    lru: float
    learned: float


@dataclass(frozen=True)
class CapacityPlan:
    model: str
    geometry: str
    dtype: str
    workload: str
    kv_bytes_per_token: int
    kv_bytes_per_session: int
    """At p50, with any state."""
    state_bytes_per_session: int
    layers: list[LayerSizes]
    sessions: dict[str, SessionSize]
    redundancy: float
    is_calibrated: bool = False
    gpus_needed: int | None = None
    fleet: Fleet | None = None
    alternatives: list[Alternative] = field(default_factory=list)
    worker: WorkerSize | None = None
    concurrency: Concurrency | None = None
    check: LoadCheck | None = None
    with_tiering: Served | None = None
    without_tiering: Served | None = None
    stored: Stored | None = None
    tiers: dict[str, TierSize] = field(default_factory=dict)
    replayed: list[Replayed] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
