"""One drive: an index and the extent files that it describes. Calls block, and raise `OSError`."""

import errno
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from kvtier._disk import LocationTable
from kvtier.tiers.base import Buffers
from kvtier.tiers.disk import record, recovery
from kvtier.tiers.disk.allocator import Allocator, gaps
from kvtier.tiers.disk.extents import ExtentFiles
from kvtier.tiers.disk.folder import Folder
from kvtier.tiers.disk.index import MIN_INDEX_BYTES, Index, IndexDamaged
from kvtier.tiers.disk.record import BLOCK_BYTES, LOCATION, Rows, blocks_for
from kvtier.tiers.disk.workers import Workers

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")

_OVERHEAD_BYTES = 128 * 2**10
"""Set apart from the quota for the small files, rounding, and the file system's own blocks."""
_MAX_INDEX_BYTES = 8 * 2**30
_MIN_GROWTH_BLOCKS = 64 * 2**20 // BLOCK_BYTES
_WRITE_THREADS = 4
_GROUP_BLOCKS = 4 * 2**20 // BLOCK_BYTES
_SEEK_BLOCKS = 32
"""A request of its own costs about as much as so many blocks more in another."""
_LISTED_ROWS = 2**15


class Quota:
    """How a drive's `disk_size` is shared out."""

    def __init__(self, size_bytes: int) -> None:
        self.index_bytes = min(max(size_bytes // 10, MIN_INDEX_BYTES), _MAX_INDEX_BYTES)
        self.blocks = (size_bytes - self.index_bytes - _OVERHEAD_BYTES) // BLOCK_BYTES
        self.capacity_bytes = (self.blocks - self.blocks // 64) * BLOCK_BYTES
        """A little stays free, so that a full tier still has long extents and a choice of drive."""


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


class Drive:
    """`write`, `touch` and `commit_deletes` are for one thread at a time. The rest is for any."""

    def __init__(self, path: Path, quota: Quota, is_stale: Callable[[int], bool]) -> None:
        self.path = path
        self.quota = quota
        self._table = LocationTable()
        self._used_blocks = 0
        self._table_lock = threading.Lock()
        self._index_lock = threading.RLock()
        self._index: Index | None = None
        self._deletes: deque[tuple[Rows, bool]] = deque()
        """Chunks that have left the table and not yet the files, and whether to erase them."""
        self._writers = Workers("kvtier-disk-write", _WRITE_THREADS)
        with ExitStack() as stack:
            self._folder = stack.enter_context(closing(Folder(path)))
            self._folder.prepare()
            if is_stale(self._folder.identify()):
                log.warning("%s has missed deletes of KV, so it starts empty", path)
                self._folder.empty()
            self.id = self._folder.identify()
            self._extents = stack.enter_context(closing(ExtentFiles(path, self.id)))
            self._extents.open()
            stack.callback(self._close_index)
            self._load()
            self._stack = stack.pop_all()

    def _load(self) -> None:
        def load(index: Index) -> tuple[recovery.Contents, Rows]:
            contents = recovery.load(index)
            if recovery.has_overlap(used := record.extents_of(*contents)):
                raise IndexDamaged("two records claim the same blocks")
            return contents, used

        if not self._extents.blocks and not self._folder.index.exists():
            self._index = Index(self._folder.index, self.quota.index_bytes)
            self._index.create()
            self._folder.sync()
        (records, self._fragments), used = self._with_index(load, is_starting=True)
        self._loaded: Rows | None = records
        self.last_serial = int(records["serial"].max(initial=0))
        self._add(records)
        self._allocator = Allocator(gaps(used, self._end_block))
        if len(used) and used[-1].sum() > self._extents.blocks:
            log.warning("The KV in %s is damaged: its extent files were cut short", self.path)
            self.forget(self.beyond(records, self._extents.blocks)["key"].tobytes())
            self.commit_deletes()

    @property
    def _end_block(self) -> int:
        return min(self._extents.blocks, self.quota.blocks)

    def beyond(self, records: Rows, end_block: int) -> Rows:
        """Those of the chunks that have a block at `end_block` or after it."""
        ends = records["first_block"] + blocks_for(records["stored_bytes"])
        for at in np.flatnonzero(records["extents"] > 1):
            ends[at] = record.extents_of(records[at : at + 1], self._fragments)[-1].sum()
        return records.compress((records["extents"] > 0) & (ends > end_block))

    def _with_index(self, call: Callable[[Index], _Result], is_starting: bool = False) -> _Result:
        """Make the call, and again after mending the index if that turns out to be damaged."""
        with self._index_lock:
            try:
                return call(self._open_index())
            except IndexDamaged as error:
                log.warning("The index in %s is damaged (%s); mending it", self.path, error)
            self.rebuild_index(None if is_starting else self.locations()["serial"])
            try:
                return call(self._open_index())
            except IndexDamaged as error:
                self._close_index()
                raise OSError(errno.EIO, f"its index can't be mended: {error}") from None

    def rebuild_index(self, live: Rows | None) -> None:
        with self._index_lock:
            self._close_index()
            try:
                count = recovery.mend(self._folder, self._extents, self.quota.index_bytes, live)
            except IndexDamaged as error:
                raise OSError(errno.EIO, f"its index can't be rebuilt: {error}") from None
        log.info("The new index in %s has %d chunks", self.path, count)

    def _open_index(self) -> Index:
        if self._index is None:
            with ExitStack() as stack:
                index = Index(self._folder.index, self.quota.index_bytes)
                stack.enter_context(closing(index)).open()
                stack.pop_all()
            self._index = index
        return self._index

    def _close_index(self) -> None:
        index, self._index = self._index, None
        if index:
            index.close()

    # What the drive holds. Only `records` blocks.

    def __len__(self) -> int:
        return len(self._table)

    @property
    def used_bytes(self) -> int:
        return self._used_blocks * BLOCK_BYTES

    @property
    def free_blocks(self) -> int:
        return self.quota.blocks - self._used_blocks

    def find(self, keys: bytes) -> Rows:
        """The location of each of the keys, which lie end to end. An absent one has serial 0."""
        return np.frombuffer(self._table.find(keys), LOCATION)

    def locations(self) -> Rows:
        """Of every chunk that is there throughout, some perhaps twice. Others run meanwhile."""
        starts = reversed(range(0, len(self._table), _LISTED_ROWS))
        return np.frombuffer(
            b"".join(self._table.rows(at, _LISTED_ROWS) for at in starts), LOCATION
        )

    def records(self, *, is_last_time: bool = False) -> Rows:
        """In the order of their serials. Those that the start read serve until the last time."""
        records = self._loaded
        if is_last_time:
            self._loaded = None
        if records is None:
            records = self._with_index(recovery.load).records
            records = records[self.find(records["key"].tobytes())["serial"] == records["serial"]]
        # The seal leaves out the time of use, so that a touch is cheap.
        records["used_at"] = np.nan_to_num(records["used_at"]).clip(0, time.time() + 86_400)
        return records

    def _add(self, records: Rows) -> None:
        with self._table_lock:
            self._table.put(records)
            self._used_blocks += int(blocks_for(records["stored_bytes"]).sum())

    # Reads

    def read(self, locations: Rows, into: Sequence[Buffers] | None) -> list[int]:
        """Each chunk's errno, or 0. Either all of them lie in the index, or none does."""
        if locations["extents"][0]:
            return self._extents.read(locations, self._fragments, into)
        values = self._with_index(lambda index: index.read_small(locations))
        errors = []
        for at, (key, checksum) in enumerate(locations[["key", "checksum"]].tolist()):
            value = values[at]
            if value is None or record.checksum(key, value) != checksum:
                errors.append(errno.EBADMSG)
                continue
            errors.append(0)
            for piece in into[at] if into else ():
                piece[: len(value)], value = value[: len(piece)], value[len(piece) :]
        return errors

    # Changes

    def write(
        self,
        records: Rows,
        stored: Sequence[Buffers],
        *,
        spare_room: bool = True,
        is_abandoned: Callable[[], bool] = bool,
    ) -> None:
        """Store all of these chunks, which are absent, or none. Their records have serials.

        A caller that stops waiting says so by `is_abandoned`, and may then reuse its buffers.
        """
        self._loaded = None
        self.commit_deletes()
        if int(blocks_for(records["stored_bytes"]).sum()) > self.free_blocks:
            raise OSError(errno.ENOSPC, "it has filled its disk_size")
        small = self._take_small(records, stored)
        large = np.flatnonzero(~np.isin(records["serial"], list(small)))
        records[large] = placed = self._place(records[large], spare_room)
        try:
            records[large] = self._write_payloads(placed, [stored[at] for at in large.tolist()])
            if is_abandoned():
                raise OSError(errno.ETIMEDOUT, "a write took too long")
            records["seal"] = record.seals(records)
            with self._index_lock:
                self._with_index(
                    lambda index: index.put(records, self._fragments, small, spare_room=spare_room)
                )
                self._add(records)
        except BaseException:
            self._deletes.append((record.locations_of(records), False))
            with suppress(OSError):
                self.commit_deletes()
            raise

    def _take_small(self, records: Rows, stored: Sequence[Buffers]) -> dict[int, bytes]:
        """The bytes of the chunks that go into the index, by serial. Fills in their checksums."""
        positions = np.flatnonzero(records["stored_bytes"] <= record.SMALL_BYTES)
        if not len(positions):
            return {}
        positions = positions[: self._with_index(Index.small_room)]
        values = [b"".join(stored[at]) for at in positions.tolist()]
        keys = records["key"][positions].tolist()
        records["checksum"][positions] = list(map(record.checksum, keys, values))
        return dict(zip(records["serial"][positions].tolist(), values, strict=True))

    def _place(self, records: Rows, spare_room: bool) -> Rows:
        """Give each chunk its extents."""
        if not len(records):
            return records
        counts = blocks_for(records["stored_bytes"]).tolist()
        self._grow(sum(counts), spare_room)
        if sum(counts) > self._allocator.free_blocks:
            raise OSError(errno.ENOSPC, "its file system is full")
        placed = self._allocator.allocate(counts)
        records["first_block"] = [extents[0].first_block for extents in placed]
        records["extents"] = list(map(len, placed))
        for at in np.flatnonzero(records["extents"] > 1):
            packed = self._fragments[int(records["serial"][at])] = record.pack_extents(placed[at])
            records["extents_hash"][at] = record.hash_extents(packed)
        return records

    def _grow(self, blocks: int, spare_room: bool) -> None:
        """By a long step if no free extent has so many blocks, and else by what is lacking."""
        before = self._end_block
        if spare_room and blocks > self._allocator.longest_blocks:
            step = max(blocks, _MIN_GROWTH_BLOCKS, before // 8)
            self._extents.grow(min(before + step, self.quota.blocks), spare_room=True)
        lacking = blocks - self._allocator.free_blocks
        try:
            self._extents.grow(min(before + lacking, self.quota.blocks), spare_room=spare_room)
        finally:
            if self._end_block > before:
                self._allocator.free(before, self._end_block - before)

    def _write_payloads(self, records: Rows, stored: Sequence[Buffers]) -> Rows:
        write = self._extents.write
        self._in_parallel(
            [
                partial(write, records[part], self._fragments, stored[part])
                for part in groups(records)
            ]
        )
        if len(records):
            self._extents.sync()
        return records

    def _in_parallel(self, jobs: Sequence[Callable[[], None]]) -> None:
        if len(jobs) == 1:
            return jobs[0]()
        futures = [self._writers.submit(job, math.inf) for job in jobs]
        wait(futures)
        for future in futures:
            future.result()
        return None

    def touch(self, keys: bytes, used_at: float) -> None:
        self._loaded = None
        locations = self.find(keys)
        self._with_index(lambda index: index.touch(locations[locations["serial"] > 0], used_at))

    def forget(self, keys: bytes, *, erase: bool = False) -> None:
        """The chunks are absent from now on. `commit_deletes` makes that last. Does not block."""
        with self._table_lock:
            locations = np.frombuffer(self._table.pop(keys), LOCATION)
            if len(locations := locations[locations["serial"] > 0]):
                self._loaded = None
                self._used_blocks -= int(blocks_for(locations["stored_bytes"]).sum())
                self._deletes.append((locations, erase))

    @property
    def has_deletes(self) -> bool:
        return bool(self._deletes)

    def commit_deletes(self) -> None:
        while self._deletes:
            locations, erase = self._deletes[0]
            self._unindex(locations)
            freed = _merged(record.extents_of(locations, self._fragments))
            # The chunks are gone whether or not this works.
            with suppress(OSError):
                self._wipe(locations, freed if erase else [])
            for first_block, blocks in freed:
                if (blocks := min(blocks, self._end_block - first_block)) > 0:
                    self._allocator.free(first_block, blocks)
            for serial in locations["serial"][locations["extents"] > 1].tolist():
                del self._fragments[serial]
            self._deletes.popleft()

    def _unindex(self, locations: Rows) -> None:
        def delete(index: Index) -> None:
            try:
                index.delete(locations)
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
                raise IndexDamaged("it has no room left for a delete") from None

        self._with_index(delete)

    def _wipe(self, locations: Rows, erased: list[list[int]]) -> None:
        """A header that stayed would bring its chunk back when the index is mended."""
        headers = np.sort(locations["first_block"][locations["extents"] > 0])
        headers = headers[headers < self._extents.blocks]
        shares = np.array_split(headers, _WRITE_THREADS if len(headers) > 8 else 1)
        self._in_parallel([partial(self._extents.zero_headers, one.tolist()) for one in shares])
        for first_block, blocks in erased:
            self._extents.erase(first_block, blocks)
        if erased:
            self._extents.sync()

    # For a quota that has shrunk

    @property
    def is_index_too_large(self) -> bool:
        return self._folder.index.stat().st_size > self.quota.index_bytes + _OVERHEAD_BYTES // 2

    @property
    def is_too_large(self) -> bool:
        return self._extents.blocks > self.quota.blocks or self.is_index_too_large

    def truncate(self) -> None:
        """No chunk lies beyond the quota any more."""
        self._extents.truncate(self.quota.blocks)
        if self.is_index_too_large:
            self.rebuild_index(self.locations()["serial"])

    def close(self) -> None:
        self._writers.close()
        if self._index:
            with suppress(OSError, IndexDamaged):
                self._index.sync()
        self._stack.close()


def _merged(extents: Rows) -> list[list[int]]:
    """Extents in block order, with those that touch made one."""
    if not len(extents):
        return []
    heads = np.flatnonzero(np.append(True, extents[:-1].sum(axis=1) != extents[1:, 0]))
    merged = np.column_stack([extents[heads, 0], np.add.reduceat(extents[:, 1], heads)])
    return merged.tolist()  # type: ignore[no-any-return]
