"""The host tier's memory: one sealed memfd that the daemon and its local workers all map.

The kernel takes minutes to clear a terabyte, so the daemon serves once it has 2 GiB on each NUMA
node, and takes the rest in the background. Until then a save that finds no free page waits for
more, and evicts nothing. If other programs take that memory first, the daemon tries again every 10
seconds. A worker maps only the pages that it copies, so its start does not depend on the size.
"""

import contextlib
import os
import weakref
from collections.abc import Iterable
from typing import Literal

from kvtier import _native, memfd
from kvtier.core.chunks import Run
from kvtier.core.errors import StartupError, Unavailable
from kvtier.core.units import format_size
from kvtier.memory.available import available_hugetlb_bytes, available_memory
from kvtier.memory.kernel_files import MACHINE, KernelFiles
from kvtier.memory.numa.nodes import HUGE_PAGE_BYTES
from kvtier.memory.pool import slice_runs

HugePages = Literal["auto", "transparent", "off"]
"""`auto` takes reserved hugetlb pages if they can hold all of it, and else transparent ones."""

SEGMENT_BYTES = 256 * 2**20
"""A large arena gets its memory this much at a time. A worker may pin up to this far past a run
that it was granted, and must touch nothing beyond: a page is charged to whoever touches it first.
"""

_NAME = "kvtier-arena"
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
    def create(cls, size_bytes: int, files: KernelFiles = MACHINE) -> "Arena":
        """Take the memory now, so that no later write can fail for the lack of it."""
        arena = cls.reserve(size_bytes, "transparent", files)
        try:
            arena.back(Run(0, size_bytes), "transparent")
        except OSError as error:
            raise refusal(size_bytes, error) from error
        return arena

    @classmethod
    def reserve(cls, size_bytes: int, huge_pages: HugePages, files: KernelFiles) -> "Arena":
        """Check that there is room, but take none. Nothing may touch a run before `back`."""
        if size_bytes <= 0:
            raise StartupError(f"host_memory is {size_bytes} bytes; it must be more than 0")
        if huge_pages == "auto" and size_bytes <= available_hugetlb_bytes(files):
            whole_bytes = -(-size_bytes // HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES
            # Another process may have been quicker.
            with contextlib.suppress(OSError):
                return cls(memfd.create_sealed(_NAME, whole_bytes, is_hugetlb=True))
        available = available_memory(files)
        if available and size_bytes > available.size_bytes:
            raise StartupError(
                f"{_needs(size_bytes)}, but there is room for {format_size(available.size_bytes)} "
                f"({available.size_bytes} bytes), going by {available.bound_by}. "
                "Lower host_memory (--host-memory), or give the daemon more memory."
            )
        try:
            return cls(memfd.create_sealed(_NAME, size_bytes))
        except OSError as error:
            raise refusal(size_bytes, error) from error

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

    @property
    def is_hugetlb(self) -> bool:
        return os.fstatvfs(self.fd).f_bsize == HUGE_PAGE_BYTES

    def prefer_node(self, run: Run, node: int) -> None:
        """Have `back` take the run's memory from this node, and from others once it is full."""
        offset, size_bytes = run
        whole_bytes = -(-size_bytes // HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES
        self._mapping.prefer_node(offset, min(whole_bytes, self.size_bytes - offset), node)

    def back(self, run: Run, huge_pages: HugePages) -> int:
        """Take memory for a run that nothing has touched. Returns how much is in huge pages."""
        huge_bytes = run.size_bytes if self.is_hugetlb else 0
        if huge_pages == "off":
            self._mapping.refuse_huge_pages()
        elif not self.is_hugetlb:
            # A disk reads into huge pages faster, and a worker maps each with one fault.
            huge_bytes = self._mapping.take_huge_pages(*run)
        self._mapping.populate(*run)
        # That was only advice. This takes what is still missing, or says why it can't.
        os.posix_fallocate(self.fd, *run)
        return huge_bytes

    def bytes_off_node(self, run: Run, node: int) -> int:
        """How much of a backed run lies on other nodes, going by one page in each 2 MiB."""
        return self._mapping.bytes_off_node(*run, node)

    def _check_process(self) -> None:
        if not self._close_fd.alive:
            raise Unavailable("this arena was mapped before a fork; the child must connect anew")


def refusal(size_bytes: int, error: OSError) -> StartupError:
    return StartupError(
        f"{_needs(size_bytes)}, but the kernel refused: {error}. Lower host_memory "
        "(--host-memory), or raise the process's limits."
    )


def _needs(size_bytes: int) -> str:
    return f"the host tier needs {format_size(size_bytes)} ({size_bytes} bytes)"


def _close_in_child() -> None:
    for arena in list(_arenas):
        arena._close_fd()


os.register_at_fork(after_in_child=_close_in_child)
