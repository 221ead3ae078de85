"""Registers an arena with CUDA as it comes into use, so that copies run by DMA and asynchronously.

A copy is right at any stage of that. Where a segment is not pinned, the driver stages its bytes,
which is several times slower and blocks the copying thread.

Pinning is reported to take about 0.1 s per GB, and stalls the process's other CUDA calls, so a
worker pins nothing at start. A thread pins the segments that copies have touched, and the three
after each, and rests nine times as long as each took. A layer-wise copy pins its own first, since a
staged one would block the model's thread until its layer is computed. If CUDA refuses a segment, no
more are tried. When the daemon goes away, all is unpinned with no rests, since the next daemon
needs the memory.
"""

import atexit
import logging
import queue
import threading
import time
import weakref
from collections.abc import Iterable, Iterator

from kvtier import _native
from kvtier.core.chunks import Run
from kvtier.core.units import format_size
from kvtier.memory.arena import SEGMENT_BYTES as BACKED_AHEAD_BYTES
from kvtier.memory.arena import Arena
from kvtier.memory.gpu.device import Device, DeviceError, Memory
from kvtier.threads.primitives import start_thread

# CUDA stalls the process's other calls while it pins one, for about 0.1 s per GB.
SEGMENT_BYTES = 64 * 2**20
# So the thread rests this many times as long afterwards, and the engine's calls get the time.
REST_RATIO = 9
_MAX_REST_SECONDS = 1.0
# New pages are granted in rising order. The daemon has backed only so far past the last of them.
SEGMENTS_AHEAD = BACKED_AHEAD_BYTES // SEGMENT_BYTES - 1

_log = logging.getLogger("kvtier")
_pinnings: "weakref.WeakKeyDictionary[Arena, Pinning]" = weakref.WeakKeyDictionary()
_threads: dict["Pinning", threading.Thread] = {}


class Pinning:
    """Pins the segments that copies touch, and the next few. Any thread may call it."""

    def __init__(self, arena: Arena, device: Device) -> None:
        # Held until all is unregistered, or CUDA would take a later mapping for this one.
        self._buffer = arena.buffer
        self.address = _native.address_of(self._buffer)
        self.size_bytes = arena.size_bytes
        self.failure: str | None = None
        self._device = device
        self._segments: dict[int, Memory] = {}
        self._lock = threading.Lock()
        self._asked: set[int] = set()
        self._queue: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._is_closed = self._is_exiting = False

    @property
    def is_settled(self) -> bool:
        """Whether all that has been asked for is pinned, or never will be."""
        return bool(self.failure) or self._asked.copy() <= self._segments.copy().keys()

    def cut(self, offset: int, size_bytes: int) -> Iterator[Run]:
        """Cut a range so that no copy spans two segments, and have them pinned for later copies."""
        end = offset + size_bytes
        while offset < end:
            segment = offset // SEGMENT_BYTES
            for wanted in range(segment, segment + SEGMENTS_AHEAD + 1):
                if wanted not in self._asked and wanted * SEGMENT_BYTES < self.size_bytes:
                    self._queue.put(wanted)
                    self._asked.add(wanted)
            size = min(end, (segment + 1) * SEGMENT_BYTES) - offset
            yield Run(offset, size)
            offset += size

    def pin_now(self, runs: Iterable[Run]) -> None:
        """On the calling thread, for copies that must not block it later."""
        for run in runs:
            for offset, _ in self.cut(*run):
                self._pin(offset // SEGMENT_BYTES)

    def _pin(self, segment: int) -> None:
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
                self._fail(f"raise the memlock limit or lower host_memory ({error})")

    def _fail(self, advice: str) -> None:
        pinned_bytes = min(len(self._segments) * SEGMENT_BYTES, self.size_bytes)
        failure = (
            f"only {format_size(pinned_bytes)} of the host tier's {format_size(self.size_bytes)} "
            f"could be pinned, so GPU copies of the rest are slower; {advice}"
        )
        # Logged first, so that no status shows a failure of which the log says nothing.
        _log.warning("%s", failure)
        self.failure = failure

    def start(self, arena: Arena) -> None:
        """Pin in the background until `arena` is garbage, and then unpin there."""
        thread = _threads[self] = threading.Thread(target=self._run, name="kvtier-pin", daemon=True)
        weakref.finalize(arena, self.close).atexit = False
        if not start_thread(thread):
            del _threads[self]
            self._fail("raise the process's limit on threads")

    def close(self, *, is_exiting: bool = False) -> None:
        """Takes no lock, since the garbage collector calls it. An exit needs no unpinning."""
        self._is_exiting |= is_exiting
        self._is_closed = True
        self._queue.put(None)

    def _run(self) -> None:
        while (segment := self._queue.get()) is not None and not self._is_closed:
            began = time.monotonic()
            self._pin(segment)
            time.sleep(min((time.monotonic() - began) * REST_RATIO, _MAX_REST_SECONDS))
        # With no rests, since a daemon that restarts needs this memory.
        while self._segments and not self._is_exiting:
            self._segments.popitem()
        if not self._segments:
            del _threads[self]


def pinning_of(arena: Arena, device: Device) -> Pinning:
    pinning = _pinnings.get(arena)
    if pinning is None:
        ours = Pinning(arena, device)
        pinning = _pinnings.setdefault(arena, ours)
        if pinning is ours:
            ours.start(arena)
    return pinning


def pinning_failure(arena: Arena) -> str | None:
    """Why GPU copies of this arena take the slower path, if some do."""
    pinning = _pinnings.get(arena)
    return pinning.failure if pinning else None


def pinnings() -> list[Pinning]:
    """Those of this process, with any that are still being unpinned."""
    return list(_threads)


@atexit.register
def _end_threads() -> None:
    """A thread that is inside CUDA while Python shuts down can crash the process."""
    for pinning, thread in _threads.copy().items():
        pinning.close(is_exiting=True)
        if thread.is_alive():
            thread.join()
