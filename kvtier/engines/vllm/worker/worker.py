"""A worker's side: it copies KV on threads of its own, beside the forward pass."""

import functools
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import torch

from kvtier import Cache, InvalidArgument, Overloaded, SessionNotFound, Unavailable
from kvtier.client.arguments import SaveOptions
from kvtier.client.connectors.serving import save_interim
from kvtier.client.connectors.startup import try_copy
from kvtier.engines.vllm.daemon import DaemonClient
from kvtier.engines.vllm.geometry import KvCacheGeometry
from kvtier.engines.vllm.log import warn_rarely
from kvtier.engines.vllm.messages import (
    AdapterName,
    BlockTransfer,
    HandshakeMetadata,
    LoadJob,
    SaveJob,
    StepMetadata,
    WorkerMetadata,
)
from kvtier.engines.vllm.settings import ConnectorSettings
from kvtier.engines.vllm.worker.adapters import AdapterTracker
from kvtier.engines.vllm.worker.shards import Shard
from kvtier.engines.vllm.worker.timing import Timer, TimingEvent, TimingReport
from kvtier.engines.vllm.worker.weights import WeightsHasher

_LOAD_THREADS = 4
_SAVE_THREADS = 2


class LoadResult(NamedTuple):
    request: str
    failed_blocks: list[int]
    """Where vLLM can keep the head of a short load."""
    has_failed: bool
    """Where it can't, and must start over."""


