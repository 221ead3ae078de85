"""The `Device` interface on CUDA, through CuPy's thin bindings. The only code that needs a GPU."""

import contextlib
import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any
from uuid import UUID

from cupy.cuda import driver, get_current_stream, nvrtc, runtime  # type: ignore

from kvtier import _native
from kvtier.memory.gpu.device import BLOCK_THREADS, DeviceError, Memory

_REGISTER_PORTABLE = 1
# CUDA clamps this to its highest priority, so that a copy's kernel gets the next free SMs.
_PRIORITY = -100
_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76
_CAPTURE_MODE_RELAXED = 2


@cache
def _libcuda() -> ctypes.PyDLL:
    """For what CuPy lacks, and for calls too short to give up the GIL, which it does in each."""
    return ctypes.PyDLL("libcuda.so.1")


def _call_driver(name: str, *arguments: object) -> None:
    if status := getattr(_libcuda(), name)(*arguments):
        raise RuntimeError(f"{name} gave CUDA error {status}")


def _current_context() -> int | None:
    context = ctypes.c_void_p()
    _call_driver("cuCtxGetCurrent", ctypes.byref(context))
    return context.value


def _swap_context(context: int | None) -> int | None:
    """Gives the one that was current."""
    if (before := _current_context()) != context:
        _call_driver("cuCtxSetCurrent", ctypes.c_void_p(context))
    return before


def _relaxed(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    mode = ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED))
    _call_driver("cuThreadExchangeStreamCaptureMode", mode)
    try:
        return function(*arguments)
    finally:
        _call_driver("cuThreadExchangeStreamCaptureMode", mode)


def compile_kernel(architecture: int) -> bytes:
    """Machine code for, say, 90; or PTX if the device is newer than this NVRTC."""
    known = nvrtc.getSupportedArchs()
    exact = architecture in known
    target = f"sm_{architecture}" if exact else f"compute_{max(known)}"
    program = nvrtc.createProgram(_native.KERNEL_SOURCE, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, ("--std=c++17", f"--gpu-architecture={target}"))
        return bytes(nvrtc.getCUBIN(program) if exact else nvrtc.getPTX(program))
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        raise DeviceError(f"NVRTC can't compile the kernel for {target}: {log}") from error
    finally:
        nvrtc.destroyProgram(program)


class CudaMemory:
    def __init__(self, device: "CudaDevice", address: int, release: Callable[[int], None]) -> None:
        self.address = address
        device.release_with(self, release, address)


class CudaEvent:
    """Its handle is used again: a wait that is already queued keeps to the earlier record."""

    def __init__(self, device: "CudaDevice") -> None:
        self._device = device
        try:
            self.handle = device.spare_events.pop()
        except IndexError:
            flags = runtime.eventDisableTiming | runtime.eventBlockingSync
            self.handle = device.call(runtime.eventCreateWithFlags, flags)
        weakref.finalize(self, device.spare_events.append, self.handle).atexit = False

    def synchronize(self) -> None:
        self._device.call(runtime.eventSynchronize, self.handle)


class CudaStream:
    def __init__(self, device: "CudaDevice", handle: int) -> None:
        self._device = device
        self._handle = handle

    def copy(self, to_address: int, from_address: int, size_bytes: int) -> None:
        kind, stream = runtime.memcpyDefault, self._handle
        self._device.call(runtime.memcpyAsync, to_address, from_address, size_bytes, kind, stream)

    def launch(self, pieces_address: int, count: int, to_pool: bool, blocks: int) -> None:
        values = (ctypes.c_int64 * 3)(pieces_address, count, to_pool)
        first = ctypes.addressof(values)
        pointers = (ctypes.c_void_p * 3)(first, first + 8, first + 16)
        device, stream, arguments = self._device, self._handle, ctypes.addressof(pointers)
        device.call(
            driver.launchKernel, device.kernel, blocks, 1, 1, BLOCK_THREADS, 1, 1, 0, stream,
            arguments, 0,
        )  # fmt: skip

    def record(self) -> CudaEvent:
        event = CudaEvent(self._device)
        self._device.call(runtime.eventRecord, event.handle, self._handle)
        return event

    def wait(self, event: Any) -> None:
        self._device.call(runtime.streamWaitEvent, self._handle, event.handle)


