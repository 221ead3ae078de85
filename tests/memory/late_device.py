"""A stand-in for a GPU, whose work runs late and out of order unless it is waited for.

Nothing runs until some thread synchronizes. Then streams take turns in a random order that only
events constrain, and stop as soon as that thread's event is done. Device memory is a memfd, so
IPC works between real processes. The kernel is the real one, compiled for the host.

It keeps CUDA's rules on what else waits. Threads share one default stream. A copy of pageable
memory blocks its thread. Calls that can stall a whole device are listed in `stalls`.

In a test:    with installed() as platform: kv = platform.device(0).empty(shape, dtype)
In a daemon:  python -m tests.memory.late_device kvtier.cli.serve:main serve --gpu-memory 8MiB
"""

import contextlib
import ctypes
import functools
import importlib
import mmap
import os
import random
import subprocess
import sys
import tempfile
import threading
import weakref
from collections import deque
from unittest import mock

import numpy as np

from kvtier import _native, memfd
from kvtier.memory.gpu import devices, pipelines
from kvtier.memory.gpu.device import BLOCK_THREADS, DeviceError
from kvtier.memory.views import tensors

UUIDS = ("test-device-0", "test-device-1")

_ENTRY = """
extern "C" void run(const kvtier::Piece* pieces, long long count, int to_pool, int threads) {
    for (int thread = threads - 1; thread >= 0; --thread)
        kvtier::copy_share(pieces, count, to_pool, thread, threads);
}
"""


@functools.cache
def host_kernel():
    # A GPU faults on a misaligned word, so here one traps.
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing"]
    flags += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    with tempfile.TemporaryDirectory() as folder:
        source, path = _native.KERNEL_SOURCE + _ENTRY, f"{folder}/kernel.so"
        command = [os.environ.get("CXX", "c++"), *flags, "-x", "c++", "-", "-o", path]
        subprocess.run(command, input=source, text=True, check=True)
        run = ctypes.CDLL(path).run
    run.argtypes = [ctypes.c_void_p, ctypes.c_longlong, ctypes.c_int, ctypes.c_int]
    return run


class DeviceArray(np.ndarray):
    """A tensor on the stand-in. Reading it from the host waits for nothing."""

    def __array_finalize__(self, parent):
        self.gpu = getattr(parent, "gpu", None)


class Range:
    def __init__(self, address, size_bytes, owner=None):
        self.address, self.size_bytes, self.owner = address, size_bytes, owner

    def holds(self, address, size_bytes):
        return 0 <= address - self.address <= self.size_bytes - size_bytes

    def meets(self, address, size_bytes):
        return address < self.address + self.size_bytes and self.address < address + size_bytes


class LateEvent:
    def __init__(self, stream):
        self.stream, self.position = stream, stream.done + len(stream.queue)

    @property
    def done(self):
        return self.stream.done >= self.position

    def synchronize(self):
        self.stream.device.platform.run_until(self)


class LateStream:
    def __init__(self, device, is_compute=False):
        self.device, self.is_compute = device, is_compute
        self.queue, self.done = deque(), 0

    def enqueue(self, work):
        """Queue a function, as a model queues a kernel; or an event to wait for."""
        platform = self.device.platform
        with platform.lock:
            self.queue.append(work)
            platform.busy[self] = None

    def runnable(self):
        return not isinstance(self.queue[0], LateEvent) or self.queue[0].done

    def copy(self, to_address, from_address, size_bytes):
        platform = self.device.platform
        platform.fail_if_asked("copy")
        ends = [platform.kind_of(address, size_bytes) for address in (from_address, to_address)]
        assert "device" in ends, "neither end of a copy is within one device allocation"
        platform.copies.append((*ends, size_bytes))

        def work():
            for address, kind in zip((from_address, to_address), ends, strict=True):
                # Pageable memory may have been registered since.
                if kind != "pageable":
                    assert platform.kind_of(address, size_bytes) == kind, "freed before its copy"
            ctypes.memmove(to_address, from_address, size_bytes)

        self.enqueue(work)
        if "pageable" in ends:
            self.synchronize()

    def launch(self, pieces_address, count, to_pool, blocks):
        platform = self.device.platform
        platform.fail_if_asked("launch")
        assert blocks > 0
        kernel = host_kernel()

        def work():
            assert platform.kind_of(pieces_address, count * _native.PIECE_BYTES) == "device"
            kernel(pieces_address, count, to_pool, blocks * BLOCK_THREADS)

        self.enqueue(work)

    def record(self):
        with self.device.platform.lock:
            return LateEvent(self)

    def wait(self, event):
        self.enqueue(event)

    def synchronize(self):
        self.record().synchronize()


