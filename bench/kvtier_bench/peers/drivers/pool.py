"""An engine's block pool, with room for a context and a copy of it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

CHUNK_TOKENS = 256
SPLIT, FUSED, WHOLE = "split", "fused", "whole"

_POISON = 0x2525
_VOCABULARY = 128_000
# These bits keep a bfloat16 finite, since a copy that computes may change a NaN.
_FINITE = 0xBFFF

Table = list[int]


class Work(NamedTuple):
    layout: str
    """A layer's tensor is

    split: [2, blocks, 16, kv_heads, head_dim]
    fused: [blocks, kv_heads, 16, 2 * head_dim]
    whole: as fused, but a block is a chunk, and its layers lie together in memory.
    """
    layers: int
    kv_heads: int
    head_dim: int
    tokens: int
    prompts: int = 1
    """The tokens are so many prompts of equal length, which have nothing to do with each other."""
    samples: int = 1
    """A round gives the median of so many."""

    @property
    def block_tokens(self) -> int:
        return CHUNK_TOKENS if self.layout == WHOLE else 16

    @property
    def block_axis(self) -> int:
        return 1 if self.layout == SPLIT else 0

    @property
    def size_bytes(self) -> int:
        return self.tokens * self.layers * 2 * self.kv_heads * self.head_dim * 2


class Context(NamedTuple):
    name: str
    tokens: list[int]
    source: Table
    target: Table


class Pool:
    """The same seeds give every store the same bytes, tokens and block tables."""

    def __init__(self, work: Work) -> None:
        self.work = work
        self.blocks = 2 * work.tokens // work.block_tokens
        self.memory = np.empty(work.size_bytes, np.uint16)
        rng = np.random.default_rng(0)
        for part in self.memory.reshape(work.layers, -1):
            part[:] = rng.integers(0, 2**64, part.size // 4, np.uint64).view(np.uint16) & _FINITE
        self.layers: list[NDArray[Any]] = list(self._shaped())
        """A store that moves the tensors elsewhere replaces these."""
        self._source, self._target = np.split(rng.permutation(self.blocks), 2)

    def fresh(self, seed: int) -> Context:
        """Every source block gets bytes of its own, so that an earlier context can't pass."""
        rng = np.random.default_rng([1, seed])
        source, target = rng.permutation(self._source), rng.permutation(self._target)
        for layer in self._by_block():
            stamps = rng.integers(0, 2**16, layer[source, :, 0, 0].shape, np.uint16)
            layer[source, :, 0, 0] = stamps & _FINITE
            layer[target] = _POISON
        tokens = rng.integers(0, _VOCABULARY, self.work.tokens).tolist()
        return Context(f"context-{seed}", tokens, source.tolist(), target.tolist())

    def is_copied(self, context: Context) -> bool:
        pairs = ((layer[context.source], layer[context.target]) for layer in self._by_block())
        return all(np.array_equal(ours, theirs) for ours, theirs in pairs)

    def stretches(self, table: Table) -> tuple[list[list[int]], list[list[int]]]:
        """For each chunk, the address and the length of every contiguous piece of its blocks."""
        work, ids = self.work, np.array(table).reshape(-1, CHUNK_TOKENS // self.work.block_tokens)
        firsts = [self.layers[0]] if work.layout == WHOLE else self.layers
        if work.layout == SPLIT:
            firsts = [half for layer in firsts for half in layer]
        size_bytes = firsts[0].strides[0]
        bases = np.array([first.ctypes.data for first in firsts])
        addresses = (bases[:, None] + ids[:, None, :] * size_bytes).reshape(len(ids), -1)
        return addresses.tolist(), np.full(addresses.shape, size_bytes).tolist()

    def _by_block(self) -> list[NDArray[Any]]:
        return [np.moveaxis(layer, self.work.block_axis, 0) for layer in self.layers]

    def _shaped(self) -> NDArray[np.uint16]:
        work, blocks = self.work, self.blocks
        if work.layout == SPLIT:
            shape = blocks, work.block_tokens, work.kv_heads, work.head_dim
            return self.memory.reshape(work.layers, 2, *shape)
        block = work.kv_heads, work.block_tokens, 2 * work.head_dim
        if work.layout == FUSED:
            return self.memory.reshape(work.layers, blocks, *block)
        return self.memory.reshape(blocks, work.layers, *block).swapaxes(0, 1)
