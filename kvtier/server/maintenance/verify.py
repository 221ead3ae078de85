"""The integrity check: the accounts add up, and all that is stored reads back."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from kvtier.cache import CacheManager
from kvtier.cache.backends.disk import DiskBackend
from kvtier.core.errors import Damaged, Unavailable
from kvtier.eventloop.slices import in_batches
from kvtier.history import Sessions, records
from kvtier.history.database import Database
from kvtier.history.records import referenced_keys
from kvtier.memory.pages import Scratch
from kvtier.server.maintenance.accounts import Findings, check_accounts
from kvtier.tiers.base import TierError
from kvtier.transfer import Leases
from kvtier.transfer.session_refs import SessionRefs
from kvtier.wire.v1.records_pb2 import SessionRecord

_Item = TypeVar("_Item")

_STEP_SECONDS = 0.025
# While restores read the disk, this leaves them four fifths of its time.
_YIELD_SECONDS = 4 * _STEP_SECONDS


@dataclass
class _Rows:
    """What the sessions' records add up to."""

    tenant_bytes: Counter[str] = field(default_factory=Counter)
    tails: Counter[bytes] = field(default_factory=Counter)


async def verify(
    sessions: Sessions, cache: CacheManager, leases: Leases, refs: SessionRefs, findings: Findings
) -> None:
    """Adds to `findings` as it goes, so that they tell its progress. It may be cancelled."""
    disks = [backend for backend in cache.backends if isinstance(backend, DiskBackend)]
    findings.total_sessions = sessions.count
    findings.total_chunks = sum(backend.state.chunks for backend in disks)
    await check_accounts(cache, leases, findings)
    if await sessions.journal.mend_keys():
        findings.problems.append("the key file was damaged, and has been written again from memory")
    await _check_sessions(sessions, refs, findings)
    for backend in disks:
        await _read_chunks(cache, backend, findings)
        await _find_absent_chunks(cache, backend, findings)


async def _step(blocking: Iterator[_Item]) -> list[_Item]:
    """The items that a thread gets in a moment. There are none only at the end."""

    def take() -> list[_Item]:
        items, until = [], time.monotonic() + _STEP_SECONDS
        for item in blocking:
            items.append(item)
            if time.monotonic() >= until:
                break
        return items

    return await asyncio.to_thread(take)


async def _check_sessions(sessions: Sessions, refs: SessionRefs, findings: Findings) -> None:
    known = len(findings.problems)
    before = await _settle(sessions)
    rows = _Rows()
    reading = _read_histories(sessions.database, rows, findings)
    while await _step(reading):
        pass
    quota, stored_bytes, differences = sessions.quota, rows.tenant_bytes.total(), []
    if (sessions.count, quota.used_bytes) != (findings.sessions, stored_bytes):
        differences.append(
            f"{sessions.count} histories in {quota.used_bytes} bytes are counted, "
            f"but {findings.sessions} in {stored_bytes} are stored"
        )
    elif quota.tenant_bytes != rows.tenant_bytes:
        differences.append("histories are counted against the wrong tenants")
    if not refs.are(rows.tails):
        differences.append("the chunks that are kept for sessions are not those that they end in")
    # The scan is no snapshot, so its sums hold only if nothing was written meanwhile.
    if before is None or before != await _settle(sessions):
        findings.skipped.append("the counts of histories, since some changed meanwhile")
    elif len(findings.problems) > known:
        findings.skipped.append("the counts of histories, since some are damaged")
    else:
        findings.problems += [f"{text}; a restart counts them anew" for text in differences]


async def _settle(sessions: Sessions) -> int | None:
    """Bring the records up to date. Gives the journal's mark, unless they may still lag."""
    try:
        await sessions.write_hints()
    except Unavailable:
        return None
    return None if sessions.has_hints else sessions.journal.mark


def _read_histories(database: Database, rows: _Rows, findings: Findings) -> Iterator[None]:
    """Pauses before each row."""
    try:
        for key, row in database.scan("sessions"):
            yield
            findings.sessions += 1
            if row is None:
                findings.problems.append(str(records.damaged_record(key)))
                continue
            record = SessionRecord.FromString(row)
            rows.tenant_bytes[record.tenant] += record.size_bytes
            rows.tails.update(referenced_keys(record))
            try:
                records.read_session(database, record.tenant, record.id)
            except Damaged as error:
                findings.problems.append(str(error))
        for key, replaced in database.scan_owned("replaced"):
            yield
            if replaced is None and (owner := records.record_of(database, key[:32])):
                findings.problems.append(f"a replaced history of session {owner.id!r} is damaged")
    except Damaged as error:
        findings.problems.append(f"the session database is damaged: {error}")


async def _read_chunks(cache: CacheManager, backend: DiskBackend, findings: Findings) -> None:
    checking = backend.disk.verify()
    try:
        while step := await _step(checking):
            for checked in step:
                findings.chunks += checked.chunks
                findings.read_bytes += checked.size_bytes
                await _read_again(cache, backend, checked.damaged, findings)
            if backend.reads_end_at > time.monotonic():
                await asyncio.sleep(_YIELD_SECONDS)
    except TierError as error:
        findings.problems.append(f"the disk tier was not read to its end: {error}")


async def _find_absent_chunks(
    cache: CacheManager, backend: DiskBackend, findings: Findings
) -> None:
    """Those that the index takes to be on disk, though no drive has them."""
    bit = backend.state.bit
    async for chunks in in_batches(cache.index):
        keys = [chunk.info.key for chunk in chunks if chunk.tiers & bit]
        absent = [key for key, held in zip(keys, backend.disk.holds(keys), strict=True) if not held]
        await _read_again(cache, backend, absent, findings)


async def _read_again(
    cache: CacheManager, backend: DiskBackend, keys: Iterable[bytes], findings: Findings
) -> None:
    """As a restore would, which drops what is lost. A chunk may have been rewritten meanwhile."""
    for chunk in map(cache.index.get, keys):
        if chunk is None or not backend.state.holds(chunk):
            continue
        with Scratch(chunk.info.size_bytes) as pages:
            if not await cache.loader.read(chunk, pages, backend.state.bit):
                name = chunk.info.key.hex()[:16]
                findings.problems.append(
                    f"chunk {name} in the disk tier is damaged or can't be read"
                )
