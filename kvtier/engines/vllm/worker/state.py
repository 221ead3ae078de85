"""A worker's part of a snapshot: a block of each recurrent layer, and one of each attention layer.

The attention block is that of the snapshot's last token. Chunks hold only whole blocks, and a
hybrid's are hundreds of tokens long.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kvtier import ModelSpec
from kvtier.client.connectors.ranks import Snapshot
from kvtier.engines.vllm.messages import BlockCopy, SnapshotBlocks


@dataclass(frozen=True)
class StateShard:
    part: int
    spec: ModelSpec
    pools: dict[int, list[Any]]
    """By KV cache group, as `in_memory_order` gives them."""

    @property
    def layers(self) -> list[Any]:
        return [pool for pools in self.pools.values() for pool in pools]

    def snapshot(self, position: int, blocks: SnapshotBlocks) -> Snapshot:
        """As in `Shard.paged`, the caller has waited for the last step that used these blocks."""
        tensors = [pool[blocks[group]] for group, pools in self.pools.items() for pool in pools]
        return Snapshot(position, tensors, idle=True)

    def copy(self, copies: Sequence[BlockCopy]) -> None:
        """On the engine's own stream, so between the pass before and the pass after."""
        sources = [pool[one.source] for one in copies for pool in self.pools[one.group]]
        targets = [pool[one.target] for one in copies for pool in self.pools[one.group]]
        # A pipeline stage may have no recurrent layer.
        if sources:
            with torch.inference_mode():
                torch._foreach_copy_(targets, sources)


def in_memory_order(pool: Any) -> Any:
    """As bytes, with a block's axes in the order in which they lie, so that they copy as one."""
    axes = sorted(range(1, pool.ndim), key=lambda axis: (pool.shape[axis] > 1, -pool.stride(axis)))
    return pool.permute(0, *axes).view(torch.uint8)