class ConnectorWorker:
    """The scheduler bounds its queues: each load holds blocks, and it counts the saves."""

    def __init__(
        self,
        vllm_config: Any,
        settings: ConnectorSettings,
        geometry: KvCacheGeometry,
        shards: list[Shard],
        *,
        is_writer: bool,
    ) -> None:
        self._timeout_seconds = settings.timeout
        self._geometry = geometry
        self._shards = shards
        self._stages = vllm_config.parallel_config.pipeline_parallel_size
        self._is_writer = is_writer and bool(shards)
        self._has_adapters = vllm_config.lora_config is not None
        self._weights = WeightsHasher(vllm_config)
        self._adapters: AdapterTracker | None = None
        self._daemon = DaemonClient(settings, [shard.spec for shard in shards], copies=True)
        self._gpu = None
        for shard, cache in zip(shards, self._daemon.first_caches, strict=True):
            _check_copies(shard, cache)
            self._gpu = shard.layers[0].device if shard.layers[0].is_cuda else None
        # A new thread is on GPU 0, where its first wait for an event would make a context.
        start = None if self._gpu is None else functools.partial(torch.cuda.set_device, self._gpu)
        # Apart, so that a load never queues behind saves.
        self._loading = ThreadPoolExecutor(_LOAD_THREADS, "kvtier-load", start)
        self._saving = ThreadPoolExecutor(_SAVE_THREADS, "kvtier-store", start)
        self._jobs: dict[Future[None], int | None] = {}
        """The loads and saves under way, with each save's number."""
        self._loaded: deque[LoadResult] = deque()
        self._saved: deque[int] = deque()
        self._timer = Timer(self._gpu)
        self._reporting: Future[None] | None = None

    @property
    def shards(self) -> HandshakeMetadata:
        return HandshakeMetadata({shard.part: shard.spec for shard in self._shards})

    # Between steps, through `hooks.Workers.call`.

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
        numbers = {self._jobs.get(job) for job in running}
        return {number for number in numbers if number is not None}, self._adapter_changes()

    # In each step.

    def before_forward(self, metadata: StepMetadata) -> None:
        """Loads fill blocks that this pass does not use, so they can end with it."""
        if metadata.loads:
            mark, give_up_at = TimingEvent(self._gpu), time.monotonic() + self._timeout_seconds
            for load in metadata.loads:
                self._follow(self._loading.submit(self._load, load, mark, give_up_at), None)
        self._timer.begin(metadata)

    def after_forward(self, metadata: StepMetadata, *, has_failed: bool) -> None:
        report = self._timer.end(metadata)
        if has_failed:
            self._saved += [save.number for save in metadata.saves]
            return
        self._start_saves(metadata.saves)
        is_free = self._reporting is None or self._reporting.done()
        if report and is_free and metadata.weights and self._is_writer and self._daemon.is_up:
            self._reporting = self._saving.submit(self._report, report, metadata.weights)

    def _start_saves(self, saves: list[SaveJob]) -> None:
        if not (saves and self._is_writer and self._daemon.is_up):
            self._saved += [save.number for save in saves]
            return
        mark, give_up_at = TimingEvent(self._gpu), time.monotonic() + self._timeout_seconds
        for save in saves:
            if save.is_empty:
                self._saved.append(save.number)
                continue
            try:
                self._follow(self._saving.submit(self._save, save, mark, give_up_at), save.number)
            except RuntimeError:  # Python has begun to exit, and its pools take no more work.
                self._save(save, mark, give_up_at)

    def _follow(self, job: Future[None], number: int | None) -> None:
        self._jobs[job] = number
        job.add_done_callback(self._jobs.pop)

    def take_loaded(self) -> list[LoadResult]:
        return [self._loaded.popleft() for _ in range(len(self._loaded))]

    def take_metadata(self) -> WorkerMetadata | None:
        if not self._saved and self._adapters is None:
            return None
        worker_metadata = self._adapter_changes()
        worker_metadata.saves.update(self._saved.popleft() for _ in range(len(self._saved)))
        return worker_metadata

    def _adapter_changes(self) -> WorkerMetadata:
        worker_metadata = WorkerMetadata()
        if self._adapters is not None:
            self._adapters.report(worker_metadata)
        return worker_metadata

    # On the threads.

    def _load(self, load: LoadJob, mark: TimingEvent, give_up_at: float) -> None:
        transfer = load.transfer
        ready = min(transfer.starts)
        with self._daemon.trying("a load"):
            mark.wait()
            job = functools.partial(self._restore, transfer, give_up_at)
            ready = self._daemon.run(transfer.sequence.weights, job)
        if self._geometry.has_one_table:
            block = self._geometry.block_tokens
            missing = transfer.tables[0][ready // block : transfer.end // block]
            self._loaded.append(LoadResult(load.request, missing, has_failed=False))
        else:
            self._loaded.append(LoadResult(load.request, [], has_failed=ready < transfer.end))

    def _restore(self, transfer: BlockTransfer, give_up_at: float, caches: list[Cache]) -> int:
        """How many leading tokens are ready in every part."""
        (session, tokens, media, _), tables, starts, end = transfer
        for shard, cache in zip(self._shards, caches, strict=True):
            if (start := starts[shard.part]) >= end:
                continue
            if (left_seconds := give_up_at - time.monotonic()) <= 0:
                return start
            into = shard.paged(tables, start, end)
            got = cache.restore(
                session, into, tokens, start=start, media=media, timeout=left_seconds
            )
            if got.ready < end:
                return got.ready
        return end

    def _save(self, save: SaveJob, mark: TimingEvent, give_up_at: float) -> None:
        with self._daemon.trying("a save"):
            mark.wait()
            if self._daemon.is_up:
                job = functools.partial(self._store, save, give_up_at)
                self._daemon.run(save.transfer.sequence.weights, job)
        self._saved.append(save.number)

    def _store(self, save: SaveJob, give_up_at: float, caches: list[Cache]) -> None:
        session = save.transfer.sequence.session
        for shard, cache in zip(self._shards, caches, strict=True):
            try:
                self._store_shard(save, session, shard, cache, give_up_at)
            except SessionNotFound:  # It was deleted during this turn, of which nothing may stay.
                return
            except Overloaded as error:
                if session is None:
                    raise
                warn_rarely("kvtier keeps the KV of a session without its history: %s", error)
                self._store_shard(save, None, shard, cache, give_up_at)

    def _store_shard(
        self, save: SaveJob, session: str | None, shard: Shard, cache: Cache, give_up_at: float
    ) -> None:
        (_, tokens, media, _), tables, starts, end = save.transfer
        if (left_seconds := give_up_at - time.monotonic()) <= 0:
            warn_rarely("kvtier drops saves that have queued for %g s", self._timeout_seconds)
            return
        start = starts[shard.part]
        kv = shard.paged(tables, start, end) if start < end else None
        # The engine's blocks must not wait for S3, and each request brings its history anyway.
        options = SaveOptions(media=media, timeout=left_seconds, wait_for_s3=False)
        if session is not None:
            options.update({"replace": True, "began_at": save.began_at})
        elif kv is None:
            return
        if save.stop is None:
            save_interim(cache, session, tokens, kv, **options)
        else:
            options.update({"stop": save.stop, "output_tokens": save.output_tokens})
            cache.save(session, tokens, kv, **options)

    def _report(self, report: TimingReport, weights: str) -> None:
        with self._daemon.trying("a report"):
            timings = report.timings(self._stages)
            for cache in self._daemon.caches(weights):
                cache.report(prefills=timings, busy=report.busy)

    def close(self) -> None:
        """Waits for the saves, each of which has a deadline."""
        self._loading.shutdown(cancel_futures=True)
        self._saving.shutdown()
        self._daemon.close()


def _check_copies(shard: Shard, cache: Cache) -> None:
    """Or an engine that can't copy would start, and then never store anything."""
    tables = tuple([number] for number in range(max(shard.table_numbers) + 1))
    try:
        try_copy(cache, shard.paged(tables, 0, shard.spec.block_tokens))
    except Unavailable as error:
        raise InvalidArgument(
            f"kvtier can't copy this engine's KV: {error}; install the CuPy and the NVRTC of "
            "torch's CUDA version, as kvtier[cuda12] or kvtier[cuda13] does"
        ) from error
