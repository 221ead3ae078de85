"""Joins caches of one row into a batch that is padded on the left, and takes a row out again."""

from collections.abc import Sequence

import torch

from kvtier.engines.transformers.caches.buffers import SPARE_TOKENS, KvBuffer
from kvtier.engines.transformers.caches.live import LiveCache
from kvtier.engines.transformers.caches.tree import leaf_at


def join(rows: Sequence[LiveCache], paddings: Sequence[int], length: int) -> LiveCache:
    """Each row has `length` less its padding in tokens, which may be none."""
    layout = rows[0].layout
    buffers = [
        _join_buffers(layer, paddings, length)
        for layer in zip(*(row.buffers for row in rows), strict=True)
    ]
    state = {
        path: torch.cat(
            [
                leaf_at(row.cache, path)
                if padding < length
                else torch.zeros(one.shape, dtype=one.dtype, device=layout.device)
                for row, padding in zip(rows, paddings, strict=True)
            ]
        )
        for path, one in layout.state.items()
    }
    batch = LiveCache(layout, buffers)
    batch.assemble(length, state)
    return batch


def take(batch: LiveCache, row: int, padding: int, *, was_whole: bool) -> LiveCache:
    """Its KV stays in the batch's memory, which later steps only add to."""
    assert batch.length is not None
    buffers = []
    for joined in batch.buffers:
        start = max(joined.first if was_whole else joined.first_visible, padding)
        pair = [side[row : row + 1] for side in joined.between(start, joined.length)]
        buffers.append(KvBuffer(pair, joined.window, 0, start - padding, joined.length - padding))
    state = {path: leaf_at(batch.cache, path)[row : row + 1].clone() for path in batch.layout.state}
    taken = LiveCache(batch.layout, buffers)
    taken.assemble(batch.length - padding, state)
    taken.release()
    return taken


def _join_buffers(rows: Sequence[KvBuffer], paddings: Sequence[int], length: int) -> KvBuffer:
    placed = list(zip(rows, paddings, strict=True))
    whole = [row.whole_tokens + padding for row, padding in placed if not row.first]
    joined = KvBuffer((), rows[0].window, max(whole, default=0), length=length)
    joined.first = min(joined.first_visible, *(row.first + padding for row, padding in placed))
    tokens = length - joined.first + SPARE_TOKENS
    # Padding is masked, but a NaN in it would still reach the output.
    joined.pair = [
        side.new_zeros((len(rows), side.shape[1], tokens, side.shape[3])) for side in rows[0].pair
    ]
    for index, (row, padding) in enumerate(placed):
        into = joined.between(row.first + padding, length)
        for side, held in zip(into, row.between(row.first, row.length), strict=True):
            side[index] = held[0]
    return joined
