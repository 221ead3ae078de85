"""All that kvtier asks of a GPU. Any thread may call anything, and a failure is `DeviceError`.

Work on streams and events disturbs no other thread. To allocate, register, open or give back memory
can stall all of them, and wait for all work on the device. No call breaks another's graph capture.
"""

from typing import Protocol

from kvtier.core.errors import Unavailable

BLOCK_THREADS = 512
PIECES_PER_BLOCK = BLOCK_THREADS // 32


class DeviceError(Unavailable):
    """A GPU is absent, or refused a call. No copy is left under way."""


class Memory(Protocol):
    """Given back when it is garbage. The holder keeps it until the work that uses it is done."""

    address: int


class DeviceEvent(Protocol):
    def synchronize(self) -> None:
        """Block until the work that was queued before this event is done."""


class Stream(Protocol):
    """A queue of work. It keeps no order with the host or another stream, except by events."""

    def copy(self, to_address: int, from_address: int, size_bytes: int) -> None:
        """The host's side lies within one registered range, or outside all of them.

        Outside, the call may block until the copy is done.
        """

    def launch(self, pieces_address: int, count: int, to_pool: bool, blocks: int) -> None:
        """Run native/kernel.cu over pieces that are in the device's memory."""

    def record(self) -> DeviceEvent: ...

    def wait(self, event: DeviceEvent) -> None:
        """Hold later work until `event`. Does not block the host."""


class Device(Protocol):
    uuid: str
    """The same in every process, unlike a device's index."""
    pci_address: str
    """As in /sys/bus/pci/devices, such as 0000:3b:00.0."""

    def stream(self) -> Stream:
        """A new one, which the default stream neither waits for nor holds up."""

    def compute_stream(self, library: str) -> Stream:
        """The stream on which `library` now queues the calling thread's work."""

    def allocate(self, size_bytes: int) -> Memory: ...

    def allocate_pinned(self, size_bytes: int) -> Memory: ...

    def register(self, address: int, size_bytes: int) -> Memory:
        """Pin host memory, for every device, for as long as the result lives."""

    def export(self, memory: Memory) -> bytes:
        """An IPC handle to what `allocate` gave."""

    def open(self, handle: bytes) -> Memory:
        """Map what another process exported."""


class Platform(Protocol):
    def uuids(self) -> list[str]:
        """The devices that this process sees, by index. Creates no context."""

    def device(self, index: int) -> Device:
        """The same object each time. The first call creates a context on the device."""
