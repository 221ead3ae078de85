"""The interface of a payload transport, at the worker's end."""

from collections.abc import Sequence
from typing import Protocol

from kvtier.core.chunks import Slot
from kvtier.memory.views.view import View
from kvtier.wire.deadline import Deadline


class Transport(Protocol):
    """One connection of a worker. Many threads use it at once; a failure is `Unavailable`."""

    connection: int
    """The daemon's number for it, which every lease names."""

    @property
    def alive(self) -> bool:
        """False once it is closed, at either end. Does not block."""

    def send(self, lease: int, view: View, slots: Sequence[Slot], deadline: Deadline) -> None:
        """Copy the worker's KV into the slots of the lease's current window."""

    def receive(self, lease: int, view: View, slots: Sequence[Slot], deadline: Deadline) -> None:
        """Copy the slots of the lease's current window into the worker's KV."""

    def release(self, lease: int) -> None:
        """End a lease, even one that the daemon has yet to hear of. Never raises."""

    def close(self) -> None:
        """The caller guarantees that no copy is under way."""
