"""Keeps the daemon's resident memory close to what it uses, where malloc is glibc's.

By default glibc gives nearly each thread a heap of its own, and each heap keeps the buffers that
the codec, S3 and gRPC have freed in it. After 2 GB had passed through those, a daemon
at rest kept 209 MiB. With one heap and a trim every 10 s it kept 131, and with either alone 155 to
176, at no cost in processor time that showed.
"""

import asyncio
import ctypes
import os
import time

from kvtier.eventloop.periodic import pause

_M_ARENA_MAX = -8
_TRIM_SECONDS = 10.0
_LEAST_CPU_SECONDS = 0.1

_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "gnu_get_libc_version")


def use_one_arena() -> None:
    """It binds only those that start afterwards."""
    if _IS_GLIBC and "MALLOC_ARENA_MAX" not in os.environ:
        _libc.mallopt(_M_ARENA_MAX, 1)


def trim() -> None:
    """Give the free pages back to the kernel."""
    if _IS_GLIBC:
        _libc.malloc_trim(ctypes.c_size_t(0))


async def keep_trimming() -> None:
    """Seldom, so that a stream of writes does not fault its buffers in again and again."""
    trimmed_at = time.process_time()
    while True:
        await pause(_TRIM_SECONDS)
        if time.process_time() - trimmed_at >= _LEAST_CPU_SECONDS:
            await asyncio.to_thread(trim)
            trimmed_at = time.process_time()
