"""A tensor rank. Its KV is a function of the conversation, the position, the layer and the rank."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtier.core.spec import block_bytes
from kvtier_bench.errors import require
from kvtier_bench.server.sizes import Sizes
from kvtier_bench.server.vllm import standins
from kvtier_bench.server.vllm.standins import BLOCK_TOKENS

_WORD_BYTES = 4
_POISON = 0xA5A5A5A5


class Pass(NamedTuple):
    """One request's share of a forward pass."""

    seed: int
    table: list[int]
    start: int
    end: int
    is_first: bool
    """If so, the tokens before `start` were loaded, and are checked."""


class Output(NamedTuple):
    loaded: set[str]
    worker_metadata: Any


class Rank:
    def __init__(self, address: str, sizes: Sizes, rank: int, ranks: int) -> None:
        torch, layers = import_module("torch"), sizes.spec.layers
        words, rest = divmod(block_bytes(sizes.spec), ranks * layers * _WORD_BYTES)
        require(not rest, f"the KV of {sizes.spec.name} can't be cut into {ranks} equal shards")
        shape = layers, standins.pool_blocks(sizes), BLOCK_TOKENS, words
        self._memory = np.full(shape, _POISON, np.uint32)
        self._mask = np.random.default_rng(rank).integers(0, 2**32, (layers, 1, words), np.uint32)
        self._model = torch.nn.Linear(1, 1)
        self._connector = standins.make_connector(address, sizes, standins.Role.WORKER, rank, ranks)
        tensors = (torch.from_numpy(layer.view(np.uint8)) for layer in self._memory)
        names = standins.layer_names(sizes)
        self._connector.register_kv_caches(dict(zip(names, tensors, strict=True)))

    def get_model(self) -> Any:
        return self._model

    def run(self, function: Callable[..., Any], *arguments: object) -> Any:
        return function(self, *arguments)

    def step(self, metadata: Any, new_blocks: list[int], passes: list[Pass]) -> Output:
        connector = self._connector
        self._memory[:, new_blocks] = _POISON
        connector.bind_connector_metadata(metadata)
        for one in passes:
            self._forward(one)
        connector.start_load_kv(None)
        connector.wait_for_save()
        results = connector.get_transfer_results(set())
        has_failed = results.failed_recving or connector.get_block_ids_with_load_errors()
        require(not has_failed, "a rank failed to load a hit")
        return Output(results.finished_recving, connector.build_connector_worker_meta())

    def _forward(self, one: Pass) -> None:
        table = np.array(one.table)
        if one.is_first and one.start:
            kv = self._kv(one.seed, 0, one.start)
            loaded = self._memory[:, table[: one.start // BLOCK_TOKENS]].reshape(kv.shape)
            require(np.array_equal(loaded, kv), "a rank loaded wrong bytes")
        blocks, slots = np.divmod(np.arange(one.start, one.end), BLOCK_TOKENS)
        self._memory[:, table[blocks], slots] = self._kv(one.seed, one.start, one.end)

    def _kv(self, seed: int, start: int, end: int) -> NDArray[np.uint32]:
        positions = np.arange(start + 1, end + 1, dtype=np.uint32) * np.uint32(2 * seed + 1)
        kv: NDArray[np.uint32] = self._mask ^ positions[:, None]
        return kv
