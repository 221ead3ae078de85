"""A small window's chunks, which travel with a call or its answer. See rpc/call_frames.py."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvtier.core.chunks import Run, Slot
from kvtier.memory import copy
from kvtier.memory.pool import BufferPool
from kvtier.memory.views.view import View
from kvtier.wire.rpc.call_frames import MAX_KV_BYTES
from kvtier.wire.sockets.base import IoVector
from kvtier.wire.transports.staging import check_slots, direct_spans
from kvtier.wire.v1 import cache_pb2 as pb

# Less is copied sooner than its place in the tensors is worked out.
_MIN_DIRECT_BYTES = 256 * 2**10


def is_small(window: pb.Window) -> bool:
    """For a save's window, none of whose chunks is larger than the first."""
    slots = window.slots
    return bool(slots) and len(slots) * sum(slots[0].runs[1::2]) <= MAX_KV_BYTES


class InlineWindow:
    """It keeps the memory of its vector alive."""

    def __init__(self, window: pb.Window) -> None:
        self._slots: dict[int, Slot] = {}
        """By start. Their runs say where each chunk lies among them all."""
        self.size_bytes = 0
        for slot in window.slots:
            start, size_bytes = slot.start, sum(slot.runs[1::2])
            runs = (Run(self.size_bytes, size_bytes),)
            self._slots[start] = Slot(start, slot.tokens, slot.first, slot.end, runs)
            self.size_bytes += size_bytes
        self._buffer: BufferPool | None = None

    def source(self, view: View) -> IoVector:
        if (spans := self._spans(view)) is not None:
            return IoVector(spans, receive=False)
        self._buffer = BufferPool(np.empty(self.size_bytes, np.uint8))
        copy.gather(view, self._buffer, list(self._slots.values()))
        return IoVector.over([self._buffer.buffer], receive=False)

    def destination(self, view: View | None) -> IoVector:
        """`view` is where all slots go, if that is known. Then they may be received into it."""
        if view is not None and view.writable and (spans := self._spans(view)) is not None:
            return IoVector(spans, receive=True)
        self._buffer = BufferPool(np.empty(self.size_bytes, np.uint8))
        return IoVector.over([self._buffer.buffer], receive=True)

    def scatter(self, view: View, slots: Sequence[pb.Slot]) -> None:
        """Once the destination is filled. The caller may have narrowed the slots."""
        if self._buffer is not None:
            known = self._slots
            placed = [Slot(s.start, s.tokens, s.first, s.end, known[s.start].runs) for s in slots]
            copy.scatter(view, self._buffer, placed)

    def _spans(self, view: View) -> NDArray[np.int64] | None:
        if view.device is not None or self.size_bytes < _MIN_DIRECT_BYTES:
            return None
        slots = list(self._slots.values())
        if any(slot.end - slot.first != slot.tokens for slot in slots):
            return None
        check_slots(view, slots)
        return direct_spans(view.layout, self.size_bytes, slots)
