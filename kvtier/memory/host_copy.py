"""Copies between tensors in host memory and a host pool, and picks how to."""

import os
from collections.abc import Sequence

from kvtier import _native
from kvtier.core.chunks import Slot
from kvtier.core.errors import InvalidArgument
from kvtier.memory.numa.locality import locality

# Past this many, threads take cores from the model and add little bandwidth.
_MAX_THREADS = 8
_BYTES_PER_THREAD = 2**20
# A smaller copy fits in the cache, where its reader would like to find it.
_STREAM_BYTES = 4 * 2**20


def copy_threads() -> int:
    setting = os.environ.get("KVTIER_COPY_THREADS")
    if not setting:
        return min(len(os.sched_getaffinity(0)), _MAX_THREADS)
    if not setting.isdecimal() or not 1 <= int(setting) <= 256:
        raise InvalidArgument(f"KVTIER_COPY_THREADS is {setting!r}; expected a number, 1 to 256")
    return int(setting)


def copy_on_host(
    layout: _native.Layout,
    pool: memoryview,
    slots: Sequence[Slot],
    layers: range,
    *,
    to_pool: bool,
) -> None:
    blocks = sum(slot.end - slot.first for slot in slots) // layout.block_tokens
    size_bytes = blocks * layout.block_bytes(layers.start, layers.stop)
    # A small copy is over before a thread could move.
    cpus = locality().copy_cpus() if size_bytes >= _BYTES_PER_THREAD else []
    _native.copy(
        layout,
        pool,
        slots,
        layers.start,
        layers.stop,
        to_pool=to_pool,
        threads=max(min(copy_threads(), size_bytes // _BYTES_PER_THREAD), 1),
        stream=size_bytes >= _STREAM_BYTES,
        portable=False,
        cpus=cpus,
    )
