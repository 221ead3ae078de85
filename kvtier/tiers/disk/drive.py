"""One drive: an index and the extent files that it describes. Calls block, and raise `OSError`."""

import errno
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from kvtier._disk import Flag, LocationTable
from kvtier.tiers.base import Buffers
from kvtier.tiers.disk import record
from kvtier.tiers.disk.delete_count import DeleteCount, read_count
from kvtier.tiers.disk.extents import ExtentFiles, ExtentStore
from kvtier.tiers.disk.folder import Folder
from kvtier.tiers.disk.index import MIN_INDEX_BYTES, Index, RecoveringIndex, load
from kvtier.tiers.disk.record import BLOCK_BYTES, LOCATION, Rows, blocks_for
from kvtier.tiers.disk.roster import Roster

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")

_OVERHEAD_BYTES = 128 * 2**10
"""Set apart from the quota for the small files, rounding, and the file system's own blocks."""
_MAX_INDEX_BYTES = 8 * 2**30
_LISTED_ROWS = 2**15


class Quota:
    """How a drive's `disk_size` is shared out."""

    def __init__(self, size_bytes: int) -> None:
        self.index_bytes = min(max(size_bytes // 10, MIN_INDEX_BYTES), _MAX_INDEX_BYTES)
        self.blocks = (size_bytes - self.index_bytes - _OVERHEAD_BYTES) // BLOCK_BYTES
        self.capacity_bytes = (self.blocks - self.blocks // 64) * BLOCK_BYTES
        """A little stays free, so that a full tier still has long extents and a choice of drive."""


class Drive:
    """`write`, `touch` and `commit_deletes` are for one thread at a time. The rest is for any."""

    def __init__(self, path: Path, quota: Quota, roster: Roster) -> None:
        self.path = path
        self.quota = quota
        self._table = LocationTable()
        self._used_blocks = 0
        self._table_lock = threading.Lock()
        self._deletes: deque[tuple[Rows, bool]] = deque()
        """Chunks that have left the table and not yet the files, and whether to erase them."""
        with ExitStack() as stack:
            self._folder = stack.enter_context(closing(Folder(path)))
            self._folder.prepare()
            self.id, deletes = self._identify(roster)
            counts = [self._folder.delete_count, *roster.count_files(self.id)]
            self._delete_count = DeleteCount(counts, deletes)
            stack.callback(self._delete_count.close)
            self._files = stack.enter_context(closing(ExtentFiles(path, self.id)))
            self._files.open()
            self._index = RecoveringIndex(self._folder, self._files, quota.index_bytes)
            stack.callback(self._index.close)
            if not self._files.blocks and not self._folder.index.exists():
                self._index.create()
            records, fragments, used = self._index.call(load, None)
            self._extents = ExtentStore(self._files, quota.blocks, used, fragments)
            stack.callback(self._extents.close)
            self.last_serial = int(records["serial"].max(initial=0))
            self._loaded: Rows | None = records
            self._add(records)
            if len(used) and used[-1].sum() > self._files.blocks:
                log.warning("The KV in %s is damaged: its extent files were cut short", path)
                is_cut_off = self._extents.are_beyond(records, self._files.blocks)
                self.forget(records["key"][is_cut_off].tobytes())
                self.commit_deletes()
            self._stack = stack.pop_all()

    def _identify(self, roster: Roster) -> tuple[int, int]:
        """Its id and its count of deletes. If it could bring deleted KV back, it starts anew."""
        drive_id, deletes = self._folder.identify(), read_count(self._folder.delete_count)
        if deletes is None:
            log.warning("%s is damaged, so the drive is taken as it is", self._folder.delete_count)
            deletes = max(roster.deletes(drive_id), 1)
        if roster.is_stale(drive_id):
            log.warning("%s has missed deletes of KV, so it starts empty", self.path)
        elif deletes < roster.deletes(drive_id):
            log.warning("%s is an old copy of a drive's folder, so it starts empty", self.path)
        else:
            return drive_id, deletes
        self._folder.empty()
        return self._folder.identify(), deletes

    def _with_index(self, call: Callable[[Index], _Result]) -> _Result:
        return self._index.call(call, lambda: self.locations()["serial"])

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
            records = self._with_index(load).records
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
            return self._extents.read(locations, into)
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
        abandoned: Flag,
        *,
        spare_room: bool,
    ) -> None:
        """Store all of these chunks, which are absent, or none. Their records have serials.

        A caller that stops waiting sets `abandoned`, and may then reuse its buffers.
        """
        self._loaded = None
        self.commit_deletes()
        if int(blocks_for(records["stored_bytes"]).sum()) > self.free_blocks:
            raise OSError(errno.ENOSPC, "it has filled its disk_size")
        small = self._take_small(records, stored)
        large: Rows | slice = slice(None)  # A choice among records is a slow copy.
        if small:
            large = np.flatnonzero(~np.isin(records["serial"], list(small)))
            stored = [stored[at] for at in large.tolist()]
        records[large] = placed = self._extents.place(records[large], spare_room=spare_room)
        try:
            records[large] = self._extents.write(placed, stored, abandoned)
            if abandoned.is_set():
                raise OSError(errno.ETIMEDOUT, "a write took too long")
            records["seal"], fragments = record.seals(records), self._extents.fragments
            with self._index.lock:  # A rebuild must find the chunks in both or in neither.
                self._with_index(
                    lambda index: index.put(records, fragments, small, spare_room=spare_room)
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
            self._extents.wipe_headers(locations)
            self._with_index(partial(Index.delete, locations=locations))
            self._extents.release(locations, erase=erase)
            self._delete_count.add()
            self._deletes.popleft()

    # For a quota that has shrunk

    @property
    def is_too_large(self) -> bool:
        return self._files.blocks > self.quota.blocks or self._is_index_too_large

    @property
    def _is_index_too_large(self) -> bool:
        return self._folder.index.stat().st_size > self.quota.index_bytes + _OVERHEAD_BYTES // 2

    def are_astray(self, records: Rows) -> Rows:
        """For each chunk, whether it lies in a part of the files that must be given up."""
        are_beyond = self._extents.are_beyond(records, self.quota.blocks)
        return np.where(records["extents"] == 0, self._is_index_too_large, are_beyond)

    def truncate(self) -> None:
        """Those chunks have been written anew, or deleted."""
        self._files.truncate(self.quota.blocks)
        if self._is_index_too_large:
            self._index.rebuild(self.locations()["serial"])

    def close(self) -> None:
        self._stack.close()
