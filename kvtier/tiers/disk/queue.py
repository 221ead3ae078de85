"""The work that waits for one drive, and whether the drive keeps up with it.

A drive is `slow` after a write that took 4 times as long as on the others and 0.25 s longer, and
then gets no writes for 20 times that long. It is `failing` after an error, and gets none for 5 s.
It is `stalled` once its oldest read has taken 3 s, or a write 5 s, plus a second for each 8 MiB. A
batch of writes pauses for the drive's reads during its first 0.2 s.
"""

import errno
import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar, get_args

import numpy as np

from kvtier.core.chunks import ChunkInfo
from kvtier.threads.breaker import Breaker
from kvtier.threads.outage import Outage
from kvtier.tiers.base import Buffers, ChunkLost, TierError
from kvtier.tiers.codec import RAW, Meter, decode
from kvtier.tiers.disk.drive import Drive
from kvtier.tiers.disk.extents import groups
from kvtier.tiers.disk.folder import FULL_ERRNOS
from kvtier.tiers.disk.record import Rows
from kvtier.tiers.disk.workers import Workers

log = logging.getLogger(__name__)

READ_THREADS = 16
READ_PATIENCE_SECONDS = 3.0
CHANGE_PATIENCE_SECONDS = 5.0
_SLOWEST_BYTES_PER_SECOND = 8 * 2**20
"""A job gets this much more patience for its bytes."""
_PAUSE_SECONDS = 5.0

_Result = TypeVar("_Result")
Errors = list[TierError | None]
DriveState = Literal["ok", "full", "slow", "failing", "stalled", "lost"]


class DriveStatus(NamedTuple):
    path: Path
    state: DriveState
    note: str
    """Why it is not ok."""
    chunks: int = 0
    used_bytes: int = 0
    capacity_bytes: int = 0

    @property
    def is_well(self) -> bool:
        return self.state in ("ok", "full")


def in_block_order(locations: Rows) -> list[Rows]:
    """Positions among the locations, in groups that one thread each should read."""
    is_small = locations["extents"] == 0
    small, large = np.flatnonzero(is_small), np.flatnonzero(~is_small)
    small = small[np.argsort(locations["serial"][small])]
    large = large[np.argsort(locations["first_block"][large])]
    return [one[part] for one in (small, large) if len(one) for part in groups(locations[one])]


