"""The disk tier: spreads chunks over its drives, and works around those that fail.

Each chunk goes to the drive after the one that has the chunk before it, so one restore reads them
all. A snapshot is one chunk however large, and is placed by its key.
"""

import errno
import logging
import math
import statistics
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kvtier._disk import Flag
from kvtier.core.chunks import ChunkInfo
from kvtier.core.errors import StartupError
from kvtier.core.units import format_size
from kvtier.tiers.base import Buffers, ChunkLost, TierError, TierFull
from kvtier.tiers.codec import RAW, Codec, Compression, Specs, no_specs
from kvtier.tiers.disk import listing
from kvtier.tiers.disk.drive import Drive, Quota
from kvtier.tiers.disk.folder import FULL_ERRNOS
from kvtier.tiers.disk.opening import open_drives
from kvtier.tiers.disk.queue import READ_THREADS, DriveQueue, DriveStatus, Errors, in_block_order
from kvtier.tiers.disk.record import BLOCK_BYTES, Entry, Rows, blocks_for, new_records
from kvtier.tiers.disk.roster import Roster

log = logging.getLogger(__name__)

MIN_SIZE_BYTES = 2 * 2**20
_POLL_SECONDS = 0.1
_SLOW_FACTOR, _SLOW_SECONDS = 4, 0.25
"""A drive is slow when a write takes it both so many times and so much longer than the others."""
_SLOW_PAUSES = 20
"""It is then spared for so many times that write's length, so it delays a twentieth of the time."""


class Checked(NamedTuple):
    chunks: int
    size_bytes: int
    damaged: list[bytes]
    """Their keys."""


def check_size(size_bytes: int) -> None:
    if size_bytes < MIN_SIZE_BYTES:
        raise StartupError(
            f"disk_size is {format_size(size_bytes)}; make it at least "
            f"{format_size(MIN_SIZE_BYTES)}, or 0 to turn the disk tier off"
        )


