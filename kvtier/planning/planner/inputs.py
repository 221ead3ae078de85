"""What a plan is asked for."""

import math
from dataclasses import dataclass, field

from kvtier.core.errors import InvalidArgument
from kvtier.planning.models.architecture import Architecture
from kvtier.planning.planner.queueing import Goals
from kvtier.planning.planner.retention import Prices
from kvtier.planning.planner.tiering import TierShare
from kvtier.planning.planner.worker import MEMORIES, WorkerModel
from kvtier.planning.planner.workload import Workload
from kvtier.planning.simulator.hardware import SHARED_TIERS, TIERS, default_write_budget
from kvtier.policy.costs.profiles import LINKS, Link

NODE_GPUS = 8
_GPU_COUNTS = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class PlanInputs:
    model: Architecture
    workload: Workload
    gpu: str = "h100"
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
    has_prefix_cache: bool = True
    sizes: dict[str, int] = field(default_factory=dict)
    """The gpu tier's for each GPU, and the others' for each worker. The plan picks the rest."""
    speeds: dict[str, int] = field(default_factory=dict)
    disk_write_bytes_per_day: float | None = None
    """For each worker. None is the daemon's default, and `math.inf` no budget."""
    prices: Prices = field(default_factory=Prices)

    def __post_init__(self) -> None:
        if self.gpu not in MEMORIES:
            raise InvalidArgument(f"--gpu {self.gpu!r} is not one of {', '.join(MEMORIES)}")

    def workers(self) -> list[WorkerModel]:
        """Those to choose from, smallest first."""
        if self.gpus_per_worker:
            return [self._worker(self.gpus_per_worker)]
        return [self._worker(gpus) for gpus in _GPU_COUNTS if self.model.can_split_state(gpus)]

    def tiers(self, worker: WorkerModel) -> list[TierShare]:
        """All four, with the sizes that are given."""
        tiers = []
        for name in TIERS:
            own = worker.gpus / self.model.copies_loaded(worker.gpus)
            buses = 1.0 if name in SHARED_TIERS else own
            buses *= MEMORIES[self.gpu].bus_share if name == "host" else 1
            speed = self.speeds.get(name, LINKS[name].bytes_per_second * buses)
            size_bytes = self.sizes.get(name, 0) * (worker.gpus if name == "gpu" else 1)
            budget = self.write_budget(size_bytes) / 86400 if name == "disk" else math.inf
            tiers.append(
                TierShare(name, Link(LINKS[name].latency_seconds, speed), size_bytes, 0, budget)
            )
        return tiers

    def write_budget(self, disk_bytes: float) -> float:
        """In bytes a day."""
        per_day = self.disk_write_bytes_per_day
        return default_write_budget(disk_bytes) if per_day is None else per_day

    def _worker(self, gpus: int) -> WorkerModel:
        return WorkerModel(
            self.model,
            self.workload,
            self.gpu,
            gpus,
            self.max_batch,
            self.sizes.get("gpu", 0),
            self.kv_memory_bytes,
            self.measured_prefill,
        )
