"""Fits a drive into a smaller quota, in place, so that it needs no free room."""

import errno
import logging
import mmap
import time
from collections.abc import Mapping

import numpy as np

from kvtier._disk import Flag
from kvtier.tiers.disk.drive import Drive
from kvtier.tiers.disk.queue import in_block_order
from kvtier.tiers.disk.record import BLOCK_BYTES, Rows, blocks_for, locations_of

log = logging.getLogger(__name__)

_DEADLINE_SECONDS = 30.0
"""The daemon is not serving yet, and KV can be rebuilt."""
_BATCH_BLOCKS = 64 * 2**20 // BLOCK_BYTES


def shrink(drive: Drive, records: Rows, used_at: Mapping[bytes, float]) -> None:
    """Keep the most recently used chunks that fit, and heads before tails."""
    log.info("disk_size has shrunk; keeping the most recently used KV in %s", drive.path)
    uses = np.array([used_at[key] for key in records["key"].tolist()])
    records = records[np.lexsort((records["start"], -uses))]
    fits = blocks_for(records["size_bytes"]).cumsum() * BLOCK_BYTES <= drive.quota.capacity_bytes
    drive.forget(records["key"][~fits].tobytes())
    drive.commit_deletes()
    records = records[fits]
    astray, deadline = records[drive.are_astray(records)], time.monotonic() + _DEADLINE_SECONDS
    batches = blocks_for(astray["stored_bytes"]).cumsum() // _BATCH_BLOCKS
    for batch in np.split(astray, np.flatnonzero(np.diff(batches)) + 1):
        if time.monotonic() < deadline:
            _move(drive, batch)
        else:
            drive.forget(batch["key"].tobytes())
    drive.commit_deletes()
    drive.truncate()


def _move(drive: Drive, records: Rows) -> None:
    """Write the chunks anew, which puts them within the quota. They keep their serials."""
    sizes = records["stored_bytes"].tolist()
    starts = (np.append(0, blocks_for(records["stored_bytes"]).cumsum()) * BLOCK_BYTES).astype(int)
    memory = memoryview(mmap.mmap(-1, starts[-1] + 1, mmap.MAP_PRIVATE))
    stored = [[memory[at : at + size]] for at, size in zip(starts.tolist(), sizes, strict=False)]
    locations, sound = locations_of(records), np.zeros(len(records), bool)
    for group in in_block_order(locations):
        sound[group] = np.equal(drive.read(locations[group], [stored[at] for at in group]), 0)
    drive.forget(records["key"].tobytes())
    records = records[sound]
    records["first_block"] = records["extents"] = records["extents_hash"] = 0
    try:
        drive.write(records, [stored[at] for at in np.flatnonzero(sound)], Flag(), spare_room=False)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
