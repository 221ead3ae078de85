"""The machine that the four-tier simulator assumes."""

from dataclasses import dataclass, field

from kvtier.core.errors import InvalidArgument
from kvtier.core.spec import ModelSpec
from kvtier.policy.budget import DRIVE_WRITES_PER_DAY
from kvtier.policy.costs.profiles import GPUS, LINKS, MODELS, Link

TIERS = ("gpu", "host", "disk", "s3")
SHARED_TIERS = ("disk", "s3")
"""All workers share the bandwidth of these. Each has a bus of its own to the others."""
DRIVE_BYTES = 3_840_000_000_000
"""A common NVMe drive. The disk tier is taken to lie on one, or to fill larger ones."""


def default_write_budget(disk_bytes: float) -> float:
    """The bytes a day that a daemon allows a disk tier of this size."""
    return DRIVE_WRITES_PER_DAY * max(disk_bytes, DRIVE_BYTES)


@dataclass(frozen=True)
class Hardware:
    model: str = "llama-3.1-8b"
    gpu: str = "h100"
    workers: int = 8
    gpus_per_worker: int = 1
    capacity_bytes: dict[str, int] = field(
        default_factory=lambda: {"gpu": 40 << 30, "host": 512 << 30, "disk": 4 << 40, "s3": 1 << 50}
    )
    """0 turns a tier off."""
    links: dict[str, Link] = field(default_factory=lambda: dict(LINKS))
    disk_write_bytes_per_day: float | None = None
    """None is the daemon's default, and `math.inf` no budget."""
    is_first_come: bool = False
    """Spend the budget in the order of arrival, which no daemon does. For comparison."""

    def __post_init__(self) -> None:
        if self.model not in MODELS:
            raise InvalidArgument(f"model {self.model!r} is not one of {', '.join(MODELS)}")
        if self.gpu not in GPUS:
            raise InvalidArgument(f"gpu {self.gpu!r} is not one of {', '.join(GPUS)}")
        if not self.capacity_bytes.get("host"):
            raise InvalidArgument("the host tier can't be off, as every move passes through it")
        for name, link in self.links.items():
            if not (link.bytes_per_second > 0 and link.latency_seconds > 0):
                raise InvalidArgument(f"the bandwidth and latency of {name} must be more than 0")

    @property
    def spec(self) -> ModelSpec:
        """Of all of a worker's GPUs together."""
        model = MODELS[self.model]
        return ModelSpec(self.model, model.layers, model.kv_heads, model.head_dim, "bfloat16")
