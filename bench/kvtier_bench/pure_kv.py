"""A stand-in model whose KV is a pure function of identity, token prefix, layer and position."""

import hashlib
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvtier import ModelSpec
from kvtier.core.spec import DTYPE_BYTES

POISON = 0xA5

Pairs = list[tuple[NDArray[Any], NDArray[Any]]]


def _carrier(spec: ModelSpec) -> np.dtype[Any]:
    if spec.dtype in ("float32", "float16", "int8"):
        return np.dtype(spec.dtype)
    return np.dtype(f"uint{8 * DTYPE_BYTES[spec.dtype]}")


def kv_for(tokens: Sequence[int], spec: ModelSpec, identity: str = "") -> Pairs:
    positions = np.arange(1, len(tokens) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    prefix = np.cumsum((np.asarray(tokens, np.uint64) + np.uint64(1)) * (positions | np.uint64(1)))
    mixed = ((prefix ^ (prefix >> np.uint64(29))) >> np.uint64(8)).astype(np.uint32)
    rng = np.random.default_rng(zlib.crc32(f"{spec}{identity}".encode()))
    unsigned = np.dtype(f"uint{8 * DTYPE_BYTES[spec.dtype]}")

    def tensor() -> NDArray[Any]:
        factors = rng.integers(0, 2**32, (spec.kv_heads, 1, spec.head_dim), np.uint32) | 1
        values: NDArray[np.uint32] = factors * mixed[None, :, None]
        return (values >> (32 - 8 * unsigned.itemsize)).astype(unsigned).view(_carrier(spec))

    return [(tensor(), tensor()) for _ in range(spec.layers)]


def state_for(tokens: Sequence[int], spec: ModelSpec) -> list[NDArray[Any]]:
    """The recurrent state after these tokens."""
    seed = hashlib.sha256(spec.name.encode() + np.array(tokens, "<u4").tobytes()).digest()
    rng = np.random.default_rng(list(seed))
    return _state(spec, lambda size_bytes: rng.integers(0, 256, size_bytes, np.uint8))


def poisoned_state(spec: ModelSpec) -> list[NDArray[Any]]:
    return _state(spec, lambda size_bytes: np.full(size_bytes, POISON, np.uint8))


def _state(spec: ModelSpec, fill: Callable[[int], NDArray[np.uint8]]) -> list[NDArray[Any]]:
    return [fill(one.size_bytes).view(one.dtype).reshape(one.shape) for one in spec.state]


def poisoned(count: int, spec: ModelSpec) -> Pairs:
    def tensor() -> NDArray[Any]:
        shape = (spec.kv_heads, count, spec.head_dim * DTYPE_BYTES[spec.dtype])
        return np.full(shape, POISON, np.uint8).view(_carrier(spec))

    return [(tensor(), tensor()) for _ in range(spec.layers)]
