"""Ends the copies before vLLM resets, updates, sleeps or exits, since no step may come to do it."""

import multiprocessing
import time
from typing import Any

from vllm import envs

from kvtier.engines.vllm.scheduler.hooks import WorkerRpc
from kvtier.engines.vllm.scheduler.scheduler import ConnectorScheduler
from kvtier.engines.vllm.settings import ConnectorSettings

# The last is all that the workers see of a pause, in which a trainer may write to shared weights.
_NO_UPDATES = ("sleep", "wake_up", "discard", "synchronize_device")


class Lifecycle:
    def __init__(
        self,
        vllm_config: Any,
        settings: ConnectorSettings,
        scheduler: ConnectorScheduler,
        workers: WorkerRpc,
    ) -> None:
        self._scheduler = scheduler
        self._workers = workers
        self._settings = settings
        # `vllm serve` gives the engine a process whatever the variable says.
        self._is_in_process = not (
            envs.VLLM_ENABLE_V1_MULTIPROCESSING
            or multiprocessing.current_process().name.startswith("EngineCore")
        )
        self._needs_no_reset = not vllm_config.cache_config.enable_prefix_caching

    def before_request(self) -> None:
        """With prefix caching off, a trainer in this process owes vLLM no call after a write."""
        is_exposed = self._is_in_process and self._needs_no_reset and self._workers.are_in_process
        if not self._scheduler.is_idle:
            return
        origins = self._scheduler.origins
        if is_exposed:
            origins.mark_weights_stale()
        # A call may have gone to some of the ranks alone, and all must read their weights or none.
        if self._workers.peers:
            origins.mark_adapters_stale()
            if any(self._workers.peers.gather("a request", origins.known(None, 0) is None)):
                origins.mark_weights_stale()

    def before_call(self, method: str) -> None:
        scheduler = self._scheduler
        if method == "reset_encoder_cache":
            scheduler.block_origins.forget_encoded()
            return
        scheduler.origins.mark_adapters_stale()
        if method in ("add_lora", "remove_lora"):
            return
        # Any function may unmap the KV, as `sleep` does.
        self._flush()
        scheduler.origins.mark_weights_stale(was_updated=method not in _NO_UPDATES)
        if method in ("sleep", "discard"):
            scheduler.forget_kv()

    def before_reset(self, engine_scheduler: Any, preempts: bool) -> None:
        """Gives back the blocks that vLLM would not hold without the connector."""
        scheduler = self._scheduler
        # A trainer in this process writes to the weights with no call, and then resets.
        scheduler.origins.mark_weights_stale()
        if engine_scheduler.running and not preempts:
            return
        self._flush()
        self._workers.synchronize()
        scheduler.drop_reserves()
        while engine_scheduler.deferred_frees:
            _, blocks = engine_scheduler.deferred_frees.popleft()
            engine_scheduler.kv_cache_manager.block_pool.free_blocks(reversed(blocks))
        # In vLLM's order, which is the same in the schedulers of all ranks.
        for request in engine_scheduler.requests.values():
            if request in scheduler.loading:
                scheduler.take_blocks(request)
                if request.status.name == "WAITING_FOR_REMOTE_KVS":
                    engine_scheduler.failed_recving_kv_req_ids.add(request.request_id)

    def after_step(self) -> None:
        """An engine in its caller's process takes no step once its last request has ended."""
        if self._is_in_process and self._scheduler.is_idle and self._scheduler.saves:
            self._flush(self._settings.lookup_timeout)

    def before_shutdown(self) -> None:
        self._workers.peers.leave()
        if self._scheduler.saves:
            self._flush(reply_seconds=2 * self._settings.timeout)

    def _flush(self, seconds: float | None = None, reply_seconds: float | None = None) -> None:
        """Without `seconds`, it ends when the last copy does, and each of those has a deadline."""
        scheduler, began_at = self._scheduler, time.monotonic()
        is_due = bool(scheduler.saves or scheduler.loading)
        while is_due:
            left = None if seconds is None else max(began_at + seconds - time.monotonic(), 0)
            running: set[int] = set()
            saves = scheduler.saves.take_ready()
            for numbers, worker_metadata in self._workers.call(
                "flush", saves, left, timeout=reply_seconds
            ):
                running |= numbers
                scheduler.origins.refresh(worker_metadata)
            scheduler.saves.complete_all_but(running)
            is_due = bool(scheduler.saves) and not running