class LateDevice:
    def __init__(self, platform, index):
        self.platform, self.index, self.uuid = platform, index, platform.uuids()[index]
        self.pci_address = ""
        self._local = threading.local()
        self._default_stream = LateStream(self, is_compute=True)

    def stream(self):
        return LateStream(self)

    def compute_stream(self, library=None):
        """As in torch and CuPy, all threads share the default stream until they pick another."""
        return getattr(self._local, "stream", self._default_stream)

    def pick_new_stream(self):
        self._local.stream = LateStream(self, is_compute=True)

    def empty(self, shape, dtype=np.uint8):
        array = np.empty(shape, dtype).view(DeviceArray)
        array.gpu = self.index
        return array

    def _map(self, fd, kind):
        memory = mmap.mmap(fd, 0)
        mapped = Range(_native.address_of(memory), len(memory), memory)
        mapped.fd = fd
        weakref.finalize(mapped, os.close, fd)
        return self._track(mapped, kind)

    def _track(self, memory, kind):
        stalls = self.platform.stalls
        stalls.append(f"take {kind}")
        weakref.finalize(memory, stalls.append, f"give back {kind}")
        with self.platform.ranges_lock:
            self.platform.ranges[memory] = kind
        return memory

    def _allocate(self, size_bytes, kind):
        fd = memfd.create("late-device")
        os.ftruncate(fd, size_bytes)
        return self._map(fd, kind)

    def allocate(self, size_bytes):
        if size_bytes > self.platform.largest_allocation_bytes:
            raise DeviceError("out of memory")
        return self._allocate(size_bytes, "device")

    def allocate_pinned(self, size_bytes):
        return self._allocate(size_bytes, "pinned")

    def register(self, address, size_bytes):
        with self.platform.ranges_lock:
            self.platform.fail_if_asked("register")
            assert self.platform.kind_of(address, size_bytes) == "pageable", "registered twice"
            return self._track(Range(address, size_bytes), "registered")

    def export(self, memory):
        self.platform.fail_if_asked("export")
        return f"{os.getpid()}/fd/{memory.fd}".encode()

    def open(self, handle):
        self.platform.fail_if_asked("open")
        try:
            return self._map(os.open(f"/proc/{handle.decode()}", os.O_RDWR), "device")
        except OSError as error:
            raise DeviceError(f"invalid IPC handle: {error}") from error


class LatePlatform:
    def __init__(self, uuids=UUIDS, seed=0):
        self._uuids, self._random = list(uuids), random.Random(seed)
        self.lock = threading.RLock()
        self.busy = {}
        """The streams that have work queued."""
        self.ranges = weakref.WeakKeyDictionary()
        # Apart from `lock`, which a test may hold while it waits for the thread that pins.
        self.ranges_lock = threading.RLock()
        self.contexts = {}
        self.copies = []
        """(from, to, size_bytes). An end is device, pinned, registered or pageable."""
        self.stalls = []
        """What was taken or given back: device, pinned or registered memory."""
        self.fail_after = {}
        """Calls that succeed before all fail, by name: copy, launch, register, export, open."""
        self.largest_allocation_bytes = 2**40

    def uuids(self):
        if not self._uuids:
            raise DeviceError("there is no device")
        return self._uuids

    def device(self, index):
        with self.lock:
            if index not in self.contexts:
                self.contexts[index] = LateDevice(self, index)
            return self.contexts[index]

    def fail_if_asked(self, call):
        if call in self.fail_after:
            self.fail_after[call] -= 1
            if self.fail_after[call] < 0:
                raise DeviceError(f"{call} was refused")

    def kind_of(self, address, size_bytes):
        with self.ranges_lock:
            for known, kind in list(self.ranges.items()):
                if known.meets(address, size_bytes):
                    assert known.holds(address, size_bytes), f"a copy leaves its {kind} range"
                    return kind
        return "pageable"

    def run_until(self, event):
        with self.lock:
            # A model's work comes last, unless it is what the host waits for. The awaited stream
            # often comes first, which is the worst case for a missing wait.
            ranks = {stream: stream.is_compute + self._random.random() for stream in self.busy}
            ranks[event.stream] = self._random.choice([-1, 1])
            while not event.done:
                stream = min(filter(LateStream.runnable, self.busy), key=ranks.get)
                work = stream.queue.popleft()
                stream.done += 1
                if not stream.queue:
                    del self.busy[stream]
                if not isinstance(work, LateEvent):
                    work()


def _read_device_array(array):
    return _native.address_of(array), ("cupy", array.shape, array.strides, array.dtype, array.gpu)


@contextlib.contextmanager
def installed(uuids=UUIDS, seed=0):
    """Put the stand-in in CUDA's place, in this process."""
    platform, real_reader = LatePlatform(uuids, seed), tensors._reader

    def reader(kind):
        return _read_device_array if kind is DeviceArray else real_reader(kind)

    with (
        mock.patch.object(devices, "platform", lambda: platform),
        mock.patch.object(tensors, "_reader", reader),
        mock.patch.object(pipelines, "_pipelines", {}),
    ):
        yield platform


if __name__ == "__main__":
    module, _, function = sys.argv.pop(1).partition(":")
    with installed():
        sys.exit(getattr(importlib.import_module(module), function)())
