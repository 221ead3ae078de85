"""Checks a drive's index, and builds a new one from what is left of it and from the headers."""

import errno
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
from sortedcontainers import SortedList

from kvtier.tiers.disk.extents import ExtentFiles
from kvtier.tiers.disk.extents.allocator import gaps
from kvtier.tiers.disk.folder import FULL_ERRNOS, Folder
from kvtier.tiers.disk.index.client import Index, IndexDamaged
from kvtier.tiers.disk.index.process import split_records
from kvtier.tiers.disk.index.salvage import Salvage
from kvtier.tiers.disk.record import (
    BLOCK_BYTES,
    RECORD,
    Extent,
    Fragments,
    Rows,
    blocks_for,
    checksum,
    extents_of,
    hash_extents,
    seals,
)

_SEARCHED_BLOCKS = 1024
_MAX_READ_FAILURES = 1000
"""Bad sectors are passed over. With more than these, the drive is dead."""
_PUT_ROWS = 2**14
_EXTENT_BYTES = 16


class Contents(NamedTuple):
    records: Rows
    fragments: Fragments


class Loaded(NamedTuple):
    records: Rows
    fragments: Fragments
    used: Rows
    """The extents of them all, in block order."""


def load(index: Index) -> Loaded:
    """Raises `IndexDamaged` unless every record is sound."""
    records = index.records()
    if not np.array_equal(records["seal"], seals(records)):
        raise IndexDamaged("a record has a wrong seal")
    fragments = index.fragments(records)
    if not _has_extents(records, fragments).all():
        raise IndexDamaged("a list of extents is wrong")
    if _has_overlap(used := extents_of(records, fragments)):
        raise IndexDamaged("two records claim the same blocks")
    return Loaded(records, fragments, used)


def _has_extents(records: Rows, fragments: Fragments) -> Rows:
    is_sound = records["extents"] <= 1
    listed = records[~is_sound][["serial", "extents_hash"]].tolist()
    is_sound[~is_sound] = [hash_extents(fragments.get(one, b"")) == known for one, known in listed]
    return is_sound


def mend(folder: Folder, extents: ExtentFiles, limit_bytes: int, live: Rows | None = None) -> int:
    """Replace the index, and give its number of records. If given, only `live` serials stay."""
    with closing(Salvage(folder.index)) as salvage:
        rows = [one for _, row in salvage.rows("records") for one in split_records(row)]
        fragments = {int.from_bytes(key): row for key, row in salvage.rows("extents")}
        small = {int.from_bytes(key): row for key, row in salvage.rows("small")}
    records = np.frombuffer(b"".join(rows), RECORD)
    records = records[records["seal"] == seals(records)]
    records = records[_has_extents(records, fragments) & _has_bytes(records, small)]
    # A second flaw may have brought back old rows, so those are held to each other too.
    known = _consistent(Contents(records[np.argsort(records["serial"])[::-1]], fragments))
    found = _search_headers(extents, gaps(extents_of(*known), extents.blocks))
    records = np.concatenate([known.records, found.records], dtype=RECORD)
    if live is not None:
        records = records[np.isin(records["serial"], live)]
    records, fragments = _consistent(Contents(records, found.fragments | known.fragments))
    records = records[np.argsort(records["serial"])]
    records["seal"] = seals(records)
    try:
        _build(folder, limit_bytes, Contents(records, fragments), small)
    except OSError as error:
        if error.errno not in FULL_ERRNOS:
            raise
        folder.index.unlink(missing_ok=True)
        _build(folder, limit_bytes, Contents(records, fragments), small)
    return len(records)


def _has_bytes(records: Rows, small: dict[int, bytes]) -> Rows:
    is_sound = records["extents"] > 0
    listed = records[~is_sound][["serial", "key", "checksum"]].tolist()
    is_sound[~is_sound] = [
        checksum(key, small.get(one, b"")) == known for one, key, known in listed
    ]
    return is_sound


def _search_headers(extents: ExtentFiles, unknown: list[Extent]) -> Contents:
    """The chunks whose headers lie in these blocks, newest first. Payloads are leapt over."""
    packed, fragments, failures = bytearray(), Fragments(), 0
    for block, length in unknown:
        end_block, count = block + length, 1
        while block < end_block:
            try:
                block, data = extents.read_blocks(block, min(count, end_block - block))
            except OSError as error:
                failures += 1
                if error.errno != errno.EIO or failures > _MAX_READ_FAILURES:
                    raise
                block, count = block + (count == 1), 1
                continue
            reached = block + len(data) // BLOCK_BYTES
            for record, listed in _headers(data, block, extents.seed):
                packed += record.tobytes()
                blocks = int(blocks_for(record["stored_bytes"]))
                if record["extents"] > 1:
                    fragments[int(record["serial"])] = listed
                    blocks = int.from_bytes(listed[8:_EXTENT_BYTES], "little")
                reached = max(reached, int(record["first_block"]) + blocks)
            # Large chunks are found with one small read each, and the rest in long ones.
            is_leap = reached - block > max(count, 64)
            block, count = reached, 1 if is_leap else min(2 * count, _SEARCHED_BLOCKS)
    records = np.frombuffer(packed, RECORD)
    records = records[_has_extents(records, fragments)]
    return Contents(records[np.argsort(records["serial"])[::-1]], fragments)


def _headers(data: bytes, first_block: int, seed: int) -> Iterator[tuple[Rows, bytes]]:
    """Each header among these blocks, as its record and its list of extents."""
    blocks = np.frombuffer(data, np.uint8).reshape(-1, BLOCK_BYTES)
    records = blocks[:, : RECORD.itemsize].copy().view(RECORD).ravel()
    is_in_place = records["first_block"] == first_block + np.arange(len(records))
    for at in np.flatnonzero(is_in_place & (records["seal"] == seals(records, seed))):
        listed = blocks[at, RECORD.itemsize :][: int(records[at]["extents"]) * _EXTENT_BYTES]
        yield records[at : at + 1].reshape(()), listed.tobytes()


def _consistent(contents: Contents) -> Contents:
    """Without the records that share a serial, a key or a block with one before them."""
    records, fragments = contents
    for name in ("serial", "key"):
        records = records[np.sort(np.unique(records[name], return_index=True)[1])]
    if _has_overlap(extents_of(records, fragments)):
        taken, kept = SortedList(), []
        for at in range(len(records)):
            extents = extents_of(records[at : at + 1], fragments).cumsum(axis=1).tolist()
            before = (next(taken.irange(maximum=[end], reverse=True), [0, 0]) for _, end in extents)
            if all(other[1] <= first for other, (first, _) in zip(before, extents, strict=True)):
                taken.update(extents)
                kept.append(at)
        records = records[kept]
    listed = records["serial"][records["extents"] > 1].tolist()
    return Contents(records, {serial: fragments[serial] for serial in listed})


def _has_overlap(extents: Rows) -> bool:
    return bool((extents[:-1].sum(axis=1) > extents[1:, 0]).any())


def _build(folder: Folder, limit_bytes: int, contents: Contents, small: dict[int, bytes]) -> None:
    try:
        with closing(Index(folder.draft, limit_bytes)) as index:
            index.create()
            for at in range(0, len(contents.records), _PUT_ROWS):
                records = contents.records[at : at + _PUT_ROWS]
                serials = records["serial"][records["extents"] == 0].tolist()
                held = {serial: small[serial] for serial in serials}
                index.put(records, contents.fragments, held, spare_room=False)
            index.sync()
        folder.adopt_draft()
    finally:
        folder.draft.unlink(missing_ok=True)
