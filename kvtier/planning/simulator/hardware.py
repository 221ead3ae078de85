"""The machine that the four-tier simulator assumes."""

import math
from dataclasses import dataclass, field

from kvtier.core.errors import InvalidArgument
from kvtier.core.spec import ModelSpec, StateTensor
from kvtier.planning.models.architecture import Architecture
from kvtier.planning.models.find import from_profile
from kvtier.policy.budget import DRIVE_WRITES_PER_DAY
from kvtier.policy.costs.profiles import GPUS, LINKS, Link

TIERS = ("gpu", "host", "disk", "s3")
SHARED_TIERS = ("disk", "s3")
"""All workers share the bandwidth of these. Each has a bus of its own to the others."""
DRIVE_BYTES = 3_840_000_000_000
"""A common NVMe drive. The disk tier is taken to lie on one, or to fill larger ones."""
_LONGEST_AXIS = 2**16
_TENSOR_BYTES = 2**31


def default_write_budget(disk_bytes: float) -> float:
    """The bytes a day that a daemon allows a disk tier of this size."""
    return DRIVE_WRITES_PER_DAY * max(disk_bytes, DRIVE_BYTES)


@dataclass(frozen=True)
class Hardware:
    model: Architecture = field(default_factory=lambda: from_profile("llama-3.1-8b"))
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
        if self.gpu not in GPUS:
            raise InvalidArgument(f"gpu {self.gpu!r} is not one of {', '.join(GPUS)}")
        if not self.capacity_bytes.get("host"):
            raise InvalidArgument("the host tier can't be off, as every move passes through it")
        for name, link in self.links.items():
            if not (link.bytes_per_second > 0 and link.latency_seconds > 0):
                raise InvalidArgument(f"the bandwidth and latency of {name} must be more than 0")

    @property
    def token_bytes(self) -> int:
        return self.model.token_bytes(self.gpus_per_worker)

    @property
    def snapshot_bytes(self) -> int:
        return self.model.snapshot_bytes(self.gpus_per_worker)

    @property
    def spec(self) -> ModelSpec:
        """Of all of a worker's GPUs together. It has the model's bytes, and not its shapes."""
        layers = math.ceil(self.token_bytes / (2 * _LONGEST_AXIS))
        head_dim = math.ceil(self.token_bytes / (2 * layers)) if layers else 0
        tensors = math.ceil(self.snapshot_bytes / _TENSOR_BYTES)
        rows = math.ceil(self.snapshot_bytes / (tensors * _LONGEST_AXIS)) if tensors else 0
        state = tuple(StateTensor((rows, _LONGEST_AXIS), "uint8") for _ in range(tensors))
        return ModelSpec("simulated", layers, min(layers, 1), head_dim, "uint8", state=state)
