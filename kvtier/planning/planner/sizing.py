"""One kind of worker: the tiers that it could have, the load that it then serves, and the bill."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from kvtier.core.units import format_size
from kvtier.planning.planner.catalog import MONTH_HOURS, MONTH_SECONDS, Storage
from kvtier.planning.planner.inputs import PlanInputs
from kvtier.planning.planner.queueing import Goals, Queue, SteadyState
from kvtier.planning.planner.tiering import Tiering, TierShare
from kvtier.planning.planner.worker import WorkerModel

_S3_STEPS = [2**bits for bits in range(38, 53, 2)]
"""For a server: from 256 GiB to 4 PiB."""
_LARGE_RATE = 1e6

Choice = tuple[int, ...]
"""Of a size for the host tier, the disk and S3: each one's place among those on offer."""


class Unservable(Exception):
    """No number of such workers serves the workload. The message says why."""


class Bill(NamedTuple):
    """In dollars a month."""

    gpus: float
    host: float
    disk: float
    s3: float


class WorkerKind:
    def __init__(self, inputs: PlanInputs, worker: WorkerModel) -> None:
        self.inputs = inputs
        self.worker = worker
        longest = inputs.workload.session_at(99)
        if not (worker.memory_limit and worker.holds(longest)):
            raise Unservable(
                f"{worker.gpus} x {worker.gpu} leave {format_size(max(worker.kv_bytes, 0))} for "
                f"KV beside {format_size(worker.weight_bytes)} of weights, which is too "
                f"little for sessions of {longest:,} tokens. Try more --gpus-per-worker, a "
                "larger --gpu, a smaller --gpu-memory or --dtype fp8."
            )
        _, _, disk, s3 = inputs.tiers(worker, Storage())
        self.tiering = Tiering(worker, disk.link)
        self.rate = inputs.peak_rate or _LARGE_RATE
        """Without a peak, fleets are compared at one so large that no worker is rounded up."""
        server, share = inputs.server, inputs.server.share_of(worker.gpus)
        reach = s3.link.bytes_per_second * float(self.tiering.gaps.max(initial=0))
        offers = {
            "host": server.memory_steps(),
            "disk": [count * server.drive_bytes for count in range(1, server.drives + 1)],
            # Up to the first that holds all that can be written within the longest gap.
            "s3": [size for size in _S3_STEPS if size * share < 4 * reach] or _S3_STEPS[:1],
        }
        self._offers = [
            [inputs.sizes[name]]
            if name in inputs.sizes
            else [0, *(int(size * share) for size in sizes)]
            for name, sizes in offers.items()
        ]
        self.largest: Choice = tuple(len(sizes) - 1 for sizes in self._offers)

    def storage(self, choice: Choice) -> Storage:
        host, disk, s3 = (sizes[at] for sizes, at in zip(self._offers, choice, strict=True))
        if (disk or s3) and not host:
            # Every move passes through host memory. The second offer is the least above 0.
            host = self._offers[0][:2][-1]
        if "disk" in self.inputs.sizes:
            return Storage(host, disk, self.inputs.drives_for(disk), s3)
        return Storage(host, disk, disk / self.inputs.server.drive_bytes, s3)

    def queue(self, storage: Storage | None) -> Queue:
        """None is a worker without kvtier, which has the gpu tier's memory back."""
        if storage is None:
            worker, tiers = replace(self.worker, gpu_tier_bytes=0), []
        else:
            worker, tiers = self.worker, self.inputs.tiers(self.worker, storage)
        return Queue(worker, self.tiering, tiers, self.inputs.has_prefix_cache)

    def bill(self, storage: Storage, workers: int, rate: float) -> Bill:
        """Drives are bought whole. S3's requests are those of `rate` all month, each read once."""
        inputs, prices = self.inputs, self.inputs.prices
        s3 = workers * storage.s3_bytes / 1e9 * prices.s3
        if storage.s3_bytes:
            speed = inputs.tiers(self.worker, storage)[-1].write_bytes_per_second
            written = min(rate * self.tiering.written_bytes, workers * speed) * MONTH_SECONDS
            s3 += written * self.tiering.objects_per_byte * (prices.s3_put + prices.s3_get)
        drives = inputs.server.drives_in_all(workers, self.worker.gpus, storage.drives)
        return Bill(
            workers * self.worker.gpus * prices.gpu(self.worker.gpu) * MONTH_HOURS,
            workers * storage.host_bytes / 1e9 * prices.host,
            drives * inputs.server.drive_bytes / 1e9 * prices.disk,
            s3,
        )

    def sized(self, storage: Storage | None, goals: Goals) -> "Sizing | None":
        """None if no load meets the goals."""
        queue = self.queue(storage)
        most, limited_by = queue.most(goals)
        return Sizing(self, storage or Storage(), goals, queue, most, limited_by) if most else None


@dataclass(frozen=True)
class Sizing:
    """A worker and its tiers, at the highest load that meets the goals."""

    kind: WorkerKind
    storage: Storage
    goals: Goals
    queue: Queue
    most: SteadyState
    limited_by: str

    @property
    def inputs(self) -> PlanInputs:
        return self.kind.inputs

    @property
    def worker(self) -> WorkerModel:
        return self.kind.worker

    @property
    def tiering(self) -> Tiering:
        return self.kind.tiering

    @cached_property
    def tiers(self) -> list[TierShare]:
        return self.inputs.tiers(self.worker, self.storage)

    @property
    def workers(self) -> int:
        return math.ceil(self.kind.rate * self.inputs.redundancy / self.most.rate)

    @cached_property
    def dollars(self) -> float:
        return sum(self.kind.bill(self.storage, self.workers, self.kind.rate))

    @property
    def gpus_needed(self) -> int | None:
        return self.workers * self.worker.gpus if self.inputs.peak_rate else None

    def rate_without(self, name: str) -> float:
        """The most that a worker serves with only the other tiers."""
        others = [tier for tier in self.tiers if tier.name != name]
        queue = Queue(self.worker, self.tiering, others, self.inputs.has_prefix_cache)
        load, _ = queue.most(self.goals)
        return load.rate if load else 0.0
