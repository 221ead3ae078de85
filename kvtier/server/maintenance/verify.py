"""The integrity check: the accounts add up, and all that is stored reads back."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field

from kvtier.cache.manager import CacheManager
from kvtier.core.errors import Damaged, Unavailable
from kvtier.eventloop.slices import in_slices
from kvtier.history import Sessions, records
from kvtier.history.database import Database
from kvtier.server.maintenance.accounts import Findings, check_accounts
from kvtier.transfer import Leases
from kvtier.transfer.session_refs import SessionRefs
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1.records_pb2 import SessionRecord


@dataclass
class _Rows:
    """What the sessions' records add up to."""

    tenant_bytes: Counter[str] = field(default_factory=Counter)
    tails: Counter[bytes] = field(default_factory=Counter)


async def verify(
    sessions: Sessions, cache: CacheManager, leases: Leases, refs: SessionRefs, deadline: Deadline
) -> Findings:
    findings = Findings()
    await check_accounts(cache, leases, findings)
    if await sessions.journal.mend_keys():
        findings.problems.append("the key file was damaged, and has been written again from memory")
    await _check_sessions(sessions, refs, findings)
    await _read_chunks(cache, findings, deadline)
    return findings


async def _check_sessions(sessions: Sessions, refs: SessionRefs, findings: Findings) -> None:
    known = len(findings.problems)
    before = await _settle(sessions)
    rows = await asyncio.to_thread(_read_histories, sessions.database, findings)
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


def _read_histories(database: Database, findings: Findings) -> _Rows:
    rows = _Rows()
    try:
        for key, row in database.scan("sessions"):
            findings.sessions += 1
            if row is None:
                findings.problems.append(str(records.damaged_record(key)))
                continue
            record = SessionRecord.FromString(row)
            rows.tenant_bytes[record.tenant] += record.size_bytes
            rows.tails.update(chain.tail for chain in record.chains if chain.tail)
            try:
                records.read_session(database, record.tenant, record.id)
            except Damaged as error:
                findings.problems.append(str(error))
        for key, replaced in database.scan_owned("replaced"):
            if replaced is None and (owner := records.record_of(database, key[:32])):
                findings.problems.append(f"a replaced history of session {owner.id!r} is damaged")
    except Damaged as error:
        findings.problems.append(f"the session database is damaged: {error}")
    return rows


async def _read_chunks(cache: CacheManager, findings: Findings, deadline: Deadline) -> None:
    for tier in (backend.state for backend in cache.local_backends):
        async for chunk in in_slices(cache.index):
            if not tier.holds(chunk):
                continue
            name = f"chunk {chunk.info.key.hex()[:16]} in the {tier.name} tier"
            if (pages := await cache.host.reserve(chunk, deadline)) is None:
                findings.problems.append(f"{name} was not read, for lack of host pages")
                continue
            with pages:
                if tier.holds(chunk):
                    findings.chunks += 1
                    if not await cache.loader.read(chunk, pages, tier.bit):
                        findings.problems.append(f"{name} is damaged or can't be read")
