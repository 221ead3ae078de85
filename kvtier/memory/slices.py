"""Which of a chunk's bytes a copy needs, when they must pass through a staging buffer."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from kvtier import _native
from kvtier.core.chunks import Run, Slot
from kvtier.memory.pool import runs_within

# The fields that matter here, of the struct in native/piece.h.
_PIECE = np.dtype(
    {
        "names": ["pool", "rows", "row_bytes"],
        "formats": [np.int64, np.int32, np.int32],
        "offsets": [8, 32, 36],
        "itemsize": _native.PIECE_BYTES,
    }
)


class Slice(NamedTuple):
    """The bytes `low..high` of a slot's chunk."""

    slot: Slot
    low: int
    high: int


def slices_of(
    layout: _native.Layout, slots: Iterable[Slot], layers: range, *, to_pool: bool
) -> Iterator[Slice]:
    """A read may take more than the slot's tokens, in one large copy. A write takes no more."""
    before = layout.block_bytes(0, layers.start)
    through = layout.block_bytes(0, layers.stop)
    for slot in slots:
        if slot.first == slot.end or not layers:
            continue
        blocks = slot.tokens // layout.block_tokens
        whole = Slice(slot, blocks * before, blocks * through)
        if to_pool and slot.end - slot.first < slot.tokens:
            yield from _exact_slices(layout, whole, layers)
        else:
            yield whole


def _exact_slices(layout: _native.Layout, whole: Slice, layers: range) -> Iterator[Slice]:
    cut = _native.cut_staged(layout, [whole], whole.low, whole.high, layers.start, layers.stop)
    pieces = np.frombuffer(cut, _PIECE)
    pieces = pieces[np.argsort(pieces["pool"])]
    lows = pieces["pool"]
    highs = lows + pieces["rows"] * pieces["row_bytes"]
    gaps = lows[1:] != highs[:-1]
    starts, ends = lows[np.append(True, gaps)], highs[np.append(gaps, True)]
    for low, high in zip(starts.tolist(), ends.tolist(), strict=True):
        yield Slice(whole.slot, low, high)


def batches_of(slices: Iterable[Slice], size_bytes: int) -> Iterator[list[Slice]]:
    """Batches of at most `size_bytes`. Only a slice that is larger than that gets cut."""
    batch: list[Slice] = []
    free_bytes = size_bytes
    for slot, start, end in slices:
        for low in range(start, end, size_bytes):
            high = min(low + size_bytes, end)
            if high - low > free_bytes:
                yield batch
                batch, free_bytes = [], size_bytes
            batch.append(Slice(slot, low, high))
            free_bytes -= high - low
    if batch:
        yield batch


def runs_of(slices: Iterable[Slice]) -> list[Run]:
    """Where the slices lie in their pool, with neighbours joined into one run."""
    runs: list[Run] = []
    for slot, low, high in slices:
        for run in runs_within(slot.runs, low, high):
            if runs and sum(runs[-1]) == run.offset_bytes:
                runs[-1] = Run(runs[-1].offset_bytes, runs[-1].size_bytes + run.size_bytes)
            else:
                runs.append(run)
    return runs
