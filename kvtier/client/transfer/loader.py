"""An open restore's windows, and their copies into the worker's KV."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvtier.client.connection.lease import ClientLease
from kvtier.memory.views.view import View
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1 import cache_pb2 as pb


class LoadedSpan(NamedTuple):
    first: int
    end: int
    tier: str


@dataclass
class WindowLoader:
    lease: ClientLease
    view: View
    response: pb.RestoreResponse
    deadline: Deadline

    def windows(self, computed: Callable[[], int]) -> Iterator[Sequence[pb.Slot]]:
        """Asking for the next gives the last one back. Nothing before `computed()` is needed."""
        window = self.response.window
        while True:
            yield window.slots
            if window.last:
                return
            request = pb.AdvanceRequest(
                lease=self.lease.id, window=window.number, computed=computed()
            )
            window = self.lease.read(request, pb.Window, self.deadline)

    def copy(
        self, slots: Sequence[pb.Slot], within_seconds: float | None = None
    ) -> list[LoadedSpan]:
        if slots:
            deadline = self.deadline.within(within_seconds) if within_seconds else self.deadline
            self.lease.receive(self.view, slots, deadline)
        return [LoadedSpan(slot.first, slot.end, slot.tier) for slot in slots]
