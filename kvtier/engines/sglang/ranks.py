"""Joins the names of an engine's shards, since each rank's KV depends on all of them."""

import json
from typing import Any, NamedTuple

import torch.distributed as dist

from kvtier.engines.names import digest_settings


class WeightsState(NamedTuple):
    """Those of one rank, or of the whole engine."""

    updates: int
    """How many calls that can change them there have been. Every rank gets the same calls."""
    name: str = ""
    """Empty while they are changing."""
    is_mixed: bool = False
    """SGLang's own caches may hold KV of other weights, which new KV would be computed from."""


class Ranks:
    """They meet in torch's key-value store, where none waits for another.

    A collective would hang a pipeline, whose stages take an update one after the other.
    """

    def __init__(self, store: Any = None, rank: int = 0, size: int = 1) -> None:
        self._store = store
        self._keys = [f"kvtier/weights/{each}" for each in range(size)]
        self._rank = rank
        self._are_all_up = False

    @classmethod
    def of_process(cls) -> "Ranks":
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return cls()
        store = dist.distributed_c10d._get_default_store()
        return cls(store, dist.get_rank(), dist.get_world_size())

    def publish(self, own: WeightsState) -> None:
        if self._store is not None:
            self._store.set(self._keys[self._rank], json.dumps(own))

    def join(self, own: WeightsState) -> WeightsState:
        """The engine's weights. They have no name until every rank has taken the same updates."""
        if self._store is None or not own.name:
            return own
        # Reading a key that is not there would wait for it.
        self._are_all_up = self._are_all_up or self._store.check(self._keys)
        if not self._are_all_up:
            return WeightsState(own.updates)
        shards = [WeightsState(*json.loads(text)) for text in self._store.multi_get(self._keys)]
        if any(shard.updates != own.updates or not shard.name for shard in shards):
            return WeightsState(own.updates)
        name = digest_settings(*(shard.name for shard in shards))
        return WeightsState(own.updates, name, any(shard.is_mixed for shard in shards))
