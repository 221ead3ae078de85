"""What the soak asks of a worker, and what comes back. Both travel as JSON."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from kvtier import ModelSpec
from kvtier_bench.soak.record import Kind

CALL_SECONDS = 5.0

_SMALL = ModelSpec("soak", 2, 2, 16, "float16", tokenizer="soak")
_STATE = [((96, 3), "float16"), ((8, 64, 64), "float32")]
SPECS = {
    "small": _SMALL,
    # The same shape and tokens, so that only the key keeps their bytes apart.
    "revised": replace(_SMALL, revision="2"),
    "compressible": replace(_SMALL, name="soak-compressible", head_dim=48, chunk_tokens=192),
    # Chunks of over 1 MiB, which the disk tier writes straight from the arena.
    "large": replace(_SMALL, name="soak-large", layers=4, kv_heads=4, head_dim=72),
    "hybrid": replace(_SMALL, name="soak-hybrid", state=_STATE),
    "recurrent": ModelSpec("soak-recurrent", 0, 0, 0, "float16", tokenizer="soak", state=_STATE),
}

Call = Literal["save", "restore", "session", "lookup", "prefetch", "drop", "delete"]
Way = Literal["plain", "layers", "future", "prefill"]


@dataclass(frozen=True)
class Order:
    call: Call
    model: str
    session: str | None
    tokens: list[int] = field(default_factory=list)
    """What is saved, or what the restored KV must be that of."""
    way: Way = "plain"
    start: int = 0
    end: int = 0
    """Where the KV of a save ends, or the limit of a restore."""
    sends_tokens: bool = True
    """Otherwise a restore is of the stored history."""
    options: dict[str, Any] = field(default_factory=dict)
    """Further keywords of a save. The metadata is text."""
    snapshots: list[int] = field(default_factory=list)
    """The positions at which a save of a model with recurrent state has one."""


@dataclass
class Answer:
    error: str = ""
    """The name of the `kvtier.Error` that the call raised."""
    message: str = ""
    violation: Kind | None = None
    seconds: float = 0.0
    version: int = 0
    tokens: list[int] = field(default_factory=list)
    metadata: str = ""
    existed: bool = False
    by_tier: dict[str, int] = field(default_factory=dict)
    recomputed: int = 0
