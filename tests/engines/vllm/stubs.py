"""Imports the connector with no vLLM, on stand-ins for the few names that it takes from there."""

import enum
import sys
from dataclasses import dataclass, field
from types import ModuleType, SimpleNamespace

Role = enum.Enum("Role", ["SCHEDULER", "WORKER"])
tensor_group = SimpleNamespace(rank_in_group=0, world_size=1)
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


_MARKERS = ["HandshakeMetadata", "Metadata", "WorkerMetadata"]
_MODULES = {
    "vllm": {"__version__": "0.32.0"},
    "vllm.distributed.parallel_state": {
        "get_tp_group": lambda: tensor_group,
        "get_pp_group": lambda: pipeline,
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
    finally:
        # Other tests must not take them for an installed vLLM.
        for name in _MODULES:
            del sys.modules[name]
    return kvtier.engines.vllm


package = _import_connector()
