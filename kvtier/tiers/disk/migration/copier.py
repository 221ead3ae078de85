"""Copies a format 1 file into the tier in batches, and punches each batch out of the file.

A batch is durable in the tier before it is punched out, and the file's tree never changes. So
after a kill every chunk is in one of the two, and the next start copies what the tier lacks.
"""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvtier.core.errors import StartupError
from kvtier.core.units import format_duration, format_size
from kvtier.files import sync_folder
from kvtier.tiers.base import TierError, TierFull
from kvtier.tiers.disk.folder import Folder
from kvtier.tiers.disk.migration.format_1 import READERS, OldFile, OldRecord, OldSlice
from kvtier.tiers.disk.record import Entry
from kvtier.tiers.disk.tier import DiskTier

_FILE = "data.mdb"
_BATCH_BYTES = 128 * 2**20
_BATCH_CHUNKS = 4096
_LOG_SECONDS = 10.0

log = logging.getLogger(__name__)


def prepare(default_folder: Path) -> None:
    """Before the tier opens. Marks the folder, so that an older daemon refuses it from now on.

    Also frees the unused end of the old file: on a full drive, the new index needs that room.
    """
    if os.path.exists(path := default_folder / _FILE):
        with _refusing(path), closing(Folder(default_folder)) as folder:
            folder.prepare()
            with closing(OldFile(path)) as old:
                old.trim()


def old_files(default_folder: Path, tier: DiskTier) -> Iterator[Path]:
    """That of the default folder, and any that an operator has moved to one of the drives."""
    return filter(os.path.exists, (folder / _FILE for folder in (*tier.paths, default_folder)))


def migrate(path: Path, tier: DiskTier, on_progress: Callable[[], None]) -> None:
    """The file is gone when this returns, or chunks that the daemon deletes could come back."""
    log.info(
        "migrating the KV in %s to the new disk format before serving. A restart resumes that; "
        "to start at once without the rest of this KV, delete the file and restart",
        path,
    )
    with _refusing(path):
        for name in ("draft.mdb", "damaged.txt"):
            path.with_name(name).unlink(missing_ok=True)
        with closing(OldFile(path)) as old, ThreadPoolExecutor(READERS) as readers:
            _Copier(old, tier, readers, on_progress).run()
        path.unlink()
        sync_folder(path.parent)


@contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, TierError) as error:
        raise StartupError(
            f"can't migrate {path}: {error}; mend that and start again, "
            "or delete that file, which holds only KV"
        ) from error


class _Loaded(NamedTuple):
    entry: Entry
    slices: list[OldSlice]


