"""A small window's chunks, which travel with a call or its answer. See rpc/call_frames.py."""

from collections.abc import Sequence

import numpy as np

from kvtier.core.chunks import Run, Slot
from kvtier.core.errors import Unavailable
from kvtier.memory import copy
from kvtier.memory.pool import BufferPool
from kvtier.memory.views.view import View
from kvtier.wire.v1 import cache_pb2 as pb


class InlineWindow:
    def __init__(self, window: pb.Window) -> None:
        self._runs: dict[int, tuple[Run]] = {}
        """By each slot's start, where its chunk lies among them all."""
        self.size_bytes = 0
        for slot in window.slots:
            size_bytes = sum(slot.runs[1::2])
            self._runs[slot.start] = (Run(self.size_bytes, size_bytes),)
            self.size_bytes += size_bytes

    def gather(self, view: View, slots: Sequence[pb.Slot]) -> memoryview:
        """`slots` are all of the window's."""
        kv = np.empty(self.size_bytes, np.uint8).data
        copy.gather(view, BufferPool(kv), self._placed(slots))
        return kv

    def scatter(self, kv: memoryview, view: View, slots: Sequence[pb.Slot]) -> None:
        if len(kv) != self.size_bytes:
            raise Unavailable(f"the daemon sent {len(kv)} bytes for slots of {self.size_bytes}")
        copy.scatter(view, BufferPool(kv), self._placed(slots))

    def _placed(self, slots: Sequence[pb.Slot]) -> list[Slot]:
        runs = self._runs
        return [Slot(one.start, one.tokens, one.first, one.end, runs[one.start]) for one in slots]
