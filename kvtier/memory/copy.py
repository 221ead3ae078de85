"""Blocking copies between any view and any pool. Token position p is index p of the view.

A wrong slot raises ValueError before a byte moves. Whether a call returns or raises, no copy is
under way afterwards.
"""

from collections.abc import Sequence

import numpy as np

from kvtier.core.chunks import Run, Slot
from kvtier.memory.gpu.pipelines import pipeline_for
from kvtier.memory.gpu.pool import DevicePool
from kvtier.memory.host_copy import copy_on_host
from kvtier.memory.pool import BufferPool, HostMemory
from kvtier.memory.slices import runs_of, slices_of
from kvtier.memory.views.view import View
from kvtier.threads.interrupts import undoing

Pool = HostMemory | DevicePool


def gather(view: View, arena: Pool, slots: Sequence[Slot], layers: range | None = None) -> None:
    """Copy each slot's tokens `first..end` from the worker's tensors into the pool."""
    _copy(view, arena, slots, layers, to_pool=True)


def scatter(view: View, arena: Pool, slots: Sequence[Slot], layers: range | None = None) -> None:
    """Copy each slot's tokens `first..end` from the pool into the worker's tensors."""
    _copy(view, arena, slots, layers, to_pool=False)


def check_copy(view: View, pool: Pool, slots: Sequence[Slot], *, to_pool: bool) -> None:
    if not to_pool and not view.writable:
        raise ValueError("the view was not checked as a destination")
    if isinstance(pool, DevicePool):
        size_bytes = pool.size_bytes
    else:
        buffer = pool.buffer
        if not buffer.c_contiguous or (to_pool and buffer.readonly):
            raise BufferError("the pool's buffer must be contiguous, and writable for a gather")
        size_bytes = buffer.nbytes
    view.layout.check_slots(slots, size_bytes)


def _copy(
    view: View, pool: Pool, slots: Sequence[Slot], layers: range | None, *, to_pool: bool
) -> None:
    if layers is None:
        layers = range(view.layout.layers)
    elif layers.step != 1 or not 0 <= layers.start <= layers.stop <= view.layout.layers:
        raise ValueError(f"layers is {layers}; expected consecutive ones of {view.layout.layers}")
    check_copy(view, pool, slots, to_pool=to_pool)
    if not layers or all(slot.first == slot.end for slot in slots):
        return
    if pipeline := pipeline_for(view, pool, to_pool=to_pool):
        undoing(lambda: pipeline.submit(view, pool, slots, layers).synchronize(), pipeline.drain)
    elif isinstance(pool, DevicePool):
        _copy_through_host(view, pool, slots, layers, to_pool=to_pool)
    else:
        copy_on_host(view.layout, pool.buffer, slots, layers, to_pool=to_pool)


def _copy_through_host(
    view: View, pool: DevicePool, slots: Sequence[Slot], layers: range, *, to_pool: bool
) -> None:
    sizes = [sum(size for _, size in slot.runs) for slot in slots]
    staging = BufferPool(np.empty(max(sizes), np.uint8))
    for slot, size_bytes in zip(slots, sizes, strict=True):
        slices = list(slices_of(view.layout, [slot], layers, to_pool=to_pool))
        buffers = [staging.buffer[low:high] for _, low, high in slices]
        if not to_pool:
            pool.drain(runs_of(slices), buffers)
        _copy(view, staging, [slot._replace(runs=(Run(0, size_bytes),))], layers, to_pool=to_pool)
        if to_pool:
            pool.fill(runs_of(slices), buffers)
