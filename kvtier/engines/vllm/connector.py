"""vLLM's interface, handed on to the scheduler's side or to a worker's."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)

from kvtier.engines.vllm.events.start import start_events
from kvtier.engines.vllm.geometry import measure
from kvtier.engines.vllm.messages import StepMetadata, Tables, WorkerMetadata
from kvtier.engines.vllm.scheduler import hooks, pauses
from kvtier.engines.vllm.scheduler.lifecycle import Lifecycle
from kvtier.engines.vllm.scheduler.peers import Peers, has_peers
from kvtier.engines.vllm.scheduler.scheduler import ConnectorScheduler
from kvtier.engines.vllm.settings import read_settings
from kvtier.engines.vllm.worker.shards import describe
from kvtier.engines.vllm.worker.transfers import LoadResult
from kvtier.engines.vllm.worker.worker import ConnectorWorker

_Finished = tuple[bool, dict[str, Any] | None]


class KvtierConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    """vLLM makes one in its scheduler and one in each worker, and calls all of the methods."""

    lifecycle: Lifecycle
    _scheduler: ConnectorScheduler
    _worker: ConnectorWorker

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer = vllm_config.kv_transfer_config
        self._settings = read_settings(transfer.kv_connector_extra_config)
        self._geometry = measure(vllm_config, kv_cache_config)
        self._metadata: StepMetadata | None = None
        self._failed_blocks: set[int] = set()
        # Then a worker's results go to all schedulers first, and come back once all ranks agree.
        self._has_peers = has_peers(vllm_config)
        self._ended_loads: list[LoadResult] = []
        if role == KVConnectorRole.SCHEDULER:
            hooks.install()

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def shutdown(self) -> None:
        for name in ("_scheduler", "_worker"):
            if (side := getattr(self, name, None)) is not None:
                side.close()

    # In the scheduler.

    def bind_executor(self, executor: Any, *, has_others: bool) -> None:
        """It comes before any request. vLLM's own handshake would leave some workers out."""
        config, settings, manager = self._vllm_config, self._settings, self._kv_cache_manager
        workers = hooks.WorkerRpc(executor, Peers(config))
        self._scheduler = ConnectorScheduler(
            config, settings, self._geometry, manager, workers, has_others=has_others
        )
        self.lifecycle = Lifecycle(config, settings, self._scheduler, workers)
        workers.notify(self.lifecycle)

    def bind_scheduler(self, engine_scheduler: Any) -> None:
        config, settings = self._vllm_config, self._settings
        start_events(config, settings, self._geometry, self._scheduler, engine_scheduler)
        # vLLM goes by a MultiConnector's role, which on a prefiller may say that nothing loads.
        if config.max_concurrent_batches > 1 and config.kv_transfer_config.is_kv_consumer:
            engine_scheduler.defer_block_free = True
        if (state := self._geometry.state) is not None:
            pauses.install(
                engine_scheduler,
                state.block_tokens,
                pauses.misread_length(self._vllm_config, self._geometry),
                lambda request: self._scheduler.pauses_of(request),
            )

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Mapping[Any, Any]) -> None:
        """It can only be another connector's."""

    def on_new_request(self, request: Any) -> None:
        self.lifecycle.before_request()
        self._scheduler.add(request)

    def may_load_async(self, request: Any) -> bool:
        """So that `max_num_inflight_kv_loads` lets a load start while the batch is full."""
        return self._scheduler.may_load(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> StepMetadata:
        return self._scheduler.build_metadata(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        if (worker_metadata := connector_output.kv_connector_worker_meta) is not None:
            self._scheduler.update(worker_metadata)
        self.lifecycle.after_step()

    def request_finished(self, request: Any, block_ids: list[int]) -> _Finished:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(self, request: Any, block_ids: Tables) -> _Finished:
        """vLLM may free the blocks at once, since a save holds its own references."""
        parameters = self._scheduler.response(request)
        self._scheduler.finished(request)
        return False, parameters or None

    def has_pending_block_frees(self) -> bool:
        """A preemption would not free what a save holds, and vLLM would preempt on and on."""
        return self._scheduler.saves.will_free_blocks()

    def has_pending_push_work(self) -> bool:
        return bool(self._scheduler.saves)

    def reset_cache(self) -> bool:
        """KV is named by its weights, so none is stale, and other engines may still want it."""
        self._scheduler.origins.mark_weights_stale()
        return True

    # In a worker.

    def register_kv_caches(self, kv_caches: Mapping[str, Any]) -> None:
        config, pool, geometry = self._vllm_config, self._kv_cache_config, self._geometry
        shards = describe(config, pool, geometry, kv_caches, self._settings.revision)
        self._worker = ConnectorWorker(config, self._settings, geometry, shards)

    def run_in_worker(self, method: str, engine_worker: Any, *arguments: object) -> Any:
        """What `hooks.WorkerRpc.call` arrives at, between two steps."""
        self._end_last_step()
        return getattr(self._worker, method)(engine_worker, *arguments)

    def _end_last_step(self) -> None:
        """With drafts, vLLM leaves wait_for_save to the sampler, which only the last stage has."""
        metadata, self._metadata = self._metadata, None
        if metadata is not None:
            self._worker.after_forward(dataclasses.replace(metadata, prefills=[]), has_failed=False)

    def handle_preemptions(self, kv_connector_metadata: StepMetadata) -> None:
        """The only hook that comes before vLLM writes to the blocks of a step."""
        self._end_last_step()

    def bind_connector_metadata(self, connector_metadata: StepMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._end_last_step()
        self._metadata, ended_loads = connector_metadata, connector_metadata.ended_loads
        self._ended_loads += [LoadResult(it, [], has_failed) for it, has_failed in ended_loads]
        self._worker.before_forward(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """vLLM calls this after the pass, which would cost each load a step."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its load is whole."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """No hook runs inside the pass, so it can be one CUDA graph."""

    def wait_for_save(self) -> None:
        metadata, self._metadata = self._metadata, None
        # vLLM comes here also while a failed pass unwinds, which has left its blocks half written.
        if metadata is not None:
            self._worker.after_forward(metadata, has_failed=sys.exception() is not None)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = KVConnectorTransferResults()
        loaded = self._ended_loads if self._has_peers else self._worker.take_loaded()
        self._ended_loads = []
        for request, failed_blocks, has_failed in loaded:
            results.finished_recving.add(request)
            self._failed_blocks.update(failed_blocks)
            if has_failed:
                results.failed_recving.add(request)
        return results

    def get_block_ids_with_load_errors(self) -> set[int]:
        failed, self._failed_blocks = self._failed_blocks, set()
        return failed

    def build_connector_worker_meta(self) -> WorkerMetadata | None:
        return None if self._has_peers else self._worker.take_metadata()

    def take_results(self) -> tuple[list[LoadResult], WorkerMetadata | None]:
        """For the scheduler in this process, which shares them with its peers."""
        return self._worker.take_loaded(), self._worker.take_metadata()
