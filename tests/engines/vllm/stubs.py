"""Imports the connector with no vLLM, on stand-ins for the few names that it takes from there."""

import enum
import sys
from dataclasses import dataclass, field
from types import ModuleType, SimpleNamespace

Role = enum.Enum("Role", ["SCHEDULER", "WORKER"])
tensor_group = SimpleNamespace(rank_in_group=0, world_size=1)
prefill_group = SimpleNamespace(rank_in_group=0, world_size=1)
pipeline = SimpleNamespace(rank_in_group=0, world_size=1)


class _Base:
    def __init__(self, vllm_config, role, kv_cache_config):
        self._vllm_config, self._kv_cache_config = vllm_config, kv_cache_config

    def bind_kv_cache_manager(self, manager):
        self._kv_cache_manager = manager

    def bind_connector_metadata(self, metadata):
        self._connector_metadata = metadata


@dataclass
class _Results:
    finished_sending: set = field(default_factory=set)
    finished_recving: set = field(default_factory=set)
    failed_recving: set = field(default_factory=set)


class Executor:
    def init_kv_output_aggregator(self, connector):
        pass


class Scheduler:
    def get_kv_connector(self):
        return self.connector


process = SimpleNamespace(connector=None)
"""The worker that is running a call."""
envs = SimpleNamespace(VLLM_ENABLE_V1_MULTIPROCESSING=True, VLLM_BATCH_INVARIANT=False)
offloader = SimpleNamespace(module_offloaders=[])
gpu_worker = SimpleNamespace(request_memory=None)

_MARKERS = ["Metadata", "WorkerMetadata"]
_MODULES = {
    "vllm": {"__version__": "0.32.0", "envs": envs},
    "vllm.distributed.kv_transfer": {"get_kv_transfer_group": lambda: process.connector},
    "vllm.model_executor.offloader": {"get_offloader": lambda: offloader},
    "vllm.v1.core.sched.scheduler": {"Scheduler": Scheduler},
    "vllm.v1.executor.abstract": {"Executor": Executor},
    "vllm.v1.worker": {"gpu_worker": gpu_worker},
    "vllm.distributed.parallel_state": {
        "get_tp_group": lambda: tensor_group,
        "get_pcp_group": lambda: prefill_group,
        "get_pp_group": lambda: pipeline,
        "get_dp_group": lambda: SimpleNamespace(world_size=2, cpu_group=None),
    },
    "vllm.distributed.kv_transfer.kv_connector.v1.base": {
        "KVConnectorBase_V1": _Base,
        "KVConnectorRole": Role,
        "KVConnectorTransferResults": _Results,
        "SupportsHMA": type("SupportsHMA", (), {}),
        **{f"KVConnector{name}": type(name, (), {}) for name in _MARKERS},
    },
}


def _import_connector():
    for name, contents in _MODULES.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(contents)
    try:
        import kvtier.engines.vllm.connector
        import kvtier.engines.vllm.worker.gpu_share
    finally:
        # Other tests must not take them for an installed vLLM.
        for name in _MODULES:
            del sys.modules[name]
    # The stand-ins have too little for the check of vLLM's interface.
    kvtier.engines.vllm.KvtierConnector = kvtier.engines.vllm.connector.KvtierConnector
    return kvtier.engines.vllm


package = _import_connector()
FULL_PART = package.geometry.Part(16, package.groups.AttentionWindow(), (0,), 16)
