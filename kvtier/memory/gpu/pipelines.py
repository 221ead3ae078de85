"""The pipelines between a view on a GPU and a pool.

A device has one pipeline for each direction and kind of pool, which all threads share. That
bounds the GPU memory that kvtier takes from an engine, and a lock is held only to queue work.
All four are made at the device's first copy, so that no later one allocates beside a running model.

Between the host tier and a block pool, whole chunks cross the bus by DMA through two staging
buffers. A kernel moves the blocks between one buffer and the pool while the other is on the bus.
For the gpu tier, that kernel makes the whole copy. vLLM's own offloading makes a DMA copy for each
block of each tensor instead. Large copies fill the bus whatever the block size, at the price of
waiting for free SMs. Streams are non-blocking, and no transfer creates an event or a descriptor.
"""

import threading
from collections.abc import Iterator, Sequence
from itertools import product

from kvtier import _native
from kvtier.core.chunks import Slot
from kvtier.memory.arena import Arena
from kvtier.memory.gpu.device import Device, DeviceError, DeviceEvent, Memory
from kvtier.memory.gpu.pinning import pinning_of
from kvtier.memory.gpu.pool import DevicePool
from kvtier.memory.gpu.tables import PieceTables
from kvtier.memory.pool import HostMemory
from kvtier.memory.slices import Slice, batches_of, runs_of, slices_of
from kvtier.memory.views.view import View

STAGING_BYTES = 32 * 2**20
BUS_COPY_BYTES = 2 * 2**20
"""The least that keeps the bus busy."""
# A staged kernel only has to outrun the bus, so it leaves most SMs to the model.
STAGED_BLOCKS = 32
DIRECT_BLOCKS = 256
# The host cuts the next launch's pieces while this many bytes are copied.
DIRECT_LAUNCH_BYTES = 128 * 2**20

_pipelines: dict[Device, dict[tuple[bool, bool], "CopyPipeline"]] = {}
_pipelines_lock = threading.Lock()


class _Staging:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.emptied: DeviceEvent | None = None


class CopyPipeline:
    def __init__(self, device: Device, *, to_pool: bool, staged: bool) -> None:
        self._device = device
        self._to_pool = to_pool
        self._lock = threading.Lock()
        self._kernels = device.stream()
        self._bus = device.stream() if staged else self._kernels
        self._tables = PieceTables(device, self._kernels, to_pool=to_pool)
        self._staging: list[_Staging] = []
        self._staging_bytes = 0
        if staged:
            try:
                self._allocate_staging(STAGING_BYTES)
            except DeviceError:  # Engines take nearly all of a GPU's memory.
                self._allocate_staging(BUS_COPY_BYTES)

    def _allocate_staging(self, size_bytes: int) -> None:
        self._staging = [_Staging(self._device.allocate(size_bytes)) for _ in range(2)]
        self._staging_bytes = size_bytes

    def submit(
        self, view: View, pool: HostMemory | DevicePool, slots: Sequence[Slot], layers: range
    ) -> DeviceEvent:
        """Queue a copy of checked slots. The caller keeps `view` and `pool` until the event.

        An interrupt can lose the event, and then it keeps them until `drain`.
        """
        with self._lock:
            try:
                for event in view.ready:
                    self._kernels.wait(event)
                if isinstance(pool, DevicePool):
                    self._copy_direct(view.layout, pool, slots, layers)
                    return self._kernels.record()
                slices = slices_of(view.layout, slots, layers, to_pool=self._to_pool)
                for batch in batches_of(slices, self._staging_bytes):
                    self._copy_staged(view.layout, pool, batch, layers)
                return (self._bus if self._to_pool else self._kernels).record()
            except BaseException:
                # Under the lock, since the staging buffers' events may be out of date.
                self.drain()
                raise

    def drain(self) -> None:
        """Block until all that is queued is done."""
        for stream in (self._bus, self._kernels):
            stream.record().synchronize()

    def _copy_direct(
        self, layout: _native.Layout, pool: DevicePool, slots: Sequence[Slot], layers: range
    ) -> None:
        blocks = max((slot.tokens for slot in slots), default=0) // layout.block_tokens
        slot_bytes = blocks * layout.block_bytes(layers.start, layers.stop)
        step = max(DIRECT_LAUNCH_BYTES // max(slot_bytes, 1), 1)
        for at in range(0, len(slots), step):
            some = slots[at : at + step]
            if pieces := _native.cut_direct(
                layout, some, pool.address, pool.size_bytes, layers.start, layers.stop
            ):
                self._tables.launch(pieces, DIRECT_BLOCKS, self._kernels)

    def _copy_staged(
        self, layout: _native.Layout, pool: HostMemory, batch: list[Slice], layers: range
    ) -> None:
        self._staging.reverse()
        staging, kernels, bus = self._staging[0], self._kernels, self._bus
        address = staging.memory.address
        pieces = _native.cut_staged(
            layout, batch, address, self._staging_bytes, layers.start, layers.stop
        )
        if not pieces:
            return
        filler = kernels if self._to_pool else bus
        if staging.emptied:
            filler.wait(staging.emptied)
        if self._to_pool:
            bus.wait(self._tables.launch(pieces, STAGED_BLOCKS, kernels))
            for host, size in self._host_ranges(pool, batch):
                bus.copy(host, address, size)
                address += size
            staging.emptied = bus.record()
        else:
            for host, size in self._host_ranges(pool, batch):
                bus.copy(address, host, size)
                address += size
            # On another stream, the table could queue behind the next batch on the bus.
            staging.emptied = self._tables.launch(pieces, STAGED_BLOCKS, bus)

    def _host_ranges(self, pool: HostMemory, batch: list[Slice]) -> Iterator[tuple[int, int]]:
        base = _native.address_of(pool.buffer)
        pinning = pinning_of(pool, self._device) if isinstance(pool, Arena) else None
        for run in runs_of(batch):
            for offset, size in pinning.cut(*run) if pinning else (run,):
                yield base + offset, size


def pipeline_for(
    view: View, pool: HostMemory | DevicePool, *, to_pool: bool
) -> CopyPipeline | None:
    """None where no kernel reaches both: the view is on the host, or the pool on another GPU."""
    device, staged = view.device, not isinstance(pool, DevicePool)
    if device is None or (isinstance(pool, DevicePool) and pool.device.uuid != device.uuid):
        return None
    with _pipelines_lock:
        if device not in _pipelines:
            _pipelines[device] = {
                (is_save, is_staged): CopyPipeline(device, to_pool=is_save, staged=is_staged)
                for is_save, is_staged in product((False, True), repeat=2)
            }
        return _pipelines[device][to_pool, staged]