class CudaDevice:
    def __init__(self, index: int, uuid: str) -> None:
        self.uuid = uuid
        self._index = index
        self._pid = os.getpid()
        self.spare_events: list[int] = []
        try:
            before = _current_context()
            runtime.setDevice(index)
            self._context = _swap_context(before)
        except RuntimeError as error:
            raise DeviceError(f"CUDA can't make a context on {uuid}: {error}") from error
        self.pci_address: str = self.call(runtime.deviceGetPCIBusId, index).lower()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call into CUDA on this device, and leave the thread's current device as it was.

        This swaps contexts, since going back with `setDevice` would create one on device 0. In
        the default capture mode, a wait or an allocation would ruin another thread's graph capture.
        """
        if os.getpid() != self._pid:
            raise DeviceError("CUDA does not work after a fork; start workers with spawn")
        try:
            before = _swap_context(self._context)
            try:
                return _relaxed(function, arguments)
            finally:
                _swap_context(before)
        except RuntimeError as error:  # The base of CuPy's errors, and of a missing library's.
            raise DeviceError(f"{function.__name__} failed on {self.uuid}: {error}") from error

    def release_with(self, owner: object, release: Callable[[int], None], handle: int) -> None:
        weakref.finalize(owner, self._release, release, handle).atexit = False

    def _release(self, release: Callable[[int], None], handle: int) -> None:
        # A context that refuses this is lost, and its resources with it.
        with contextlib.suppress(DeviceError):
            self.call(release, handle)

    @cached_property
    def kernel(self) -> int:
        major = self.call(runtime.deviceGetAttribute, _COMPUTE_CAPABILITY_MAJOR, self._index)
        minor = self.call(runtime.deviceGetAttribute, _COMPUTE_CAPABILITY_MINOR, self._index)
        module = self.call(driver.moduleLoadData, self.call(compile_kernel, major * 10 + minor))
        return int(self.call(driver.moduleGetFunction, module, "copy_pieces"))

    def stream(self) -> CudaStream:
        handle = self.call(runtime.streamCreateWithPriority, runtime.streamNonBlocking, _PRIORITY)
        stream = CudaStream(self, handle)
        self.release_with(stream, runtime.streamDestroy, handle)
        return stream

    def compute_stream(self, library: str) -> CudaStream:
        if library == "torch":
            handle = sys.modules["torch"].cuda.current_stream(self._index).cuda_stream
        else:
            handle = self.call(get_current_stream, self._index).ptr
        return CudaStream(self, handle)

    def allocate(self, size_bytes: int) -> CudaMemory:
        # Not from a library's pool: IPC exports only a whole allocation.
        return CudaMemory(self, self.call(runtime.malloc, size_bytes), runtime.free)

    def allocate_pinned(self, size_bytes: int) -> CudaMemory:
        address = self.call(runtime.hostAlloc, size_bytes, runtime.hostAllocPortable)
        return CudaMemory(self, address, runtime.freeHost)

    def register(self, address: int, size_bytes: int) -> CudaMemory:
        self.call(runtime.hostRegister, address, size_bytes, _REGISTER_PORTABLE)
        return CudaMemory(self, address, runtime.hostUnregister)

    def export(self, memory: Memory) -> bytes:
        return bytes(self.call(runtime.ipcGetMemHandle, memory.address))

    def open(self, handle: bytes) -> CudaMemory:
        if len(handle) != 64:
            raise DeviceError(f"a CUDA IPC handle has 64 bytes, not {len(handle)}")
        address = self.call(runtime.ipcOpenMemHandle, handle)
        return CudaMemory(self, address, runtime.ipcCloseMemHandle)


def _uuid_of(index: int) -> str:
    """CuPy does not bind the call that tells the MIG instances of one GPU apart."""
    device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
    _call_driver("cuInit", 0)
    _call_driver("cuDeviceGet", ctypes.byref(device), index)
    _call_driver("cuDeviceGetUuid_v2", raw, device)
    return f"GPU-{UUID(bytes=raw.raw)}"


class Cuda:
    def __init__(self) -> None:
        self._devices: dict[int, CudaDevice] = {}
        self._lock = threading.Lock()

    def uuids(self) -> list[str]:
        try:
            return [_uuid_of(index) for index in range(runtime.getDeviceCount())]
        except (RuntimeError, OSError) as error:
            raise DeviceError(f"CUDA finds no GPU: {error}") from error

    def device(self, index: int) -> CudaDevice:
        if index not in self._devices:
            uuid = self.uuids()[index]
            with self._lock:
                if index not in self._devices:
                    self._devices[index] = CudaDevice(index, uuid)
        return self._devices[index]


CUDA = Cuda()
