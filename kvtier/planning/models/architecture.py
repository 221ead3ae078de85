"""What the planner knows of a model: the KV of each layer, and the weights that a step reads."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kvtier.core.spec import DTYPE_BYTES
from kvtier.policy.costs.profiles import ModelShape

Floats = NDArray[np.float64]

_LLAMA_VOCABULARY = 128_256


class Layer(NamedTuple):
    """One that keeps KV."""

    kv_heads: int
    head_elements: int
    """Of K and V together, for one token. MLA has one head, which holds the latent."""
    attention_width: float
    """Query heads times their size, to which the work of attention is proportional."""
    window: int | None = None


class ParameterCounts(NamedTuple):
    """Numbers of parameters."""

    embeddings: int
    dense: int
    """Those that every token passes through."""
    experts: int = 0
    routed_share: float = 1.0
    """The share of the experts that one token passes through."""

    @property
    def total(self) -> int:
        return self.embeddings + self.dense + self.experts

    @property
    def active(self) -> float:
        return self.dense + self.experts * self.routed_share

    def share_read(self, batch: Floats) -> Floats:
        """By one step of decoding, which reads each expert that any of its tokens picks."""
        return 1 - (1 - self.routed_share) ** batch * (self.experts / self.total)


@dataclass(frozen=True)
class Architecture:
    name: str
    layers: tuple[Layer, ...]
    dtype: str
    """Of the KV."""
    weights: ParameterCounts
    weight_bytes: int
    notes: tuple[str, ...] = ()
    """What was assumed to get here."""
    max_tokens: int | None = None
    is_latent: bool = False

    def token_bytes(self, gpus: int = 1) -> int:
        """One token in all layers. Windows don't shrink this, and so it is what a tier stores."""
        return int(self.session_bytes(1, gpus))

    def session_bytes(self, tokens: ArrayLike, gpus: int = 1) -> Floats:
        """On all of a worker's GPUs. Heads are not split, so with too few, GPUs hold copies."""
        lengths = np.asarray(tokens, dtype=np.float64)
        total = np.zeros_like(lengths)
        for layer, count in Counter(self.layers).items():
            heads = -(-layer.kv_heads // gpus) * gpus
            kept = np.minimum(lengths, layer.window or np.inf)
            total += kept * (count * heads * layer.head_elements * DTYPE_BYTES[self.dtype])
        return total

    def attention_width(self, tokens: float) -> float:
        """Summed over layers, each by the share of a prompt's pairs of tokens that it looks at."""
        return sum(
            layer.attention_width * (1 - max(1 - (layer.window or tokens) / tokens, 0) ** 2)
            for layer in self.layers
        )

    def describe(self) -> str:
        parts = []
        for layer, count in Counter(self.layers).items():
            heads = f"{layer.kv_heads} KV heads of {layer.head_elements / 2:g}"
            shape = f"a latent of {layer.head_elements}" if self.is_latent else heads
            window = f" and a window of {layer.window:,}" if layer.window else ""
            parts.append(f"{count} layers with {shape}{window}")
        return "; ".join([*parts, self.dtype])


def from_profile(name: str, model: ModelShape, note: str) -> Architecture:
    layer = Layer(model.kv_heads, 2 * model.head_dim, model.width)
    weights = ParameterCounts(2 * _LLAMA_VOCABULARY * model.width, model.weights)
    return Architecture(
        name, (layer,) * model.layers, "bfloat16", weights, 2 * weights.total, (note,)
    )
