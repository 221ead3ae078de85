"""A worker's side: it copies KV on threads of its own, beside the forward pass."""

import contextlib
import functools
import platform
import secrets
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch

from kvtier import Cache, Error, InvalidArgument, Paged, Unavailable
from kvtier.client.connectors.ranks import Snapshot
from kvtier.client.connectors.startup import gpu_tier_bytes, numa_node, try_copy
from kvtier.engines.vllm.daemon import DaemonClient
from kvtier.engines.vllm.geometry import KvCacheGeometry
from kvtier.engines.vllm.messages import (
    AdapterName,
    Assignment,
    HandshakeMetadata,
    SaveJob,
    StepMetadata,
    WorkerMetadata,
)
from kvtier.engines.vllm.settings import ConnectorSettings
from kvtier.engines.vllm.worker.adapters import AdapterTracker
from kvtier.engines.vllm.worker.shards import Shard
from kvtier.engines.vllm.worker.state import StateShard
from kvtier.engines.vllm.worker.timing import Timer, TimingEvent, TimingReport
from kvtier.engines.vllm.worker.transfers import LoadResult, Transfers
from kvtier.engines.vllm.worker.weights import WeightsHasher

_LOAD_THREADS = 4
_SAVE_THREADS = 2
# An idle engine would poll its saves with a step each millisecond. An arrival may wait this long.
_IDLE_STEP_SECONDS = 0.005


