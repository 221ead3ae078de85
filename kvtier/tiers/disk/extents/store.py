"""Gives chunks their extents, writes them many requests deep, and takes the extents back."""

import errno
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import suppress
from functools import partial

import numpy as np

from kvtier._disk import Flag
from kvtier.tiers.base import Buffers
from kvtier.tiers.disk.extents.allocator import Allocator, gaps
from kvtier.tiers.disk.extents.files import ExtentFiles
from kvtier.tiers.disk.folder import FULL_ERRNOS
from kvtier.tiers.disk.record import (
    BLOCK_BYTES,
    Fragments,
    Rows,
    blocks_for,
    extents_of,
    hash_extents,
    pack_extents,
)
from kvtier.tiers.disk.workers import Workers

_MIN_GROWTH_BLOCKS = 64 * 2**20 // BLOCK_BYTES
_WRITE_THREADS = 4
_GIVE_WAY_SECONDS = 0.2
"""How long a batch lets restores go first. It is less than what makes a drive count as slow."""
_GROUP_BLOCKS = 4 * 2**20 // BLOCK_BYTES
_LEAST_WIPES = 256
"""Fewer headers are not worth another thread."""
_SEEK_BLOCKS = 32
"""A request of its own costs about as much as so many blocks more in another."""


def groups(rows: Rows) -> Iterator[slice]:
    """Cut chunks that are in block order into the shares of one thread each."""
    firsts, blocks = rows["first_block"], blocks_for(rows["stored_bytes"])
    blocks[1:][(firsts[1:] != firsts[:-1] + blocks[:-1]) & (firsts[1:] > 0)] += _SEEK_BLOCKS
    ends, start = blocks.cumsum(), 0
    while start < len(rows):
        limit = ends[start] - blocks[start] + np.uint64(_GROUP_BLOCKS)
        end = max(start + 1, int(ends.searchsorted(limit, "right")))
        yield slice(start, end)
        start = end


class ExtentStore:
    """For one thread at a time, except `read`."""

    def __init__(
        self, files: ExtentFiles, limit_blocks: int, used: Rows, fragments: Fragments
    ) -> None:
        """`used` are the extents that are taken, in block order."""
        self.fragments = fragments
        self._files = files
        self._limit_blocks = limit_blocks
        self._allocator = Allocator(gaps(used, self._end_block))
        self._writers = Workers("kvtier-disk-write", _WRITE_THREADS)

    @property
    def _end_block(self) -> int:
        return min(self._files.blocks, self._limit_blocks)

    def are_beyond(self, rows: Rows, end_block: int) -> Rows:
        """For each chunk, whether it has a block at `end_block` or after it."""
        ends = rows["first_block"] + blocks_for(rows["stored_bytes"])
        for at in np.flatnonzero(rows["extents"] > 1):
            ends[at] = extents_of(rows[at : at + 1], self.fragments)[-1].sum()
        return np.where(rows["extents"] > 0, ends > end_block, False)

    def read(self, locations: Rows, into: Sequence[Buffers] | None) -> list[int]:
        return self._files.read(locations, self.fragments, into)

    def place(self, records: Rows, *, spare_room: bool) -> Rows:
        """Give each chunk its extents."""
        if not len(records):
            return records
        counts = blocks_for(records["stored_bytes"])
        self._grow(total := int(counts.sum()), spare_room)
        if total > self._allocator.free_blocks:
            raise OSError(errno.ENOSPC, "its file system is full")
        if total <= self._allocator.longest_blocks:
            ((extent,),) = self._allocator.allocate([total])
            records["first_block"] = counts.cumsum() - counts + np.uint64(extent.first_block)
            records["extents"] = 1
            return records
        placed = self._allocator.allocate(counts.tolist())
        records["first_block"] = [extents[0].first_block for extents in placed]
        records["extents"] = list(map(len, placed))
        for at in np.flatnonzero(records["extents"] > 1):
            packed = self.fragments[int(records["serial"][at])] = pack_extents(placed[at])
            records["extents_hash"][at] = hash_extents(packed)
        return records

    def _grow(self, blocks: int, spare_room: bool) -> None:
        """By a long step if no free extent has so many blocks, and else by what is lacking."""
        before = self._end_block
        if spare_room and blocks > self._allocator.longest_blocks:
            step = max(blocks, _MIN_GROWTH_BLOCKS, before // 8)
            self._files.grow(min(before + step, self._limit_blocks), spare_room=True)
        lacking = blocks - self._allocator.free_blocks
        try:
            self._files.grow(min(before + lacking, self._limit_blocks), spare_room=spare_room)
        finally:
            if self._end_block > before:
                self._allocator.free(before, self._end_block - before)

    def write(self, records: Rows, stored: Sequence[Buffers], abandoned: Flag) -> Rows:
        """Gives the records with their checksums, once the payloads are durable."""

        def write(part: slice) -> None:
            self._files.write(records[part], self.fragments, stored[part], abandoned)

        self._files.scheduler.favour_reads(_GIVE_WAY_SECONDS)
        self._in_parallel([partial(write, part) for part in groups(records)])
        if len(records):
            self._files.sync()
        return records

    def _in_parallel(self, jobs: Sequence[Callable[[], None]]) -> None:
        if len(jobs) == 1:
            return jobs[0]()
        futures = [self._writers.submit(job, math.inf) for job in jobs]
        wait(futures)
        for future in futures:
            future.result()
        return None

    def wipe_headers(self, locations: Rows) -> None:
        """Before the records go: a header without one would bring its chunk back in a recovery."""
        is_there = (locations["extents"] > 0) & (locations["first_block"] < self._files.blocks)
        headers = locations[is_there]
        headers = headers[np.argsort(headers["first_block"])]
        share = min(max(len(headers) // _WRITE_THREADS, _LEAST_WIPES), _GROUP_BLOCKS)
        wipe = self._files.wipe_headers
        try:
            starts = range(0, len(headers), share)
            self._in_parallel([partial(wipe, headers[at : at + share]) for at in starts])
        except OSError as error:
            # A full file system that copies on write refuses this, and needs the delete most.
            if error.errno not in FULL_ERRNOS:
                raise

    def release(self, locations: Rows, *, erase: bool) -> None:
        """Free the extents of chunks whose records are durably gone."""
        freed = _merged(extents_of(locations, self.fragments))
        if erase and freed:
            with suppress(OSError):  # The chunks are gone whether or not this works.
                for first_block, blocks in freed:
                    self._files.erase(first_block, blocks)
                self._files.sync()
        for first_block, blocks in freed:
            if (blocks := min(blocks, self._end_block - first_block)) > 0:
                self._allocator.free(first_block, blocks)
        for serial in locations["serial"][locations["extents"] > 1].tolist():
            del self.fragments[serial]

    def close(self) -> None:
        self._writers.close()


def _merged(extents: Rows) -> list[list[int]]:
    """Extents in block order, with those that touch made one."""
    if not len(extents):
        return []
    heads = np.flatnonzero(np.append(True, extents[:-1].sum(axis=1) != extents[1:, 0]))
    merged = np.column_stack([extents[heads, 0], np.add.reduceat(extents[:, 1], heads)])
    return merged.tolist()  # type: ignore[no-any-return]
