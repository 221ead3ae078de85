"""A stand-in for an engine: it saves and restores through the public API, and checks the result."""

import uuid
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtier import Cache, Restored
from kvtier.core.spec import DTYPE_BYTES, block_bytes
from kvtier.memory.views.tensors import unsigned_dtype_for
from kvtier_bench.errors import require
from kvtier_bench.stats import Span, timed

_VOCABULARY = 128_000
_POISON = 0xA5

Pairs = list[tuple[NDArray[Any], NDArray[Any]]]


class Context(NamedTuple):
    session_id: str
    tokens: list[int]


class Worker:
    """Its tensors hold `tokens` tokens, and are touched once here. For one thread at a time.

    The KV is random, so it does not compress. Each tensor also carries the token ids, so that
    another context's KV can't pass the check. Workers with one `seed` and size have the same KV.
    """

    def __init__(self, cache: Cache, tokens: int, seed: int | None = None) -> None:
        self.cache = cache
        self.tokens = tokens
        self.size_bytes = tokens * block_bytes(cache.spec)
        self._rng = np.random.default_rng()
        seeded = np.random.default_rng(seed)
        self._source = [self._random_tensor(seeded) for _ in range(2 * cache.spec.layers)]
        self._into = [tensor.copy() for tensor in self._source]

    def fresh_tokens(self, count: int) -> list[int]:
        tokens: list[int] = self._rng.integers(0, _VOCABULARY, count).tolist()
        return tokens

    def fresh(self, tokens: int | None = None) -> Context:
        """A new session, which shares no chunk with any other."""
        return Context(uuid.uuid4().hex, self.fresh_tokens(tokens or self.tokens))

    def kv(self, context: Context) -> Pairs:
        """The context's KV. It is valid until this is called for another context."""
        ids = np.array(context.tokens, "<u4").view(np.uint8).reshape(-1, 4)
        for tensor in self._source:
            stamp = tensor[0, : len(ids), :4]
            stamp[:] = ids[:, : stamp.shape[1]]
        return self._pairs(self._source, len(ids))

    def save(self, context: Context, kv: Pairs | None = None) -> Span:
        """Times the call alone. `kv` is what `self.kv(context)` gave, if that has been done."""
        kv = kv or self.kv(context)
        saved, span = timed(lambda: self.cache.save(context.session_id, context.tokens, kv))
        count = len(context.tokens)
        require(saved.stored == count, f"a save stored {saved.stored} of {count} tokens")
        return span

    def poisoned(self, context: Context) -> Pairs:
        """Tensors to restore the context into, with nothing left of the last restore."""
        for tensor in self._into:
            tensor[:, : len(context.tokens)] = _POISON
        return self._pairs(self._into, len(context.tokens))

    def restore(self, context: Context, tier: str | None, into: Pairs | None = None) -> Span:
        """Times the call alone, and raises unless `tier`, or any, served every byte rightly."""
        into = into or self.poisoned(context)
        got, span = timed(lambda: self.cache.restore(context.session_id, into=into))
        wanted = {tier or "any tier": len(context.tokens)}
        is_whole = got.by_tier == wanted if tier else got.loaded == len(context.tokens)
        require(is_whole, f"a restore loaded {got.by_tier}, not {wanted}")
        self.check(context, got)
        return span

    def check(self, context: Context, got: Restored) -> None:
        """Raises unless the tokens that a restore into `poisoned` calls ready have their bytes."""
        self.kv(context)
        for ours, theirs in zip(self._source, self._into, strict=True):
            is_exact = np.array_equal(ours[:, : got.ready], theirs[:, : got.ready])
            require(is_exact, f"a restore from {', '.join(got.by_tier)} gave wrong bytes")

    def _random_tensor(self, rng: np.random.Generator) -> NDArray[np.uint8]:
        spec = self.cache.spec
        shape = spec.kv_heads, self.tokens, spec.head_dim * DTYPE_BYTES[spec.dtype]
        size_bytes = shape[0] * shape[1] * shape[2]
        words = rng.integers(0, 2**64, -(-size_bytes // 8), np.uint64)
        return words.view(np.uint8)[:size_bytes].reshape(shape)

    def _pairs(self, tensors: list[NDArray[np.uint8]], tokens: int) -> Pairs:
        dtype = unsigned_dtype_for(self.cache.spec.dtype) or self.cache.spec.dtype
        typed = [tensor.view(dtype)[:, :tokens] for tensor in tensors]
        return list(zip(typed[::2], typed[1::2], strict=True))
