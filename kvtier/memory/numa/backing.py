"""Takes the memory of one part of an arena, a segment at a time, on threads of the part's node."""

import asyncio
import contextlib
import errno
import os
from collections.abc import Sequence, Set
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from kvtier.core.chunks import Run
from kvtier.core.units import format_size
from kvtier.memory.arena import SEGMENT_BYTES, Arena, HugePages
from kvtier.memory.available import available_memory
from kvtier.memory.kernel_files import KernelFiles
from kvtier.memory.numa.parts import Part

# Engines are starting too, and need most of the CPUs.
_CPUS_PER_THREAD = 4
_MAX_THREADS = 4


class _Backed(NamedTuple):
    huge_bytes: int
    misplaced_bytes: int


class PartBacker:
    """For one thread at a time."""

    def __init__(
        self,
        arena: Arena,
        part: Part,
        cpus: Set[int],
        huge_pages: HugePages,
        files: KernelFiles,
        *,
        sets_policy: bool,
    ) -> None:
        """Without a policy, the kernel takes memory from the node that `cpus` are on."""
        self.part = part
        self.huge_bytes = 0
        self.misplaced_bytes = 0
        """On other nodes. It is known only with a policy."""
        self.failure = ""
        """Why the last attempt to back more did not."""
        end = part.offset + part.size_bytes
        self.unbacked = [
            Run(offset, min(SEGMENT_BYTES, end - offset))
            for offset in range(part.offset, end, SEGMENT_BYTES)
        ]
        self._arena = arena
        self._huge_pages = huge_pages
        self._files = files
        self._has_policy = sets_policy and self._set_policy()
        self._width = min(max(len(cpus) // _CPUS_PER_THREAD, 1), _MAX_THREADS)
        self._threads = ThreadPoolExecutor(self._width, "kvtier-arena", _run_on, (cpus,))
        self._started: dict[Run, Future[_Backed]] = {}

    def start(self, size_bytes: int) -> None:
        """Begin to back the next segments. `finish` must follow."""
        for run in self.unbacked[: size_bytes // SEGMENT_BYTES]:
            self._started[run] = self._threads.submit(self._back, run)

    def finish(self) -> None:
        """Wait for those that were started. Raises `OSError`, and then the rest stay `unbacked`."""
        started, self._started = self._started, {}
        errors = [error for one in started.values() if (error := one.exception())]
        for run, future in started.items():
            if not future.exception():
                self.unbacked.remove(run)
                self.huge_bytes += future.result().huge_bytes
                self.misplaced_bytes += future.result().misplaced_bytes
        if not self.unbacked:
            self._threads.shutdown(wait=False)
        if errors:
            raise errors[0]

    async def back_more(self) -> None:
        """A segment on each thread, or else `failure`."""
        try:
            room = self._threads.submit(self._check_room, self.unbacked[: self._width])
            await asyncio.wrap_future(room)
            self.start(self._width * SEGMENT_BYTES)
            waits = map(asyncio.wrap_future, self._started.values())
            await asyncio.gather(*waits, return_exceptions=True)
            self.finish()
            self.failure = ""
        except OSError as error:
            self.failure = error.strerror or str(error)

    def _set_policy(self) -> bool:
        node, offset, size_bytes = self.part
        try:
            self._arena.prefer_node(Run(offset, size_bytes), node)
        except OSError:
            return False
        return True

    def _check_room(self, runs: Sequence[Run]) -> None:
        """Others may have taken it since the start, and the kernel would kill and not refuse."""
        available = None if self._arena.is_hugetlb else available_memory(self._files)
        if available and available.size_bytes < sum(run.size_bytes for run in runs):
            room = format_size(available.size_bytes)
            raise OSError(errno.ENOMEM, f"there is room for {room}, going by {available.bound_by}")

    def _back(self, run: Run) -> _Backed:
        huge_bytes = self._arena.back(run, self._huge_pages)
        node = self.part.node
        return _Backed(huge_bytes, self._arena.bytes_off_node(run, node) if self._has_policy else 0)


def _run_on(cpus: Set[int]) -> None:
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, cpus)
