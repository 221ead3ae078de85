"""Checks that CuPy reaches the GPUs, and can pin memory and run the copy kernel."""

import os
import struct

from kvtier import _native
from kvtier.cli.doctor.finding import Outcomes
from kvtier.memory.arena import Arena
from kvtier.memory.gpu import devices
from kvtier.memory.gpu.device import DeviceError

_TRIAL_BYTES = 2**16
# As in native/piece.h.
_PIECE = struct.Struct("4q3i4x")


def check_gpus(has_driver: bool, is_needed: bool) -> Outcomes:
    """A daemon needs CUDA only for a gpu tier, and an engine wherever there is a driver."""
    try:
        uuids = devices.device_uuids()
    except DeviceError as error:
        if is_needed:
            raise
        if has_driver:
            yield "warn", f"a daemon without a gpu tier can do here, but not a GPU worker: {error}"
        else:
            yield "skip", "this machine has no NVIDIA driver, so KV is copied on the CPU"
        return
    # Only the first, since a context takes memory from the engine that runs there.
    device, arena = devices.find_device(uuids[0]), Arena.create(2 * _TRIAL_BYTES)
    arena.buffer[:_TRIAL_BYTES] = sent = os.urandom(_TRIAL_BYTES)
    address, stream = _native.address_of(arena.buffer), device.stream()
    pinned, memory = device.register(address, arena.size_bytes), device.allocate(3 * _TRIAL_BYTES)
    source, target, table = (memory.address + part * _TRIAL_BYTES for part in range(3))
    _PIECE.pack_into(arena.buffer, _TRIAL_BYTES, source, target, 0, 0, 1, *[_TRIAL_BYTES] * 2)
    stream.copy(source, address, _TRIAL_BYTES)
    stream.copy(table, address + _TRIAL_BYTES, _PIECE.size)
    stream.launch(table, 1, to_pool=True, blocks=1)
    stream.copy(address + _TRIAL_BYTES, target, _TRIAL_BYTES)
    stream.record().synchronize()
    del pinned
    if arena.buffer[_TRIAL_BYTES:] != sent:
        raise DeviceError(f"a copy to {uuids[0]} and back changed the bytes; check its driver")
    yield (
        "ok",
        f"CUDA finds {len(uuids)}. The first pins shared memory, copies, and runs the kernel",
    )
