"""What the planner knows of a model: each layer's KV or state, and its weights."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kvtier.policy.costs.profiles import derive

Floats = NDArray[np.float64]

_BLOCK_TOKENS = 16
_LATENT_BLOCK_TOKENS = 128


class Heads(NamedTuple):
    """Something that tensor ranks divide by whole heads. With too few, they hold copies."""

    number: int
    size: float
    """Of each: bytes, or parameters."""

    def on(self, gpus: int) -> float:
        return -(-self.number // gpus) * gpus * self.size


class Layer(NamedTuple):
    """KV that grows with the tokens. A layer with an indexer counts as two."""

    shape: str
    """In words."""
    token_bytes: Heads
    attention_width: float
    """Query heads times their size, to which the work of attention is proportional."""
    window: int | None = None
    read_tokens: int | None = None
    """Sparse attention keeps all tokens, and reads only so many."""
    is_latent: bool = False
    """It is the same on all ranks."""

    @property
    def seen_tokens(self) -> int | None:
        """The most that one token attends to."""
        return self.read_tokens or self.window


class State(NamedTuple):
    """What a layer keeps whatever the length."""

    shape: str
    size_bytes: tuple[Heads, ...]
    is_recurrent: bool = True
    """Or else it is what attention needs of the last few tokens."""
    matrix_dtype: str | None = None

    def on(self, gpus: int) -> float:
        return sum(part.on(gpus) for part in self.size_bytes)


class Mixer(NamedTuple):
    """The part of a layer that looks at earlier tokens: attention, or a recurrence."""

    parameters: int
    layers: tuple[Layer, ...] = ()
    states: tuple[State, ...] = ()
    unsplit: tuple[Heads, ...] = ()
    """Those of the parameters that ranks may hold copies of."""


class ParameterCounts(NamedTuple):
    """Numbers of parameters."""

    embeddings: int
    dense: int
    """Those that every token passes through."""
    experts: int = 0
    routed_share: float = 1.0
    """The share of the experts that one token passes through."""
    mixers: int = 0
    """Of the dense ones."""
    repeated: int = 0
    """Further passes through dense ones that several layers share."""
    unsplit: tuple[Heads, ...] = ()

    @property
    def total(self) -> int:
        return self.embeddings + self.dense + self.experts

    @property
    def active(self) -> float:
        return self.dense + self.repeated + self.experts * self.routed_share

    def total_on(self, gpus: int) -> float:
        return self.total + sum(part.on(gpus) - part.on(1) for part in self.unsplit)

    def share_read(self, batch: Floats) -> Floats:
        """By one step of decoding, which reads each expert that any of its tokens picks."""
        return 1 - (1 - self.routed_share) ** batch * (self.experts / self.total)


@dataclass(frozen=True)
class Architecture:
    """Sizes are for all of a worker's GPUs together."""

    name: str
    layers: tuple[Layer, ...]
    dtype: str
    """Of the KV."""
    weights: ParameterCounts
    weight_bytes: int
    states: tuple[State, ...] = ()
    draft_tokens: int = 0
    edge_tokens: int = 0
    """If not 0, a tier has no snapshots, but the windows and the state at each multiple of this."""
    notes: tuple[str, ...] = ()
    """What was assumed to get here."""
    warnings: tuple[str, ...] = ()
    max_tokens: int | None = None

    def token_bytes(self, gpus: int = 1) -> int:
        """What a tier stores for a token. Windows don't shrink this, as a hit may end anywhere."""
        if self.edge_tokens:
            return math.ceil(self.kv_bytes(self.edge_tokens, gpus) / self.edge_tokens)
        return math.ceil(self.kv_bytes(1, gpus))

    def state_bytes(self, gpus: int = 1) -> int:
        """What a session keeps whatever its length."""
        return round(sum(count * state.on(gpus) for state, count in self._states))

    def snapshot_bytes(self, gpus: int = 1) -> int:
        """What a tier stores for a state. From vLLM, the last block of KV goes with it."""
        if self.edge_tokens:
            return 0
        tokens = self.block_tokens(gpus) if self._recurrent_bytes(1) else 0
        return self.state_bytes(self._stored_ranks(gpus)) + tokens * self.token_bytes(gpus)

    def can_split_state(self, gpus: int) -> bool:
        """vLLM copies a recurrent layer's only group to each rank, and divides all else evenly."""
        parts = (
            part for state, _ in self._states if state.is_recurrent for part in state.size_bytes
        )
        return all(part.number == 1 or part.number % gpus == 0 for part in parts)

    def copies_loaded(self, gpus: int) -> int:
        """How many ranks read each stored byte."""
        return gpus // self._stored_ranks(gpus)

    def kv_bytes(self, tokens: ArrayLike, gpus: int = 1) -> Floats:
        """What a restore reads from a tier: at most a window of the layers that have one."""
        ranks = self._stored_ranks(gpus)
        edge_bytes = self.state_bytes(ranks) if self.edge_tokens else 0
        total = self._sum(tokens, ranks, lambda layer: layer.window)
        return total + edge_bytes * (total > 0)

    def session_bytes(self, tokens: ArrayLike, gpus: int = 1) -> Floats:
        """The KV and state that a session has on the GPUs."""
        return self._sum(tokens, gpus, lambda layer: layer.window) + self.state_bytes(gpus)

    def running_bytes(self, tokens: ArrayLike, gpus: int) -> Floats:
        """What a request takes: a hybrid's large blocks whole, and a state for each draft token."""
        block = self.block_tokens(gpus)
        lengths = np.ceil(np.asarray(tokens, np.float64) / block) * block
        return self.session_bytes(lengths, gpus) + self._recurrent_bytes(gpus) * self.draft_tokens

    def step_bytes(self, tokens: ArrayLike, gpus: int) -> Floats:
        """What a step of decoding moves for one request. It reads a state, and writes it."""
        read = self._sum(tokens, gpus, lambda layer: layer.seen_tokens)
        return read + 2 * self._recurrent_bytes(gpus)

    def block_tokens(self, gpus: int) -> int:
        """vLLM enlarges a hybrid's blocks until one holds a layer's state. Others count as 1."""
        states = [state.on(gpus) for state, _ in self._states if state.is_recurrent]
        if not (states and self.layers):
            return 1
        widest = max(self._kv, key=lambda layer: layer.token_bytes.on(gpus))
        unit = _LATENT_BLOCK_TOKENS if widest.is_latent else _BLOCK_TOKENS
        return unit * math.ceil(max(states) / (unit * widest.token_bytes.on(gpus)))

    def weight_bytes_on(self, gpus: int) -> int:
        return round(self.weight_bytes * (self.weights.total_on(gpus) / self.weights.total))

    def prefill_terms(self, prompts: ArrayLike, gpu: str, gpus: int) -> tuple[float, float]:
        """The `a` and `b` of a `Prefill`, for prompts of these lengths."""
        lengths = np.maximum(np.asarray(prompts, np.float64), 1)
        # Attention's share of the work is that of the long prompts.
        typical = float(np.average(lengths, weights=lengths**2))
        return derive(self.weights.active, self._attention_width(typical), gpu, gpus)

    def _attention_width(self, tokens: float) -> float:
        """Summed over layers, each by the share of a prompt's pairs of tokens that it looks at."""
        return sum(
            it.attention_width * (1 - max(1 - (it.seen_tokens or tokens) / tokens, 0) ** 2)
            for it in self.layers
        )

    def describe(self) -> str:
        parts = [
            f"{_layers(count)} with {layer.shape}"
            + (f" and a window of {layer.window:,}" if layer.window else "")
            for layer, count in self.kinds_of_layer()
        ]
        parts += [f"{_layers(count)} with {state.shape}" for state, count in self._states]
        return "; ".join([*parts, self.dtype] if self.layers else parts)

    def kinds_of_layer(self) -> Iterable[tuple[Layer, int]]:
        """With how many there are of each. Those that differ only in their work count as one."""
        return Counter(layer._replace(attention_width=0) for layer in self.layers).items()

    def kinds_of_state(self) -> Iterable[tuple[State, int]]:
        return self._states

    @cached_property
    def _kv(self) -> Counter[Layer]:
        return Counter(self.layers)

    @cached_property
    def _states(self) -> list[tuple[State, int]]:
        return list(Counter(self.states).items())

    def _stored_ranks(self, gpus: int) -> int:
        """vLLM's ranks share what is stored only if all that they hold is the same."""
        is_same = all(layer.is_latent for layer in self._kv) and not self._recurrent_bytes(1)
        return 1 if is_same else gpus

    def _recurrent_bytes(self, gpus: int) -> float:
        return sum(count * state.on(gpus) for state, count in self._states if state.is_recurrent)

    def _sum(self, tokens: ArrayLike, gpus: int, most: Callable[[Layer], int | None]) -> Floats:
        """The KV of all layers, each up to its `most` tokens."""
        lengths = np.asarray(tokens, np.float64)
        total = np.zeros_like(lengths)
        for layer, count in self._kv.items():
            total += np.minimum(lengths, most(layer) or np.inf) * count * layer.token_bytes.on(gpus)
        return total


def _layers(count: int) -> str:
    return f"{count} layer{'s' * (count > 1)}"
