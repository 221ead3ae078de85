"""What can be bought, and for how much."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from kvtier.planning.simulator.hardware import DRIVE_BYTES
from kvtier.policy.budget import DRIVE_WRITES_PER_DAY
from kvtier.policy.eviction.settings import PolicySettings

MONTH_HOURS = 730
MONTH_SECONDS = MONTH_HOURS * 3600
_GIB = 2**30
_DEFAULTS = PolicySettings()


class Gpu(NamedTuple):
    memory_bytes: float
    bytes_per_second: float
    dollars_per_hour: float
    bus_share: float = 1.0
    """Its link to the host, against PCIe 5."""
    has_fabric: bool = True
    """A link between GPUs, such as NVLink."""


# Memory and bandwidth: stas00/ml-engineering, compute/accelerator/README.md. The B200's bandwidth:
# pytorch/ao, pull request 4002. PCIe 4: glennklockwood.com (A100), llmbook.apartsin.com (L40S).
# Prices of the A100, H100 and H200: the middle of the specialist clouds' on-demand range for May
# 2026 in mercatus-ai.com/blog/cloud-gpu-pricing. The other prices are assumptions.
GPUS = {
    "a100": Gpu(80e9, 2.0e12, 1.3, 0.5),
    "l40s": Gpu(48e9, 0.86e12, 1.1, 0.5, has_fabric=False),
    "h100": Gpu(80e9, 3.35e12, 3.0),
    "h200": Gpu(141e9, 4.8e12, 4.0),
    "b200": Gpu(192e9, 7.67e12, 6.5),
    "mi300x": Gpu(192e9, 5.3e12, 3.0),
}
SEARCHED_GPUS = ("a100", "l40s", "h100", "h200", "b200")
"""Those that kvtier's CUDA path serves."""


class Prices(NamedTuple):
    """In dollars: for an hour of a GPU, and for a GB of a tier for a month."""

    gpus: Mapping[str, float] = {}
    """In place of the catalog's."""
    host: float = 3.24
    """AWS Fargate's $0.004445 a GB-hour, as quoted by wring.co."""
    disk: float = 0.08
    s3: float = _DEFAULTS.s3_dollars_per_gb_month
    s3_put: float = _DEFAULTS.s3_dollars_per_put
    s3_get: float = _DEFAULTS.s3_dollars_per_get

    def gpu(self, name: str) -> float:
        return self.gpus.get(name, GPUS[name].dollars_per_hour)


class Server(NamedTuple):
    """The most that one holds."""

    gpus: int = 8
    memory_bytes: int = 1536 * _GIB
    """For the host tier. Of 2 TiB, this leaves the engines and the system a quarter."""
    drives: int = 8
    drive_bytes: int = DRIVE_BYTES
    drive_writes_per_day: float = DRIVE_WRITES_PER_DAY
    """The drives' rating."""

    def share_of(self, worker_gpus: int) -> float:
        """How much of a server a worker takes."""
        if worker_gpus > self.gpus:
            return math.ceil(worker_gpus / self.gpus)
        return 1 / (self.gpus // worker_gpus)

    def drives_in_all(self, workers: int, worker_gpus: int, worker_drives: float) -> int:
        """The workers of one server share its drives, but two servers can't share one."""
        if (share := self.share_of(worker_gpus)) > 1:
            return whole(workers * share) * whole(worker_drives / share)
        full, rest = divmod(workers, per_server := round(1 / share))
        return full * whole(per_server * worker_drives) + whole(rest * worker_drives)

    def memory_steps(self) -> list[int]:
        """The sizes that a host tier is offered in: 64, 96, 128, 192 GiB and so on."""
        steps = (size * _GIB << doublings for doublings in range(16) for size in (64, 96))
        return [*(size for size in steps if size < self.memory_bytes), self.memory_bytes]


class Storage(NamedTuple):
    """A worker's share of the tiers below its GPUs."""

    host_bytes: int = 0
    disk_bytes: int = 0
    drives: float = 0.0
    s3_bytes: int = 0


def whole(count: float) -> int:
    """Rounded up, but not for the error of a float, as in 3 x 1/3."""
    return math.ceil(count - 1e-9)
