"""Which weights and adapter would compute a request's KV now, and which have filled each block."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from kvtier.engines.vllm.geometry import KvCacheGeometry
from kvtier.engines.vllm.identity import digest
from kvtier.engines.vllm.log import log
from kvtier.engines.vllm.messages import AdapterName, WorkerMetadata
from kvtier.engines.vllm.scheduler.hooks import WorkerRpc


class KvOrigin(NamedTuple):
    weights: str
    adapter: str = ""
    generation: int = 0
    """How often this adapter was replaced. A pass may use its successor before that shows."""


UNKNOWN = KvOrigin("")
"""Of KV that no name fits. It is never looked up or stored."""


class _Adapter(NamedTuple):
    name: str
    is_loaded: bool
    read_at: float
    """When its files were read for this name, if they were."""


class Origins:
    """It asks the workers only before they next compute, so many updates cost one pass."""

    def __init__(self, workers: WorkerRpc) -> None:
        self._workers = workers
        self._base: KvOrigin | None = None
        self._was_updated = False
        self._adapters: dict[int, _Adapter] = {}
        self._last_names: dict[int, str] = {}
        self._generations: Counter[str] = Counter()
        self._last: KvOrigin | None = None
        self._names_given = 0
        self._ask_weights()

    @property
    def have_changed(self) -> bool:
        """Whether weights or an adapter were ever replaced."""
        return self._names_given > 1 or bool(self._generations)

    def mark_weights_stale(self, *, was_updated: bool = False) -> None:
        self._base = None
        self._was_updated |= was_updated

    def mark_adapters_stale(self) -> None:
        self._adapters.clear()

    def known(self, lora: Any, arrived_at: float) -> KvOrigin | None:
        """None if only the workers can tell."""
        if lora is None or self._base is None or self._base is UNKNOWN:
            return self._base
        if (adapter := self._adapters.get(lora.lora_int_id)) is None:
            return None
        # vLLM will read such a request's adapter from its files, which may be new.
        if (lora.load_inplace or not adapter.is_loaded) and adapter.read_at < arrived_at:
            return None
        if not adapter.name:
            return UNKNOWN
        return KvOrigin(self._base.weights, adapter.name, self._generations[adapter.name])

    def current(self, lora: Any, arrived_at: float) -> KvOrigin:
        if (origin := self.known(lora, arrived_at)) is not None:
            return origin
        if self._workers.are_asleep:
            return UNKNOWN
        if self._base is None:
            self._ask_weights()
        if self.known(lora, arrived_at) is None:
            self._ask_adapter(lora)
        return self.known(lora, arrived_at) or UNKNOWN

    def _ask_weights(self) -> None:
        began_at = time.monotonic()
        names = self._workers.call("name_weights", self._was_updated)
        self._base, self._was_updated = KvOrigin(digest(names)) if all(names) else UNKNOWN, False
        seconds = time.monotonic() - began_at
        if self._base != self._last:
            self._last = self._base
            self._names_given += 1
            log.info("kvtier read new weights in %.2f s: %.12s", seconds, self._base.weights)

    def _ask_adapter(self, lora: Any) -> None:
        names: list[AdapterName | None] = []
        for name, worker_metadata in self._workers.call("name_adapter", lora):
            names.append(name)
            self.refresh(worker_metadata)
        found = list(filter(None, names))
        name = digest([one.name for one in found]) if len(found) == len(names) else ""
        is_loaded = bool(name) and all(one.is_loaded for one in found)
        read_at = time.monotonic() if lora.load_inplace or not is_loaded else -math.inf
        self._adapters[lora.lora_int_id] = _Adapter(name, is_loaded, read_at)
        self._last_names[lora.lora_int_id] = name

    def refresh(self, worker_metadata: WorkerMetadata) -> None:
        for number in worker_metadata.changed_adapters:
            if name := self._last_names.pop(number, ""):
                self._generations[name] += 1
        for number in worker_metadata.changed_adapters | worker_metadata.evicted_adapters:
            self._adapters.pop(number, None)

    def is_revoked(self, origin: KvOrigin) -> bool:
        return origin.generation != self._generations[origin.adapter]


class BlockOrigins:
    """vLLM's own caches outlive an update with no reset, and hand old KV to new requests."""

    def __init__(self, manager: Any, geometry: KvCacheGeometry) -> None:
        self._manager = manager
        self._null = manager.block_pool.null_block
        self._origins = [UNKNOWN] * len(manager.block_pool.blocks)
        self._groups = geometry.group_tokens.items()
        self._encoded: dict[str, str] = {}
        """The weights that made each output in vLLM's encoder cache."""

    def mark(self, request: Any, start: int, end: int, origin: KvOrigin) -> None:
        for block in self._blocks(request, start, end):
            self._origins[block.block_id] = origin

    def mark_state(self, block_id: int, origin: KvOrigin) -> None:
        """vLLM may cache a request's recurrent state in a block that is in none of its tables."""
        self._origins[block_id] = origin

    def are_of(self, request: Any, end: int, origin: KvOrigin) -> bool:
        """Whether all that the request starts from, with `end` tokens computed, has this origin."""
        return all(
            block is self._null or self._origins[block.block_id] == origin
            for block in self._blocks(request, 0, end)
        ) and all(
            self._encoded.get(feature.identifier, origin.weights) == origin.weights
            for feature in request.mm_features
        )

    def _blocks(self, request: Any, start: int, end: int) -> Iterator[Any]:
        tables = self._manager.get_blocks(request.request_id).blocks
        for group, size in self._groups:
            yield from tables[group][start // size : -(-end // size)]

    def forget(self) -> None:
        self._origins = [UNKNOWN] * len(self._origins)

    def note_encoded(self, identifier: str, weights: str) -> None:
        self._encoded[identifier] = weights

    def forget_encoded(self, identifiers: list[str] | None = None) -> None:
        for identifier in list(self._encoded) if identifiers is None else identifiers:
            self._encoded.pop(identifier, None)