class DriveQueue:
    """Reads run on several threads, and changes in order on one. No method blocks but `close`."""

    def __init__(self, drive: Drive, read_meter: Meter) -> None:
        self.drive = drive
        self._read_meter = read_meter
        self._readers = Workers("kvtier-disk-read", READ_THREADS)
        self._changer = Workers("kvtier-disk-change", 1)
        self._state: DriveState = "ok"
        self._breaker = Breaker(1, pause_seconds=0.0)
        self._outages = {
            state: Outage(log, f"the drive at {drive.path}") for state in get_args(DriveState)
        }
        """One for each state, so that a slow drive's failure is news."""
        self._stalled_at = -math.inf

    @property
    def is_stalled(self) -> bool:
        return self._note_stall(self._readers.is_stalled or self._changer.is_stalled)

    @property
    def are_reads_stalled(self) -> bool:
        return self._note_stall(self._readers.is_stalled)

    def _note_stall(self, is_stalled: bool) -> bool:
        """Waiters ask many times a second, so it counts as a failure once in each patience."""
        if is_stalled and (now := time.monotonic()) - self._stalled_at > READ_PATIENCE_SECONDS:
            self._stalled_at = now
            self._outages["stalled"].failed("it does not answer")
        return is_stalled

    @property
    def takes_writes(self) -> bool:
        return not (self._breaker.wait_seconds or self.is_stalled)

    @property
    def takes_deletes(self) -> bool:
        return self.takes_writes or (self._state == "slow" and not self.is_stalled)

    def status(self) -> DriveStatus:
        drive, state, note = self.drive, self._state, self._breaker.last_failure
        if self.is_stalled:
            state, note = "stalled", "it does not answer"
        used = len(drive), drive.used_bytes, drive.quota.capacity_bytes
        return DriveStatus(drive.path, state, note, *used)

    def report(self, state: DriveState, note: str = "", pause_seconds: float = 0.0) -> None:
        """The state lasts until the next write. The other drives take writes during the pause."""
        self._state = state
        if state == "ok":
            self._breaker.succeeded()
            for outage in self._outages.values():
                outage.succeeded()
        else:
            self._breaker.failed(note, pause_seconds)
            self._outages[state].failed(note)

    def change(self, call: Callable[[], None], size_bytes: int = 0) -> Future[float]:
        """Gives the seconds that it took."""
        patience_seconds = CHANGE_PATIENCE_SECONDS + size_bytes / _SLOWEST_BYTES_PER_SECOND
        return self._changer.submit(partial(self._change, call), patience_seconds)

    def _change(self, call: Callable[[], None]) -> float:
        began_at = time.monotonic()
        try:
            call()
        except OSError as error:
            if error.errno in FULL_ERRNOS:
                self.report("full", str(error.strerror))
            else:
                self.report("failing", str(error), _PAUSE_SECONDS)
            raise
        return time.monotonic() - began_at

    def read(self, locations: Rows, reads: Sequence[tuple[ChunkInfo, Buffers]]) -> Future[Errors]:
        """One of the groups of `in_block_order`."""
        return self._submit_read(partial(self._read, locations, reads), locations)

    def check(self, locations: Rows) -> Future[list[bytes]]:
        """As `read`, but keeps no bytes, and gives the keys of the chunks that are damaged."""
        return self._submit_read(partial(self._check, locations), locations)

    def _submit_read(self, work: Callable[[], _Result], locations: Rows) -> Future[_Result]:
        size_bytes = int(locations["stored_bytes"].sum())
        patience_seconds = READ_PATIENCE_SECONDS + size_bytes / _SLOWEST_BYTES_PER_SECOND
        return self._readers.submit(work, patience_seconds)

    def _read(self, locations: Rows, reads: Sequence[tuple[ChunkInfo, Buffers]]) -> Errors:
        with self._read_meter.transfer(int(locations["stored_bytes"].sum())):
            codes = self._read_codes(locations, [into for _, into in reads])
        errors: list[TierError | None] = [None] * len(reads)
        for at in np.flatnonzero(np.array(codes) | (locations["coding"] != RAW)).tolist():
            chunk, into = reads[at]
            try:
                if codes[at]:
                    raise ChunkLost(self._describe(chunk.key, codes[at]))
                decode(int(locations["coding"][at]), into, int(locations["stored_bytes"][at]))
            except ChunkLost as error:
                error.is_logged = codes[at] not in (0, errno.EBADMSG)
                errors[at] = error.with_traceback(None)
        return errors

    def _check(self, locations: Rows) -> list[bytes]:
        try:
            suspects = locations[np.flatnonzero(self._read_codes(locations, None))]
        except KeyError:
            # One of them has been deleted meanwhile, and its list of extents with it.
            return self._check(rest) if len(rest := self._still_there(locations)) else []
        return self._still_there(suspects)["key"].tolist()  # type: ignore[no-any-return]

    def _still_there(self, locations: Rows) -> Rows:
        found = self.drive.find(locations["key"].tobytes())
        return locations.compress(found["serial"] == locations["serial"])

    def _read_codes(self, locations: Rows, into: Sequence[Buffers] | None) -> list[int]:
        try:
            codes = self.drive.read(locations, into)
        except OSError as error:
            codes = [error.errno or errno.EIO] * len(locations)
        if failures := set(codes) - {0, errno.EBADMSG}:
            self.report("failing", f"a read failed: {os.strerror(min(failures))}", _PAUSE_SECONDS)
        return codes

    def _describe(self, key: bytes, code: int) -> str:
        reason = "its checksum is wrong" if code == errno.EBADMSG else os.strerror(code)
        return f"chunk {key.hex()} can't be read from {self.drive.path}: {reason}"

    def close(self) -> None:
        """A drive that hangs keeps its files open, since its threads may yet use them."""
        if self._readers.close():
            self.change(self.drive.close)
        self._changer.close()