class _Copier:
    def __init__(
        self, old: OldFile, tier: DiskTier, readers: Executor, on_progress: Callable[[], None]
    ) -> None:
        self._old, self._tier = old, tier
        self._readers, self._on_progress = readers, on_progress
        self._waiting: deque[OldRecord] = deque()
        self._surplus: deque[OldRecord] = deque()
        """What a smaller disk_size has no room for."""
        self._moved_chunks = self._damaged_chunks = 0

    def run(self) -> None:
        records = self._list()
        is_moved = self._tier.holds([record.chunk.key for record in records])
        moved = list(compress(records, is_moved))
        self._moved_chunks = len(moved)
        # A kill may have come before the last batch was punched out.
        for record in _take_batch(deque(reversed(moved))):
            self._old.release(self._old.slices(record))

        room_bytes = self._tier.capacity_bytes
        for record, is_done in zip(records, is_moved, strict=True):
            room_bytes -= self._tier.footprint(record.chunk.size_bytes)
            if room_bytes >= 0 and not is_done:
                self._waiting.append(record)
            elif not is_done:
                self._surplus.append(record)
        progress = _Progress(sum(record.stored_bytes for record in self._waiting))
        while batch := _take_batch(self._waiting):
            loaded = list(filter(None, self._readers.map(self._load, batch)))
            self._damaged_chunks += len(batch) - len(loaded)
            self._store(loaded)
            progress.add(sum(record.stored_bytes for record in batch))
            self._on_progress()
        self._report(len(records))

    def _list(self) -> list[OldRecord]:
        self._old.trim()
        records = []
        for first_byte in range(256):
            records += self._old.records(first_byte)
            self._on_progress()
        return _best_first(records)

    def _load(self, record: OldRecord) -> _Loaded | None:
        slices = self._old.slices(record)
        stored = np.empty(record.stored_bytes, np.uint8).data
        if not self._old.read(record, slices, stored):
            return None
        return _Loaded(Entry(record.chunk, record.used_at, record.coding, [stored]), slices)

    def _store(self, batch: Sequence[_Loaded]) -> None:
        """On a nearly full drive, each half makes room for the next."""
        if not batch:
            return
        if self._try_store(batch):
            self._old.release(piece for loaded in batch for piece in loaded.slices)
        elif len(batch) > 1:
            self._store(batch[: len(batch) // 2])
            self._store(batch[len(batch) // 2 :])
        else:
            self._store_without_room(batch[0])

    def _store_without_room(self, loaded: _Loaded) -> None:
        """Not even one chunk fits. It takes its own room, and then that of the least used."""
        slices, freed_bytes = loaded.slices, 0
        while self._old.release(slices):
            if self._try_store([loaded]):
                return
            freed_bytes += sum(piece.size_bytes for piece in slices)
            least_used = self._surplus or self._waiting
            # Freeing this much has not helped, so the tier is on another file system.
            if not least_used or freed_bytes > loaded.entry.chunk.size_bytes + _BATCH_BYTES:
                break
            slices = self._old.slices(least_used.pop())
            self._on_progress()
        self._waiting.clear()

    def _try_store(self, batch: Sequence[_Loaded]) -> bool:
        try:
            self._tier.store([loaded.entry for loaded in batch], spare_room=False)
        except TierFull:
            return False
        self._moved_chunks += len(batch)
        return True

    def _report(self, chunks: int) -> None:
        log.info("migrated %d of %d chunks", self._moved_chunks, chunks)
        if self._damaged_chunks or self._old.is_damaged:
            log.warning("the old file was damaged, so chunks of it are lost")
        if left_out := chunks - self._moved_chunks - self._damaged_chunks:
            log.warning(
                "the %d least recently used chunks are lost: disk_size or the drive has no room",
                left_out,
            )


class _Progress:
    def __init__(self, total_bytes: int) -> None:
        self._total_bytes, self._done_bytes = total_bytes, 0
        self._began_at = self._logged_at = time.monotonic()

    def add(self, size_bytes: int) -> None:
        self._done_bytes += size_bytes
        if (now := time.monotonic()) - self._logged_at >= _LOG_SECONDS and self._done_bytes:
            self._logged_at = now
            left_seconds = (now - self._began_at) * (self._total_bytes / self._done_bytes - 1)
            log.info(
                "migrated %s of %s; about %s to go",
                format_size(self._done_bytes),
                format_size(self._total_bytes),
                format_duration(left_seconds),
            )


def _take_batch(records: deque[OldRecord]) -> list[OldRecord]:
    batch: list[OldRecord] = []
    size_bytes = 0
    while records and len(batch) < _BATCH_CHUNKS:
        size_bytes += records[0].stored_bytes
        if batch and size_bytes > _BATCH_BYTES:
            break
        batch.append(records.popleft())
    return batch


def _best_first(records: Iterable[OldRecord]) -> list[OldRecord]:
    """The most recently used first, where the use of a chunk is a use of those before it.

    A conversation's chunks stay together and in order, so that the tier spreads them evenly.
    """
    tails_first = sorted(records, key=lambda record: -record.chunk.start)
    ranks = {record.chunk.key: (-record.used_at, place) for place, record in enumerate(tails_first)}
    for chunk, *_ in tails_first:
        if chunk.parent in ranks:
            ranks[chunk.parent] = min(ranks[chunk.parent], ranks[chunk.key])
    return sorted(tails_first, key=lambda record: (ranks[record.chunk.key], record.chunk.start))
