"""A KV connector for vLLM. `plugin` and `sessions` import without vLLM, and the rest is private."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvtier.engines.vllm.connector import KvtierConnector

__all__ = ["KvtierConnector"]


def __getattr__(name: str) -> Any:
    if name != "KvtierConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvtier.engines.vllm.interface import load_connector

    return load_connector()