class DiskTier:
    name = "disk"

    def __init__(
        self,
        paths: Sequence[Path],
        size_bytes: int,
        *,
        compression: Compression = "auto",
        specs: Specs = no_specs,
        roster: Path | None = None,
    ) -> None:
        """Each path is a drive of `size_bytes`. Those that can't be opened are left out."""
        check_size(size_bytes)
        self._paths = list(paths)
        self._codec = Codec(compression, specs)
        self._roster = Roster(roster)
        drives, self._lost = open_drives(paths, Quota(size_bytes), self._roster)
        self._queues = [DriveQueue(drive, self._codec.reads) for drive in drives]
        self._last_serial = max(drive.last_serial for drive in drives)
        self._changing = threading.RLock()
        self._is_closed = False
        self.capacity_bytes = sum(drive.quota.capacity_bytes for drive in drives)

    def footprint(self, size_bytes: int) -> int:
        return int(blocks_for(size_bytes)) * BLOCK_BYTES

    @property
    def paths(self) -> list[Path]:
        """Of the drives that are open."""
        return [queue.drive.path for queue in self._queues]

    @property
    def write_bytes_per_second(self) -> float:
        """Of late, and 0 until it has been measured."""
        return 1 / (self._codec.writes.seconds_per_byte or math.inf)

    def status(self) -> list[DriveStatus]:
        known = {queue.drive.path: queue.status() for queue in self._queues}
        return [known.get(at) or DriveStatus(at, "lost", self._lost[at]) for at in self._paths]

    def holds(self, keys: Sequence[bytes]) -> list[bool]:
        return [holder >= 0 for holder in self._holders(b"".join(keys))]

    def _holders(self, keys: bytes) -> list[int]:
        """The number of each key's drive, or -1."""
        held = np.array([queue.drive.find(keys)["serial"] > 0 for queue in self._queues])
        return np.where(held.any(axis=0), held.argmax(axis=0), -1).tolist()  # type: ignore[no-any-return]

    def scan(self) -> Iterable[tuple[ChunkInfo, float]]:
        with self._changing:
            if len(self._answering()) < len(self._queues):
                raise TierError("the disk tier can't be listed: a drive does not answer")
            try:
                parts = [queue.drive.records(is_last_time=True) for queue in self._queues]
            except OSError as error:
                raise TierError(f"the disk tier can't be listed: {error}") from error
        return listing.parents_first(parts)

    # Reads

    def start_reads(
        self, reads: Sequence[tuple[ChunkInfo, Buffers]]
    ) -> list[tuple[Sequence[int], Future[Errors]]]:
        """Does not block. Gives the groups of positions that end together, with their errors."""
        if self._is_closed:
            return [_failed(range(len(reads)), TierError("the disk tier is closed"))]
        keys = b"".join([chunk.key for chunk, _ in reads])
        sizes = np.array([chunk.size_bytes for chunk, _ in reads], np.uint64)
        started, is_absent = [], np.ones(len(reads), bool)
        for queue in self._queues:
            found = queue.drive.find(keys)
            stored = found["stored_bytes"]
            fits = np.where(found["coding"] == RAW, stored == sizes, stored <= sizes)
            held = np.flatnonzero((found["serial"] > 0) & fits & is_absent)
            is_absent[held] = False
            if len(held) and queue.are_reads_stalled:
                error = TierError(f"the drive at {queue.drive.path} does not answer")
                error.is_logged = True
                started.append(_failed(held.tolist(), error))
                continue
            # A restore needs its first chunks first.
            for group in sorted((held[one] for one in in_block_order(found[held])), key=np.min):
                positions = group.tolist()
                reading = queue.read(found[group], [reads[at] for at in positions])
                started.append((positions, reading))
        if absent := np.flatnonzero(is_absent).tolist():
            started.append(_failed(absent, ChunkLost("the chunk is on no drive")))
        return started

    def is_stalled(self, keys: Sequence[bytes]) -> bool:
        """Whether a drive hangs that a group with these keys may be waiting for.

        Once they have been deleted, that is any drive.
        """
        holders = set(self._holders(b"".join(keys))) - {-1} or range(len(self._queues))
        return any(self._queues[number].are_reads_stalled for number in holders)

    def read(self, chunk: ChunkInfo, into: Buffers) -> None:
        ((_, reading),) = self.start_reads([(chunk, into)])
        if error := reading.result()[0]:
            raise error

    def verify(self) -> Iterator[Checked]:
        """Read back every chunk: all drives at once, each in the order of its blocks."""
        waiting = {queue: _checks(queue) for queue in self._queues}
        running: dict[Future[list[bytes]], tuple[DriveQueue, Rows]] = {}
        free = deque(self._queues * (READ_THREADS // 2))  # The other threads are for restores.
        while free or running:
            while free:
                queue = free.popleft()
                if (locations := next(waiting[queue], None)) is not None:
                    running[queue.check(locations)] = queue, locations
            for future in wait(running, _POLL_SECONDS, FIRST_COMPLETED).done:
                queue, locations = running.pop(future)
                free.append(queue)
                yield Checked(len(locations), int(locations["stored_bytes"].sum()), future.result())
            if running and all(queue.are_reads_stalled for queue, _ in running.values()):
                path = next(iter(running.values()))[0].drive.path
                raise TierError(f"the drive at {path} does not answer")

    # Changes

    def write(self, chunks: Sequence[tuple[ChunkInfo, Buffers]], used_at: float) -> None:
        encode = self._codec.encode
        self.store([Entry(chunk, used_at, *encode(chunk, buffers)) for chunk, buffers in chunks])

    def store(self, entries: Sequence[Entry], *, spare_room: bool = True) -> None:
        """As `write`, for bytes that are coded already.

        Without `spare_room`, files grow by no more than they must, and into the histories' room.
        """
        entries = list({entry.chunk.key: entry for entry in entries}.values())
        records = new_records(entries)
        with self._changing, self._codec.writes.transfer(int(records["stored_bytes"].sum())):
            self._delete(records["key"].tobytes())
            usable = [queue for queue in self._queues if queue.takes_writes] or self._answering()
            failures = [] if usable else [OSError(errno.ETIMEDOUT, "no drive answers")]
            left = np.arange(len(records))
            while len(left):
                if (shares := self._spread(records, left, usable)) is None:
                    raise _tier_error(failures)
                failed = self._write_shares(records, entries, shares, spare_room)
                failures += failed.values()
                usable = [queue for queue in usable if queue not in failed]
                left = np.sort(np.array([at for queue in failed for at in shares[queue]], int))

    def _spread(
        self, records: Rows, positions: Rows, usable: Sequence[DriveQueue]
    ) -> dict[DriveQueue, list[int]] | None:
        """Each chunk goes to the next drive after its parent's that has room. None if none has."""
        records, queues = records.take(positions), self._queues
        free = [queue.drive.free_blocks if queue in usable else 0 for queue in queues]
        counts = blocks_for(records["stored_bytes"]).tolist()
        if len(queues) == 1:
            return {queues[0]: positions.tolist()} if sum(counts) <= free[0] else None
        shares: dict[DriveQueue, list[int]] = {}
        placed: dict[bytes, int] = {}
        rows = records[["key", "parent"]].tolist()
        holders = self._holders(records["parent"].tobytes())
        for at, (key, parent), before, blocks in zip(
            positions.tolist(), rows, holders, counts, strict=True
        ):
            if (before := placed.get(parent, before)) < 0:
                before = int.from_bytes(key[:2])
            turns = (number % len(queues) for number in range(before + 1, before + 1 + len(queues)))
            if (number := next((one for one in turns if free[one] >= blocks), None)) is None:
                return None
            placed[key], free[number] = number, free[number] - blocks
            shares.setdefault(queues[number], []).append(at)
        return shares

    def _write_shares(
        self,
        records: Rows,
        entries: Sequence[Entry],
        shares: Mapping[DriveQueue, list[int]],
        spare_room: bool,
    ) -> dict[DriveQueue, OSError]:
        """Write to all of the drives at once, and give those that failed."""
        records["serial"] = self._last_serial + 1 + np.arange(len(records))
        self._last_serial += len(records)
        abandoned, writes, sizes = Flag(), {}, {}
        for queue, share in shares.items():
            write = partial(
                queue.drive.write,
                records.take(share),
                [entries[at].stored for at in share],
                abandoned,
                spare_room=spare_room,
            )
            sizes[queue] = int(records["stored_bytes"][share].sum())
            writes[queue] = queue.change(write, sizes[queue])
        failed = self._await(writes)
        abandoned.set()
        for queue in failed:
            if not writes[queue].done():
                # It may be the commit that hangs, and that may yet succeed.
                queue.change(partial(_undo, queue.drive, records["key"][shares[queue]].tobytes()))
        _judge_speeds(
            {one: (writes[one].result(), sizes[one]) for one in writes if one not in failed}
        )
        return failed

    def _await(self, changes: Mapping[DriveQueue, Future[Any]]) -> dict[DriveQueue, OSError]:
        """Gives the failures. A drive that hangs is given up on, unless it is the only one."""
        while waited := [
            future
            for queue, future in changes.items()
            if not future.done() and (len(self._queues) == 1 or not queue.is_stalled)
        ]:
            wait(waited, _POLL_SECONDS)
        failed: dict[DriveQueue, OSError] = {}
        for queue, future in changes.items():
            path = str(queue.drive.path)
            if not future.done():
                failed[queue] = OSError(errno.ETIMEDOUT, "it does not answer", path)
            elif isinstance(error := future.exception(), OSError):
                failed[queue] = OSError(error.errno, error.strerror, path)
            elif error:
                raise error
        return failed

    def touch(self, keys: Sequence[bytes], used_at: float) -> None:
        """A time of use is worth no error, and no wait for a drive that is unwell."""
        packed = b"".join(keys)
        with self._changing:
            self._check_open()
            self._await(
                {
                    queue: queue.change(partial(queue.drive.touch, packed, used_at))
                    for queue in self._queues
                    if queue.takes_writes and queue.drive.find(packed)["serial"].any()
                }
            )

    def delete(self, keys: Sequence[bytes], erased: Sequence[bytes] = ()) -> None:
        """`erased` are those of the keys that a session has given up. Their extents become zeros.

        A drive that is out, or behind with its deletes, may hold more of that KV. It is stale
        from then on, and starts empty unless it catches up first.
        """
        with self._changing:
            self._delete(b"".join(keys), b"".join(erased))

    @property
    def trusts_unseen_chunks(self) -> bool:
        """Whether a restart would take chunks from a drive that is now out or behind."""
        return self._roster.has_others(self._current_ids())

    def _current_ids(self) -> list[int]:
        return [queue.drive.id for queue in self._queues if not queue.drive.has_deletes]

    def _delete(self, keys: bytes, erased: bytes = b"") -> None:
        """A drive that fails at it holds up no other, and catches up at a later change."""
        self._check_open()
        for queue in self._queues:
            queue.drive.forget(erased, erase=True)
            queue.drive.forget(keys)
        failed = self._commit_deletes([queue for queue in self._queues if queue.takes_deletes])
        if not (current := self._current_ids()):
            reason = next(iter(failed.values()), "no drive answers")
            raise TierError(f"the disk tier can't delete: {reason}")
        try:
            (self._roster.keep_only if erased else self._roster.add)(current)
        except OSError as error:
            raise TierError(f"the disk tier can't note which drives are stale: {error}") from error

    def _commit_deletes(self, able: Sequence[DriveQueue]) -> dict[DriveQueue, OSError]:
        behind = [queue for queue in able or self._answering() if queue.drive.has_deletes]
        return self._await({queue: queue.change(queue.drive.commit_deletes) for queue in behind})

    def _answering(self) -> list[DriveQueue]:
        """If no drive is well, any of these may try."""
        return [queue for queue in self._queues if not queue.is_stalled]

    def _check_open(self) -> None:
        if self._is_closed:
            raise TierError("the disk tier is closed")

    def close(self) -> None:
        with self._changing:
            if not self._is_closed:
                self._is_closed = True
                self._commit_deletes(self._answering())
                with suppress(OSError):
                    self._roster.add(self._current_ids())
                for queue in self._queues:
                    queue.close()


def _failed(positions: Sequence[int], error: TierError) -> tuple[Sequence[int], Future[Errors]]:
    future: Future[Errors] = Future()
    future.set_result([error] * len(positions))
    return positions, future


def _checks(queue: DriveQueue) -> Iterator[Rows]:
    locations = queue.drive.locations()
    return (locations[group] for group in in_block_order(locations))


def _undo(drive: Drive, keys: bytes) -> None:
    drive.forget(keys)
    drive.commit_deletes()


def _judge_speeds(writes: Mapping[DriveQueue, tuple[float, int]]) -> None:
    """Takes the seconds and the bytes of writes that ran at the same time."""
    for queue, (seconds, size_bytes) in writes.items():
        others = [
            their_seconds * max(1, size_bytes / max(1, their_bytes))
            for other, (their_seconds, their_bytes) in writes.items()
            if other is not queue
        ]
        usual = statistics.median_low(others) if others else math.inf
        if seconds > max(_SLOW_FACTOR * usual, usual + _SLOW_SECONDS):
            note = f"a write took {seconds:.2f} s, and {usual:.2f} s on the other drives"
            queue.report("slow", note, _SLOW_PAUSES * seconds)
        else:
            queue.report("ok")


def _tier_error(failures: Sequence[OSError]) -> TierError:
    """With no room on the drives that work, deleting chunks helps whatever ails the others."""
    if failures and all(failure.errno not in FULL_ERRNOS for failure in failures):
        return TierError(f"the disk tier can't write: {failures[0]}")
    return TierFull(
        f"the disk tier is full: {failures[-1] if failures else 'disk_size is used up'}"
    )