class ConnectorWorker:
    """The scheduler bounds its queues: each load holds blocks, and it counts the saves."""

    _transfers: Transfers
    _is_writer: bool

    def __init__(
        self,
        vllm_config: Any,
        settings: ConnectorSettings,
        geometry: KvCacheGeometry,
        shards: list[Shard | StateShard],
    ) -> None:
        self._timeout_seconds = settings.timeout
        self._geometry = geometry
        self._shards = shards
        self._state = next((shard for shard in shards if isinstance(shard, StateShard)), None)
        self._failed_at = 0.0
        """When a pass last failed, in Unix time."""
        self._stages = vllm_config.parallel_config.pipeline_parallel_size
        self._number = secrets.randbits(64)
        self._has_adapters = vllm_config.lora_config is not None
        self._weights = WeightsHasher(vllm_config)
        self._adapters: AdapterTracker | None = None
        self._daemon = DaemonClient(settings, copies=True)
        self._gpu = self._numa_node = None
        for shard in shards:
            self._numa_node = _check_copies(shard, self._daemon.cache(shard.spec))
            self._gpu = shard.layers[0].device if shard.layers[0].is_cuda else None
        # A new thread is on GPU 0, where its first wait for an event would make a context.
        start = None if self._gpu is None else functools.partial(torch.cuda.set_device, self._gpu)
        # Apart, so that a load never queues behind saves.
        self._loading = ThreadPoolExecutor(_LOAD_THREADS, "kvtier-load", start)
        self._saving = ThreadPoolExecutor(_SAVE_THREADS, "kvtier-store", start)
        self._jobs: dict[Future[None], list[int]] = {}
        """The steps' loads and saves that are under way, with the saves' numbers."""
        self._loaded: deque[LoadResult] = deque()
        self._saved: deque[int] = deque()
        self._timer = Timer(self._gpu)
        self._reporting: Future[None] | None = None

    def handshake(self, _: Any) -> HandshakeMetadata:
        tier_bytes = 0
        if self._gpu is not None:
            with contextlib.suppress(Error):
                tier_bytes = gpu_tier_bytes(self._daemon.client)
        specs, reached = {shard.part: shard.spec for shard in self._shards}, self._daemon.identify()
        return HandshakeMetadata(
            self._number, specs, platform.node(), self._numa_node, tier_bytes > 0, reached
        )

    # Between steps, through `hooks.Workers.call`.

    def take_assignment(self, _: Any, assignments: dict[int, Assignment]) -> None:
        """It comes once, before the first step."""
        assignment = assignments[self._number]
        self._is_writer = assignment.is_writer
        self._transfers = Transfers(
            self._daemon, self._geometry, self._shards, assignment, self._loaded, self._saved
        )

    def name_weights(self, engine_worker: Any, was_updated: bool) -> str | None:
        """The first call comes before vLLM loads any adapter."""
        if self._has_adapters and self._adapters is None:
            self._adapters = AdapterTracker(engine_worker.model_runner.lora_manager)
        return self._weights.name(engine_worker, was_updated)

    def name_adapter(self, _: Any, request: Any) -> tuple[AdapterName | None, WorkerMetadata]:
        name = self._adapters.name(request) if self._adapters else None
        return name, self._adapter_changes()

    def flush(
        self, _: Any, saves: list[SaveJob], seconds: float | None
    ) -> tuple[set[int], WorkerMetadata]:
        """Starts `saves` and waits for all copies. Gives the saves that outlast `seconds`."""
        self._start_saves(saves)
        running = wait(self._jobs.copy(), seconds).not_done
        # The scheduler may hand a short load's blocks on before it hears of them by id.
        self._loaded += [
            LoadResult(request, [], has_failed or bool(failed_blocks))
            for request, failed_blocks, has_failed in self.take_loaded()
        ]
        numbers = {number for job in running for number in self._jobs.get(job, ())}
        return numbers, self._adapter_changes()

    # In each step.

    def before_forward(self, metadata: StepMetadata) -> None:
        """Loads fill blocks that this pass does not use, so they can end with it."""
        if metadata.loads:
            mark, give_up_at = TimingEvent(self._gpu), time.monotonic() + self._timeout_seconds
            load = self._transfers.load
            self._follow(self._loading.submit(load, metadata.loads, mark, give_up_at), [])
        self._timer.begin(metadata)

    def after_forward(self, metadata: StepMetadata, *, has_failed: bool) -> None:
        report = self._timer.end(metadata)
        if has_failed:
            self._failed_at = time.time()
            self._saved += [save.number for save in metadata.saves]
            return
        if metadata.copies and self._state is not None:
            self._state.copy(metadata.copies)
        self._start_saves(metadata.saves)
        if metadata.is_idle and self._jobs:
            wait(self._jobs.copy(), _IDLE_STEP_SECONDS)
        is_free = self._reporting is None or self._reporting.done()
        if report and is_free and metadata.weights and self._is_writer and self._daemon.is_up:
            self._reporting = self._saving.submit(self._report, report, metadata.weights)

    def _start_saves(self, saves: list[SaveJob]) -> None:
        is_writing = self._is_writer and self._daemon.is_up

        def is_due(save: SaveJob) -> bool:
            # A save that has queued since before a failed pass may cover what that left undone.
            return is_writing and not save.is_empty and save.began_at > self._failed_at

        self._saved += [save.number for save in saves if not is_due(save)]
        if not (saves := list(filter(is_due, saves))):
            return
        mark, give_up_at = TimingEvent(self._gpu), time.monotonic() + self._timeout_seconds
        try:
            job = self._saving.submit(self._transfers.save, saves, mark, give_up_at)
        except RuntimeError:  # Python has begun to exit, and its pools take no more work.
            self._transfers.save(saves, mark, give_up_at)
        else:
            self._follow(job, [save.number for save in saves])

    def _follow(self, job: Future[None], saves: list[int]) -> None:
        self._jobs[job] = saves
        job.add_done_callback(self._jobs.pop)

    def take_loaded(self) -> list[LoadResult]:
        return [self._loaded.popleft() for _ in range(len(self._loaded))]

    def take_metadata(self) -> WorkerMetadata | None:
        tiers = self._transfers.load_tiers
        if not (self._saved or tiers) and self._adapters is None:
            return None
        worker_metadata = self._adapter_changes()
        worker_metadata.load_tiers += [tiers.popleft() for _ in range(len(tiers))]
        worker_metadata.saves.update(self._saved.popleft() for _ in range(len(self._saved)))
        return worker_metadata

    def _adapter_changes(self) -> WorkerMetadata:
        worker_metadata = WorkerMetadata()
        if self._adapters is not None:
            self._adapters.report(worker_metadata)
        return worker_metadata

    # On the threads.

    def _report(self, report: TimingReport, weights: str) -> None:
        with self._daemon.trying("a report"):
            timings = report.timings(self._stages)
            for cache in self._transfers.caches.of(weights):
                cache.report(prefills=timings, busy=report.busy)

    def close(self) -> None:
        """Waits for the saves, each of which has a deadline."""
        self._loading.shutdown(cancel_futures=True)
        self._saving.shutdown()
        self._daemon.close()


def _check_copies(shard: Shard | StateShard, cache: Cache) -> int | None:
    """Or an engine that can't copy would start, and never store anything. Gives its NUMA node."""
    kv: Paged | Snapshot
    if isinstance(shard, StateShard):
        kv = shard.snapshot(1, {group: group for group in shard.pools})
    else:
        kv = shard.any_span()
    try:
        try_copy(cache, kv)
    except Unavailable as error:
        raise InvalidArgument(
            f"kvtier can't copy this engine's KV: {error}; install the CuPy and the NVRTC of "
            "torch's CUDA version, as kvtier[cuda12] or kvtier[cuda13] does"
        ) from error
    return numa_node(cache, kv)
