"""The gpu tier's memory. The daemon owns it and workers map it, so a dead worker strands none."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kvtier import _native
from kvtier.core.chunks import Run
from kvtier.core.units import format_size
from kvtier.memory.arena import Arena
from kvtier.memory.gpu.device import Device, DeviceError, Memory
from kvtier.memory.gpu.devices import find_device
from kvtier.memory.gpu.pinning import pinning_of
from kvtier.memory.pool import check_runs, runs_within


class PoolHandle(NamedTuple):
    """What another process needs to map a pool."""

    uuid: str
    ipc_handle: bytes
    size_bytes: int


class DevicePool:
    """As with an arena, the memory goes with the last reference. Any thread may copy."""

    def __init__(
        self, device: Device, memory: Memory, size_bytes: int, arena: Arena | None = None
    ) -> None:
        self.device = device
        self.address = memory.address
        self.size_bytes = size_bytes
        self._memory = memory
        self._pinning = pinning_of(arena, device) if arena else None
        self._streams = {to_device: device.stream() for to_device in (True, False)}

    @classmethod
    def create(cls, uuid: str, size_bytes: int, arena: Arena | None = None) -> "DevicePool":
        """Name `arena` if `fill` and `drain` will be given views of it, so that they get pinned."""
        device = find_device(uuid)
        try:
            memory = device.allocate(size_bytes)
        except DeviceError as error:
            raise DeviceError(
                f"{uuid} has no room for a pool of {format_size(size_bytes)}; "
                f"lower gpu_memory ({error})"
            ) from error
        return cls(device, memory, size_bytes, arena)

    @classmethod
    def attach(cls, handle: PoolHandle) -> "DevicePool":
        """Map the daemon's pool. This creates a context on its GPU, if there is none yet."""
        device = find_device(handle.uuid)
        return cls(device, device.open(handle.ipc_handle), handle.size_bytes)

    def export(self) -> PoolHandle:
        return PoolHandle(self.device.uuid, self.device.export(self._memory), self.size_bytes)

    def fill(self, runs: Iterable[Run], source: Sequence[memoryview]) -> None:
        """Copy host memory into the runs, and block until it is there."""
        self._copy(runs, source, to_device=True)

    def drain(self, runs: Iterable[Run], into: Sequence[memoryview]) -> None:
        """Copy the runs into host memory, and block until they are there."""
        if any(buffer.readonly for buffer in into):
            raise ValueError("a buffer is read-only")
        self._copy(runs, into, to_device=False)

    def _copy(self, runs: Iterable[Run], buffers: Sequence[memoryview], *, to_device: bool) -> None:
        runs = check_runs(runs, self.size_bytes)
        if not all(buffer.c_contiguous for buffer in buffers):
            raise ValueError("a buffer is not contiguous")
        if sum(size for _, size in runs) != sum(buffer.nbytes for buffer in buffers):
            raise ValueError("the runs and the buffers differ in size")
        stream, done = self._streams[to_device], 0
        try:
            for host, host_bytes in self._host_ranges(buffers):
                for offset, size in runs_within(runs, done, done + host_bytes):
                    ours = self.address + offset
                    stream.copy(*((ours, host) if to_device else (host, ours)), size)
                    host += size
                done += host_bytes
        finally:
            stream.record().synchronize()

    def _host_ranges(self, buffers: Sequence[memoryview]) -> Iterator[tuple[int, int]]:
        pinning = self._pinning
        for buffer in buffers:
            address = _native.address_of(buffer)
            if pinning and 0 <= address - pinning.address < pinning.size_bytes:
                for offset, size in pinning.cut(address - pinning.address, buffer.nbytes):
                    yield pinning.address + offset, size
            else:
                yield address, buffer.nbytes
