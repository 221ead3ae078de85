"""How much work each part does."""

from dataclasses import dataclass

from kvtier import ModelSpec
from kvtier.core.limits import MAX_MEDIA
from kvtier_bench.geometries import TINY

TURN_TOKENS = 256
PAGE = ModelSpec("page", layers=1, kv_heads=1, head_dim=16, dtype="float16")
"""A chunk of it fills one page of the arena."""


@dataclass(frozen=True)
class Sizes:
    """The defaults are the sizes for which the targets are set."""

    spec: ModelSpec = TINY
    engines: int = 8
    ranks: int = 8
    conversations: int = 32
    """At once."""
    repeats: int = 3
    restored_tokens: int = 2048
    """The mean. A conversation grows from as far below this as it ends above."""
    restored_from: str | None = "host"
    turns: int = 9
    long_chunks: int = 1024
    short_chunks: int = 8
    media_items: int = MAX_MEDIA
    huge_tokens: int = 10**6
    phase_seconds: float = 1.0
    sessions_per_repeat: int = 1000

    @property
    def first_tokens(self) -> int:
        return self.restored_tokens - self.turns // 2 * TURN_TOKENS

    @property
    def last_tokens(self) -> int:
        return self.first_tokens + self.turns * TURN_TOKENS


SMOKE = Sizes(
    engines=2,
    ranks=2,
    conversations=4,
    repeats=1,
    restored_tokens=512,
    turns=3,
    long_chunks=40,
    media_items=3000,
    huge_tokens=20_000,
    phase_seconds=0.1,
    sessions_per_repeat=64,
)
