"""A HiCache storage backend for SGLang. The modules inside are private."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvtier.engines.sglang.storage import KvtierStorage

__all__ = ["KvtierStorage"]


def __getattr__(name: str) -> Any:
    """Late, since every SGLang process imports `plugin`, whether it uses kvtier or not."""
    if name != "KvtierStorage":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvtier.engines.sglang.storage import KvtierStorage

    return KvtierStorage
