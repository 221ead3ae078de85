"""What a plan is asked for."""

import math
from dataclasses import dataclass, field
from functools import cached_property

from kvtier.core.errors import InvalidArgument
from kvtier.planning.models.architecture import Architecture
from kvtier.planning.planner.catalog import GPUS, SEARCHED_GPUS, Prices, Server, Storage
from kvtier.planning.planner.queueing import Goals
from kvtier.planning.planner.tiering import TierShare
from kvtier.planning.planner.worker import Fitted, WorkerModel
from kvtier.planning.planner.workload import Workload
from kvtier.policy.costs.profiles import LINKS, Link

_GPU_COUNTS = (1, 2, 4, 8, 16, 32, 64)
_SMALL_GPU_BYTES = 40e9


@dataclass(frozen=True)
class PlanInputs:
    model: Architecture
    workload: Workload
    gpu_kinds: tuple[str, ...] = SEARCHED_GPUS
    goals: Goals = field(default_factory=Goals)
    rate: float | None = None
    users: float | None = None
    """This or `rate` takes the place of the workload's rate."""
    redundancy: float = 1.25
    gpus: int | None = None
    """A fleet to check, in place of the one that is needed."""
    gpus_per_worker: int | None = None
    max_batch: int = 256
    kv_memory_bytes: int | None = None
    measured_prefill: tuple[int, float] | None = None
    fitted: Fitted | None = None
    has_prefix_cache: bool = True
    sizes: dict[str, int] = field(default_factory=dict)
    """The gpu tier's for each GPU, and the others' for each worker. The plan picks the rest."""
    speeds: dict[str, int] = field(default_factory=dict)
    disk_write_bytes_per_day: float | None = None
    """For each worker. None is what its drives are rated for, and `math.inf` no budget."""
    prices: Prices = field(default_factory=Prices)
    server: Server = field(default_factory=Server)

    def __post_init__(self) -> None:
        for flag, names in (("--gpu", self.gpu_kinds), ("--gpu-price", self.prices.gpus)):
            for name in names:
                if name not in GPUS:
                    raise InvalidArgument(f"{flag} {name!r} is not one of {', '.join(GPUS)}")

    @cached_property
    def user_seconds(self) -> float:
        """For how long a request stands for a user.

        It does not depend on the fleet, or a slow one would seem to need fewer GPUs for the same
        users. A reply takes what the goals allow, but a goal of "don't care" must not slow it.
        """
        first, later = map(min, self.goals, Goals())
        return self.workload.user_seconds(first + later * float(self.workload.output_tokens.mean()))

    @property
    def peak_rate(self) -> float | None:
        """Requests a second, to all workers."""
        return self.users / self.user_seconds if self.users else self.rate or self.workload.rate

    def workers(self, gpu: str) -> list[WorkerModel]:
        """Those to choose from, smallest first. The counts depend on no GPU, goal or load."""
        if self.gpus_per_worker:
            return [self._worker(gpu, self.gpus_per_worker)]
        needed = self.model.weight_bytes + self.model.session_bytes(self.workload.session_at(99))
        return [
            self._worker(gpu, gpus)
            for gpus in _GPU_COUNTS
            if self.model.can_split_state(gpus)
            and (gpus <= self.server.gpus or gpus / 2 * _SMALL_GPU_BYTES < needed)
        ]

    def drives_for(self, disk_bytes: int) -> float:
        """A disk tier of a given size has a drive to itself, or fills several."""
        return max(disk_bytes / self.server.drive_bytes, 1.0) if disk_bytes else 0.0

    def tiers(self, worker: WorkerModel, storage: Storage) -> list[TierShare]:
        """All four, from fast to slow. Those that are off have no size."""
        buses = worker.gpus / self.model.copies_loaded(worker.gpus)
        budget = self.disk_write_bytes_per_day
        if budget is None:
            budget = storage.drives * self.server.drive_bytes * self.server.drive_writes_per_day

        def tier(name: str, links: float, size_bytes: int, per_day: float = math.inf) -> TierShare:
            speed = self.speeds.get(name, LINKS[name].bytes_per_second * links)
            link = Link(LINKS[name].latency_seconds, speed)
            return TierShare(name, link, size_bytes, min(per_day / 86400, speed))

        return [
            tier("gpu", buses, worker.gpu_tier_bytes * worker.gpus),
            tier("host", buses * GPUS[worker.gpu].bus_share, storage.host_bytes),
            tier("disk", storage.drives or 1, storage.disk_bytes, budget),
            tier("s3", 1, storage.s3_bytes),
        ]

    def _worker(self, gpu: str, gpus: int) -> WorkerModel:
        return WorkerModel(
            self.model,
            self.workload,
            gpu,
            gpus,
            self.max_batch,
            self.sizes.get("gpu", 0),
            self.kv_memory_bytes,
            self.measured_prefill,
            self.fitted,
            self.server.gpus,
            self.workload.shared_tokens * self.has_prefix_cache,
        )
