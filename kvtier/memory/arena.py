"""The host tier's memory: one sealed memfd that the daemon and its local workers all map."""

import fcntl
import os
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path

from kvtier import _native
from kvtier.core.chunks import Run
from kvtier.core.errors import StartupError, Unavailable
from kvtier.core.units import format_size
from kvtier.memory.available import available_memory
from kvtier.memory.pool import slice_runs

# Small, because the kernel holds up this process's mmap calls while it faults one in.
_PREFAULT_BYTES = 8 * 2**20

_arenas: "weakref.WeakSet[Arena]" = weakref.WeakSet()


class Arena:
    """There is no `close`: the memory goes with the last reference, so no copy outlives it.

    A forked child gets neither the mapping nor the file descriptor.
    """

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._close_fd = weakref.finalize(self, os.close, fd)
        self._close_fd.atexit = False
        _arenas.add(self)
        try:
            os.set_inheritable(fd, False)
            self.size_bytes = os.fstat(fd).st_size
            self._mapping = _native.Mapping(fd, self.size_bytes)
        except (OSError, ValueError):
            self._close_fd()
            raise

    @classmethod
    def create(
        cls, size_bytes: int, *, proc_root: Path = Path("/proc"), sys_root: Path = Path("/sys")
    ) -> "Arena":
        """Take the memory now, so that no later write can fail for the lack of it."""
        if size_bytes <= 0:
            raise StartupError(f"host_memory is {size_bytes} bytes; it must be more than 0")
        needs = f"the host tier needs {format_size(size_bytes)} ({size_bytes} bytes)"
        available = available_memory(proc_root, sys_root)
        if available and size_bytes > available.size_bytes:
            raise StartupError(
                f"{needs}, but there is room for {format_size(available.size_bytes)} "
                f"({available.size_bytes} bytes), going by {available.bound_by}. "
                "Lower host_memory (--host-memory), or give the daemon more memory."
            )
        try:
            return cls(_allocate(size_bytes))
        except OSError as error:
            raise StartupError(
                f"{needs}, but the kernel refused: {error}. Lower host_memory (--host-memory), "
                "or raise the process's limits."
            ) from error

    @classmethod
    def attach(cls, fd: int) -> "Arena":
        """Map the daemon's arena. This owns `fd` from now on, even if it raises `OSError`."""
        return cls(fd)

    @property
    def fd(self) -> int:
        self._check_process()
        return self._fd

    @property
    def buffer(self) -> memoryview:
        self._check_process()
        return memoryview(self._mapping)

    def views(self, runs: Iterable[Run]) -> list[memoryview]:
        return slice_runs(self.buffer, runs)

    def prefault(self, stop: threading.Event) -> None:
        """Map every page, lowest first, since a first touch costs many times a copy.

        Blocks until that is done or `stop` is set. Others may use the arena meanwhile.
        """
        self._check_process()
        for offset in range(0, self.size_bytes, _PREFAULT_BYTES):
            if stop.is_set():
                return
            self._mapping.populate(offset, min(_PREFAULT_BYTES, self.size_bytes - offset))

    def _check_process(self) -> None:
        if not self._close_fd.alive:
            raise Unavailable("this arena was mapped before a fork; the child must connect anew")


def _allocate(size_bytes: int) -> int:
    fd = os.memfd_create("kvtier-arena", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(fd, size_bytes)
        # A disk reads into huge pages over twice as fast, and a worker maps them at once.
        _native.Mapping(fd, size_bytes).take_huge_pages()
        os.posix_fallocate(fd, 0, size_bytes)
        seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals)
    except OSError:
        os.close(fd)
        raise
    return fd


def _close_in_child() -> None:
    for arena in list(_arenas):
        arena._close_fd()


os.register_at_fork(after_in_child=_close_in_child)
