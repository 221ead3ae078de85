"""An engine's block pools, and matrix products that stand for its forward passes."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from kvtier import Cache, Paged, Saved
from kvtier.core.spec import block_bytes
from kvtier_bench.daemon import Daemon, launch
from kvtier_bench.errors import require
from kvtier_bench.gpu.parts import POOL_CONTEXTS, Setup, require_fast_paths, wait_for_unpinning
from kvtier_bench.stats import timed

_BLOCK_TOKENS = 16
_SESSION = "bench"


class Engine:
    """Two block pools with shuffled tables: one to save from, and one to restore into."""

    def __init__(self, setup: Setup, tokens: int) -> None:
        self._setup, self._tokens = setup, tokens
        self.spec = replace(setup.sizes.spec, block_tokens=_BLOCK_TOKENS, layout="bench")
        blocks = tokens // _BLOCK_TOKENS
        self.size_bytes = blocks * block_bytes(self.spec)
        self._rng = np.random.default_rng()
        layers = self.spec.layers
        shape = layers, 2, blocks, self.size_bytes // (layers * 2 * blocks)
        self._source = torch.randint(256, shape, dtype=torch.uint8, device=setup.device)
        self._into = torch.empty_like(self._source)
        self._tables = [self._rng.permutation(blocks).tolist() for _ in range(2)]
        self._layers = [list(self._source), list(self._into)]
        side = setup.sizes.matrix_side
        self._matrix = torch.randn(side, side, dtype=torch.bfloat16, device=setup.device)
        self._product = torch.empty_like(self._matrix)

    @contextlib.contextmanager
    def serving(self, gpu_memory: int = 0) -> Iterator[tuple[Daemon, Cache]]:
        """A daemon with no disk tier, and a cache on it."""
        host_memory = POOL_CONTEXTS * self.size_bytes
        with launch(
            self._setup.folder, host_memory=host_memory, gpu_memory=gpu_memory, disk_size=0
        ) as daemon:
            with daemon.client() as client:
                yield daemon, client.cache(self.spec)
            require_fast_paths(daemon)
        wait_for_unpinning()

    def _paged(self, which: int, *, idle: bool = False) -> Paged:
        layers, table = self._layers[which], self._tables[which]
        return Paged(layers, table, block_axis=1, tokens=self._tokens, idle=idle)

    def _fresh_tokens(self) -> Any:
        return self._rng.integers(0, 128_000, self._tokens)

    def check_saved(self, saved: Saved) -> None:
        count = self._tokens
        require(saved.stored == count, f"a save stored {saved.stored} of {count} tokens")

    def fill(self, cache: Cache, contexts: int = POOL_CONTEXTS) -> None:
        """Save contexts that nobody restores, each to pages of its own."""
        for _ in range(contexts):
            self.check_saved(cache.save(None, self._fresh_tokens(), self._paged(0)))

    def save(self, cache: Cache) -> float:
        """Seconds to save a new context. Its bytes differ from the last one's."""
        cache.delete(_SESSION)
        tokens = self._fresh_tokens()
        self._source += 1
        self._setup.wait_for_device()
        saved, span = timed(lambda: cache.save(_SESSION, tokens, self._paged(0)))
        self.check_saved(saved)
        return span.seconds

    def submit_save(self, cache: Cache) -> Future[Saved]:
        return cache.submit_save(_SESSION, self._fresh_tokens(), self._paged(0), replace=True)

    def load(self, cache: Cache, tier: str, *, idle: bool = False) -> float:
        """Seconds to restore the last context, all from `tier`. Call it within `checking`."""
        got, span = timed(lambda: cache.restore(_SESSION, self._paged(1, idle=idle)))
        wanted = {tier: self._tokens}
        require(got.by_tier == wanted, f"a restore loaded {got.by_tier}, not {wanted}")
        return span.seconds

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Raises unless the block has loaded every byte of the last context, rightly."""
        self._into.zero_()
        self._setup.wait_for_device()
        yield
        ours, theirs = self._tables
        for source, into in zip(*self._layers, strict=True):
            require(torch.equal(source[:, ours], into[:, theirs]), "a restore gave wrong bytes")

    def restore(self, cache: Cache, tier: str) -> float:
        with self.checking():
            return self.load(cache, tier)

    def queue_step(self) -> None:
        for _ in range(self._setup.sizes.products_per_step):
            torch.matmul(self._matrix, self._matrix, out=self._product)

    def sample(self) -> None:
        """As sampling does, this waits for the model's stream and no other."""
        self._product[0, 0].item()
