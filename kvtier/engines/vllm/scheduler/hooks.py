"""Shows the scheduler's side what vLLM tells no connector: updates, resets and the engine's end.

Every call that can change the weights reaches the workers through the executor's `collective_rpc`.
Every reset goes through the scheduler's `reset_prefix_cache`. So these two are wrapped, and in an
engine without the connector nothing is.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.core.sched.scheduler import Scheduler as EngineScheduler
from vllm.v1.executor.abstract import Executor

from kvtier import InvalidArgument
from kvtier.engines.vllm.log import log
from kvtier.engines.vllm.scheduler.peers import Peers

# These change neither weights nor KV. Any other call may, as may one that a later vLLM adds.
_HARMLESS = frozenset(
    [
        *("execute_model", "sample_tokens", "take_draft_token_ids", "execute_dummy_batch"),
        *("check_health", "profile", "shutdown", "reset_mm_cache"),
        *("list_loras", "pin_lora", "get_supported_tasks", "get_encoder_timing_stats"),
        *("get_model_inspection", "compute_weight_checksums", "supports_draft_weight_updates"),
        *("get_kv_connector_handshake_metadata", "release_late_interaction_query_cache"),
        *("flush_aux_output", "has_incomplete_weight_update", "set_kv_cache_reclaimable"),
        # These come while workers fail or move, and must not wait for them.
        *("handle_ft_command", "elastic_ep_execute"),
    ]
)


class EngineListener(Protocol):
    def before_call(self, method: str) -> None:
        """The workers are about to run `method`, which is empty for a function."""

    def before_reset(self, engine_scheduler: Any, preempts: bool) -> None: ...

    def before_shutdown(self) -> None: ...


class WorkerRpc:
    """Calls the connector's `Worker` in every rank, after all that vLLM has sent them."""

    def __init__(self, executor: Any, peers: Peers) -> None:
        self.peers = peers
        self._executor = executor
        self._rpc = executor.collective_rpc

    @property
    def are_asleep(self) -> bool:
        """Their weights and their KV may then be unmapped."""
        return bool(self._executor.is_sleeping)

    @property
    def are_in_process(self) -> bool:
        return hasattr(self._executor, "driver_worker")

    def call(self, method: str, *arguments: object, timeout: float | None = None) -> list[Any]:
        ours = self._rpc(_in_worker, timeout, (method, *arguments))
        return [result for results in self.peers.gather(method, ours) for result in results]

    def local_connector(self) -> Any:
        """That of the worker in this process."""
        (connector,) = _ours(get_kv_transfer_group())
        return connector

    def synchronize(self) -> None:
        self._rpc("synchronize_device")

    def notify(self, listener: EngineListener) -> None:
        executor, rpc, shutdown = self._executor, self._rpc, self._executor.shutdown

        def collective_rpc(method: Any, *arguments: Any, **options: Any) -> Any:
            name = method if isinstance(method, str) else ""
            if name not in _HARMLESS:
                listener.before_call(name)
            return rpc(method, *arguments, **options)

        def save_and_shut_down() -> None:
            try:
                listener.before_shutdown()
            except Exception as error:  # noqa: BLE001 - the workers may be dead already
                log.warning("kvtier's last saves were not finished: %r", error)
            shutdown()

        executor.collective_rpc, executor.shutdown = collective_rpc, save_and_shut_down


def _in_worker(worker: Any, method: str, *arguments: object) -> Any:
    (connector,) = _ours(get_kv_transfer_group())
    return connector.run_in_worker(method, worker, *arguments)


def _ours(connector: Any) -> list[Any]:
    return [one for one in _leaves(connector) if hasattr(one, "run_in_worker")]


def _leaves(connector: Any) -> list[Any]:
    """Those within a `MultiConnector`, or else the connector itself."""
    if not hasattr(connector, "sub_connectors"):
        return [connector]
    return [leaf for one in connector.sub_connectors for leaf in _leaves(one)]


@functools.cache
def install() -> None:
    """vLLM makes the connector before it calls either of these methods."""
    Executor.init_kv_output_aggregator = _binding(Executor.init_kv_output_aggregator)
    EngineScheduler.get_kv_connector = _watching(EngineScheduler.get_kv_connector)


def _binding(init_aggregator: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    @functools.wraps(init_aggregator)
    def wrapper(executor: Any, connector: Any) -> None:
        init_aggregator(executor, connector)
        if len(ours := _ours(connector)) > 1:
            raise InvalidArgument("the MultiConnector lists KvtierConnector twice; keep one")
        for one in ours:
            one.bind_executor(executor, has_others=len(_leaves(connector)) > 1)

    return wrapper


def _watching(get_connector: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(get_connector)
    def wrapper(scheduler: Any) -> Any:
        connector = get_connector(scheduler)
        if "reset_prefix_cache" not in vars(scheduler):
            for one in _ours(connector):
                # Under vLLM's default, a request would fail if its KV went before its load.
                scheduler.recompute_kv_load_failures = True
                one.bind_scheduler(scheduler)
                scheduler.reset_prefix_cache = functools.partial(
                    _reset, scheduler, scheduler.reset_prefix_cache, one
                )
        return connector

    return wrapper


def _reset(
    scheduler: Any,
    reset: Callable[[bool, bool], bool],
    connector: Any,
    reset_running_requests: bool = False,
    reset_connector: bool = False,
) -> bool:
    connector.lifecycle.before_reset(scheduler, reset_running_requests)
    # With a connector, vLLM keeps blocks until their step's output is read, and then can't reset.
    defers, scheduler.defer_block_free = scheduler.defer_block_free, False
    try:
        return reset(reset_running_requests, reset_connector)
    finally:
        scheduler.defer_block_free = defers
