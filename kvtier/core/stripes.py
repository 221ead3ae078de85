"""Chunks that hold the KV of all ranks of an engine.

Such a spec lists the ranks' layers end to end. A chunk goes layer by layer, so each rank's KV is
one stretch of its bytes: the rank's stripe.
"""

import dataclasses
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from kvtier.core.namespace import Namespace, hash_fields
from kvtier.core.spec import (
    ModelSpec,
    StateTensor,
    is_state,
    layer_block_bytes,
    layer_groups,
    state_bytes,
)


class Stripe(NamedTuple):
    """The bytes `low..high` of a chunk of one block."""

    block_tokens: int
    low: int
    high: int

    def within(self, chunk_tokens: int) -> tuple[int, int]:
        """The same for a chunk of so many tokens."""
        blocks = chunk_tokens // self.block_tokens
        return blocks * self.low, blocks * self.high


def striped(shards: Sequence[ModelSpec]) -> ModelSpec:
    """The spec of chunks with a stripe for each of these paged specs, or state specs."""
    first, *others = shards
    if not others:
        return first
    # Whatever tells one shard's KV from another's must tell the whole apart too.
    keys = (Namespace("", shard, 0).key for shard in shards)
    layout = f"stripes {hash_fields(('shard', key) for key in keys).hex()}"
    whole = dataclasses.replace(first, layout=layout, rank=0, ranks=len(shards))
    if is_state(first):
        state = [StateTensor([state_bytes(shard)], "uint8") for shard in shards]
        return dataclasses.replace(whole, state=state, stripes=[1] * len(shards))
    groups = [group for shard in shards for group in layer_groups(shard)]
    alike = groupby(groups, lambda group: dataclasses.replace(group, layers=1))
    return dataclasses.replace(
        whole,
        layers=sum(shard.layers for shard in shards),
        groups=[dataclasses.replace(one, layers=sum(g.layers for g in run)) for one, run in alike],
        stripes=[shard.layers for shard in shards],
    )


def stripe_count(spec: ModelSpec) -> int:
    return len(spec.stripes) or 1


def stripe_of(spec: ModelSpec, number: int) -> Stripe:
    """A spec with no stripes has the whole chunk as its stripe 0."""
    edges = [0, *accumulate(spec.stripes or [spec.layers or len(spec.state)])]
    low, high = (_bytes_before(spec, layer) for layer in edges[number : number + 2])
    return Stripe(spec.block_tokens, low, high)


def _bytes_before(spec: ModelSpec, layer: int) -> int:
    size_bytes = 0
    for group in layer_groups(spec):
        layers = min(group.layers, layer)
        size_bytes += layers * layer_block_bytes(spec, group)
        layer -= layers
    return size_bytes
