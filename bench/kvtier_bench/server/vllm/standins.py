"""The names and the configuration that the connector takes from vLLM, which need not be there."""

import enum
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType
from types import SimpleNamespace as Fields
from typing import Any

from kvtier_bench.server.sizes import Sizes

BLOCK_TOKENS = 16
Role = enum.Enum("Role", ["SCHEDULER", "WORKER"])
# So that a loaded machine turns no hit into a miss.
_PATIENCE_SECONDS = 60


class Executor:
    is_sleeping = False

    def init_kv_output_aggregator(self, connector: Any) -> None:
        """The connector wraps this."""


class Scheduler:
    connector: Any

    def get_kv_connector(self) -> Any:
        """The connector wraps this."""
        return self.connector


@dataclass
class _Connector:
    _vllm_config: Any
    _role: Role
    _kv_cache_config: Any

    def bind_kv_cache_manager(self, manager: Any) -> None:
        self._kv_cache_manager = manager

    def bind_connector_metadata(self, metadata: Any) -> None:
        self._connector_metadata = metadata


@dataclass
class _TransferResults:
    finished_sending: set[str] = field(default_factory=set)
    finished_recving: set[str] = field(default_factory=set)
    failed_recving: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class FullAttentionSpec:
    block_size: int = BLOCK_TOKENS
    prefix_cacheable: bool = True
    dcp_sharded: bool = True


def layer_names(sizes: Sizes) -> list[str]:
    return [f"layers.{number}" for number in range(sizes.spec.layers)]


def pool_blocks(sizes: Sizes) -> int:
    """Room for each conversation's request, and for the save of its last one."""
    return 1 + 2 * sizes.conversations * (sizes.last_tokens // BLOCK_TOKENS + 1)


def make_connector(address: str, sizes: Sizes, role: Role, rank: int, ranks: int) -> Any:
    """Once in a process, for which it replaces vLLM."""
    markers = ("Metadata", "WorkerMetadata")
    modules: dict[str, dict[str, Any]] = {
        "": {
            "__version__": "0.32.0",
            "envs": Fields(VLLM_ENABLE_V1_MULTIPROCESSING=True, VLLM_BATCH_INVARIANT=False),
        },
        ".distributed.kv_transfer": {"get_kv_transfer_group": lambda: connector},
        ".distributed.kv_transfer.kv_connector.v1.base": {
            "KVConnectorBase_V1": _Connector,
            "KVConnectorRole": Role,
            "KVConnectorTransferResults": _TransferResults,
        }
        | {it: type(it, (), {}) for it in ("SupportsHMA", *(f"KVConnector{m}" for m in markers))},
        ".distributed.parallel_state": {
            "get_tp_group": lambda: Fields(rank_in_group=rank, world_size=ranks),
            "get_pp_group": lambda: Fields(rank_in_group=0, world_size=1),
            "get_pcp_group": lambda: Fields(rank_in_group=0, world_size=1),
            "get_dp_group": lambda: Fields(rank_in_group=0, world_size=1),
        },
        ".model_executor.offloader": {"get_offloader": Fields},
        ".v1.core.sched.scheduler": {"Scheduler": Scheduler},
        ".v1.executor.abstract": {"Executor": Executor},
    }
    for name, contents in modules.items():
        module = sys.modules[f"vllm{name}"] = ModuleType(f"vllm{name}")
        vars(module).update(contents)
    group = Fields(
        kv_cache_spec=FullAttentionSpec(),
        layer_names=layer_names(sizes),
        enable_kv_transfer=True,
        host_resident=False,
    )
    pool = Fields(
        kv_cache_groups=[group],
        num_blocks=pool_blocks(sizes),
        kv_tp_replicas=1,
        kv_cache_layout="LBHNC",
    )
    connector: Any = import_module("kvtier.engines.vllm.connector").KvtierConnector(
        _config(address, sizes, ranks), role, pool
    )
    return connector


def _config(address: str, sizes: Sizes, ranks: int) -> Fields:
    name = sizes.spec.name
    layer = Fields(get_attn_backend=lambda: Fields(get_name=lambda: "NONE"))
    settings = {"address": address, "timeout": _PATIENCE_SECONDS}
    return Fields(
        model_config=Fields(
            **dict.fromkeys(("model", "tokenizer"), f"bench/{name}"),
            **dict.fromkeys(("quantization", "multimodal_config")),
            served_model_name=name,
            hf_config=Fields(to_dict=dict),
            dtype=sizes.spec.dtype,
            disable_sliding_window=False,
            model_impl="auto",
            skip_tokenizer_init=True,
        ),
        cache_config=Fields(
            cache_dtype="auto",
            enable_prefix_caching=False,
            kv_cache_size_tokens=pool_blocks(sizes) * BLOCK_TOKENS,
        ),
        parallel_config=Fields(
            **{f"{kind}_parallel_size": 1 for kind in ("pipeline", "data")},
            **{f"{kind}_context_parallel_size": 1 for kind in ("decode", "prefill")},
            tensor_parallel_size=ranks,
            distributed_executor_backend="mp",
        ),
        kv_transfer_config=Fields(
            kv_connector_extra_config=settings | {"lookup_timeout": _PATIENCE_SECONDS},
            is_kv_producer=True,
            is_kv_consumer=True,
        ),
        scheduler_config=Fields(max_num_seqs=sizes.conversations),
        compilation_config=Fields(static_forward_context=defaultdict(lambda: layer)),
        attention_config=Fields(indexer_kv_dtype="auto", use_non_causal=False),
        aux_output_config=Fields(enabled=False),
        num_prefill_lookahead_tokens=0,
        lora_config=None,
        speculative_config=None,
        kv_events_config=None,
    )
