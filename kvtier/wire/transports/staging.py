"""Cuts the chunks of a window, laid end to end, into the segments that a worker moves at once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtier import _native
from kvtier.core.chunks import Run, Slot
from kvtier.memory import copy
from kvtier.memory.pool import BufferPool
from kvtier.memory.views.view import View

# Small enough to stay in the cache between the socket and the tensors.
_STAGING_BYTES = 2 * 2**20
# A copy to a device ends with a wait for it, so there are fewer and larger ones.
_DEVICE_STAGING_BYTES = 16 * 2**20
_DIRECT_BYTES = 64 * 2**20
# For shorter stretches, the kernel's work on each costs more than a second copy.
_MIN_SPAN_BYTES = 1024
# The struct in native/piece.h.
_PIECE = np.dtype(
    [(name, np.int64) for name in ("tensor", "pool", "row_stride", "item_stride")]
    + [(name, np.int32) for name in ("rows", "row_bytes", "item_bytes", "unused")]
)


class StagingBuffer(NamedTuple):
    """Bytes that pass through `data`, which the next segment reuses."""

    view: View
    data: memoryview
    slots: list[Slot]
    layers: range

    def gather(self) -> None:
        copy.gather(self.view, BufferPool(self.data), self.slots, self.layers)

    def scatter(self) -> None:
        copy.scatter(self.view, BufferPool(self.data), self.slots, self.layers)


def chunk_bytes(slot: Slot) -> int:
    return sum(size for _, size in slot.runs)


def check_slots(view: View, slots: Sequence[Slot]) -> None:
    """Raises ValueError unless each slot's chunk has the size that the view implies."""
    view.layout.check_slots(slots, 2**63 - 1)


def staged(view: View, slots: Sequence[Slot]) -> Iterator[StagingBuffer]:
    """Several small chunks in a buffer, and a large one in groups of layers."""
    limit_bytes = _STAGING_BYTES if view.device is None else _DEVICE_STAGING_BYTES
    buffer = np.empty(0, np.uint8)
    for size_bytes, placed, layers in pieces(view, slots, limit_bytes):
        if size_bytes > len(buffer):
            buffer = np.empty(size_bytes, np.uint8)
        yield StagingBuffer(view, buffer.data[:size_bytes], placed, layers)


def pieces(
    view: View, slots: Sequence[Slot], limit_bytes: int
) -> Iterator[tuple[int, list[Slot], range]]:
    """The size, slots and layers of each `StagingBuffer`. Only one layer can be over the limit."""
    for batch in _batches(slots, limit_bytes):
        yield from _stage(view.layout, batch, limit_bytes)


def segments(view: View, slots: Sequence[Slot]) -> Iterator[NDArray[np.int64] | StagingBuffer]:
    """Rows of (address, size) in the tensors themselves, wherever their layout allows."""
    if view.device is not None:
        yield from staged(view, slots)
        return
    for batch in _batches(slots, _DIRECT_BYTES):
        if _is_whole(batch[0]) and (spans := _spans(view.layout, batch)) is not None:
            yield spans
        else:
            yield from staged(view, batch)


def _is_whole(slot: Slot) -> bool:
    return slot.end - slot.first == slot.tokens


def _batches(slots: Sequence[Slot], limit_bytes: int) -> Iterator[list[Slot]]:
    """Whole slots go together. One that is copied in part, or is over the limit, goes alone."""
    batch: list[Slot] = []
    size_bytes = 0
    for slot in slots:
        size_bytes += chunk_bytes(slot)
        if batch and (size_bytes > limit_bytes or not _is_whole(slot) or not _is_whole(batch[0])):
            yield batch
            batch, size_bytes = [], chunk_bytes(slot)
        batch.append(slot)
    if batch:
        yield batch


def _end_to_end(slots: Sequence[Slot]) -> tuple[int, list[Slot]]:
    placed, offset = [], 0
    for slot in slots:
        placed.append(slot._replace(runs=(Run(offset, chunk_bytes(slot)),)))
        offset += chunk_bytes(slot)
    return offset, placed


def _stage(
    layout: _native.Layout, batch: list[Slot], limit_bytes: int
) -> Iterator[tuple[int, list[Slot], range]]:
    total_bytes, placed = _end_to_end(batch)
    if total_bytes <= limit_bytes:
        yield total_bytes, placed, range(layout.layers)
        return
    (slot,) = batch
    blocks = slot.tokens // layout.block_tokens
    edges = [blocks * layout.block_bytes(0, layer) for layer in range(layout.layers + 1)]
    first = 0
    for end in range(1, layout.layers + 1):
        if end == layout.layers or edges[end + 1] - edges[first] > limit_bytes:
            size = edges[end] - edges[first]
            # A slot's runs must cover its chunk. Those of the other layers are never touched.
            before, after = _cover(edges[first], size), _cover(total_bytes - edges[end], size)
            yield size, [slot._replace(runs=(*before, Run(0, size), *after))], range(first, end)
            first = end


def _cover(size_bytes: int, pool_bytes: int) -> list[Run]:
    return [Run(0, pool_bytes)] * (size_bytes // pool_bytes) + [Run(0, size_bytes % pool_bytes)]


def _spans(layout: _native.Layout, batch: list[Slot]) -> NDArray[np.int64] | None:
    return direct_spans(layout, *_end_to_end(batch))


def direct_spans(
    layout: _native.Layout, total_bytes: int, placed: list[Slot]
) -> NDArray[np.int64] | None:
    """Where whole slots, laid end to end, lie in host tensors. None if a copy is faster."""
    cut = _native.cut_direct(layout, placed, 0, total_bytes, 0, layout.layers)
    parts = np.frombuffer(cut, _PIECE)
    rows, row_bytes = parts["rows"], parts["row_bytes"]
    is_solid = (parts["item_bytes"] == row_bytes) & (
        (rows == 1) | (parts["row_stride"] == row_bytes)
    )
    if len(parts) * _MIN_SPAN_BYTES > total_bytes or not is_solid.all():
        return None
    spans = np.column_stack([parts["tensor"], rows * row_bytes])
    return spans[np.argsort(parts["pool"], kind="stable")]
