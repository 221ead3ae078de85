"""Registers an arena with CUDA, so that copies run by DMA and behind the host's back.

Where that fails, the same copies still work: the driver stages them, several times slower.
"""

import logging
import threading
import time
import weakref
from collections.abc import Iterator

from kvtier import _native
from kvtier.core.chunks import Run
from kvtier.core.units import format_size
from kvtier.memory.arena import Arena
from kvtier.memory.gpu.device import Device, DeviceError, Memory
from kvtier.threads.primitives import start_thread

# CUDA stalls the process's other calls while it pins one, for about 0.1 s per GB.
SEGMENT_BYTES = 256 * 2**20
# Between segments, so that those calls get their turn.
_PAUSE_SECONDS = 0.005

_log = logging.getLogger("kvtier")
_pinnings: "weakref.WeakKeyDictionary[Arena, Pinning]" = weakref.WeakKeyDictionary()


class Pinning:
    def __init__(self, arena: Arena, device: Device) -> None:
        self._buffer = arena.buffer
        self.address = _native.address_of(self._buffer)
        self.size_bytes = arena.size_bytes
        self.failure: str | None = None
        self._device = device
        self._segments: dict[int, Memory] = {}
        self._lock = threading.Lock()

    def __del__(self) -> None:
        # Unregister before the buffer is unmapped, or CUDA takes a later mapping for it.
        self._segments.clear()

    def cut(self, offset: int, size_bytes: int) -> Iterator[Run]:
        """Cut a range so that no copy spans two segments, and pin those that it touches."""
        end = offset + size_bytes
        while offset < end:
            segment = offset // SEGMENT_BYTES
            self.pin(segment)
            size = min(end, (segment + 1) * SEGMENT_BYTES) - offset
            yield Run(offset, size)
            offset += size

    def pin(self, segment: int) -> None:
        if self.failure or segment in self._segments:
            return
        with self._lock:
            if self.failure or segment in self._segments:
                return
            offset = segment * SEGMENT_BYTES
            size = min(SEGMENT_BYTES, self.size_bytes - offset)
            try:
                self._segments[segment] = self._device.register(self.address + offset, size)
            except DeviceError as error:
                pinned_bytes = min(len(self._segments) * SEGMENT_BYTES, self.size_bytes)
                failure = (
                    f"only {format_size(pinned_bytes)} of the host tier's "
                    f"{format_size(self.size_bytes)} could be pinned, so GPU copies of the rest "
                    f"are slower; raise the memlock limit or lower host_memory ({error})"
                )
                # Said first: a copy that sees the failure does not wait for this lock.
                _log.warning("%s", failure)
                self.failure = failure


def pinning_of(arena: Arena, device: Device) -> Pinning:
    """The first call starts to pin all of the arena, in the background."""
    pinning = _pinnings.get(arena)
    if pinning is None:
        ours = Pinning(arena, device)
        pinning = _pinnings.setdefault(arena, ours)
        if pinning is ours:
            arguments = weakref.ref(ours), -(-arena.size_bytes // SEGMENT_BYTES)
            start_thread(
                threading.Thread(target=_pin_all, args=arguments, name="kvtier-pin", daemon=True)
            )
    return pinning


def pinning_failure(arena: Arena) -> str | None:
    """Why GPU copies of this arena take the slower path, if some do."""
    pinning = _pinnings.get(arena)
    return pinning.failure if pinning else None


def _pin_all(reference: "weakref.ref[Pinning]", segments: int) -> None:
    for segment in range(segments):
        if (pinning := reference()) is None:
            return
        pinning.pin(segment)
        del pinning
        time.sleep(_PAUSE_SECONDS)
