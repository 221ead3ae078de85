"""Histories from a backup into the daemon, where they undo nothing that has happened since."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Sequence
from enum import StrEnum, auto

from kvtier.core.errors import Conflict, Damaged, SessionNotFound, Unavailable
from kvtier.history.backup import origins
from kvtier.history.backup.exports import check_stored
from kvtier.history.backup.origins import Origin
from kvtier.history.session import Edit, History
from kvtier.history.sync import HistorySync, Need
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1.backup_pb2 import StoredHistory


class Outcome(StrEnum):
    """admin.proto describes those that leave a history out."""

    IMPORTED = auto()
    UNCHANGED = auto()
    DELETED = auto()
    METADATA = auto()
    SHORTER = auto()
    DIVERGES = auto()
    DAMAGED = auto()
    CHANGED = auto()


CONFLICTS = (Outcome.SHORTER, Outcome.DIVERGES, Outcome.DAMAGED, Outcome.CHANGED)


async def import_histories(
    sync: HistorySync, histories: Sequence[StoredHistory], replace: bool, deadline: Deadline
) -> list[tuple[StoredHistory, Outcome]]:
    """Imports none unless all are well formed."""
    by_session: defaultdict[tuple[str, str], list[tuple[StoredHistory, Edit]]] = defaultdict(list)
    for stored in histories:
        by_session[stored.tenant, stored.id].append((stored, check_stored(stored)))
    step = _overwrite if replace else _merge

    async def in_turn(
        rows: list[tuple[StoredHistory, Edit]],
    ) -> list[tuple[StoredHistory, Outcome]]:
        return [(stored, await step(sync, stored, edit, deadline)) for stored, edit in rows]

    # Together, so that they share their commits.
    done = await asyncio.gather(*map(in_turn, by_session.values()))
    return [pair for pairs in done for pair in pairs]


async def _overwrite(
    sync: HistorySync, stored: StoredHistory, edit: Edit, deadline: Deadline
) -> Outcome:
    before = 0
    with contextlib.ExitStack() as keeping:
        with contextlib.suppress(Damaged):
            session = await sync.session(stored.tenant, stored.id, Need.LATEST, deadline)
            before = session.history.version
            keeping.enter_context(sync.sessions.replaced.always_keeping(session))
        version = await _write(sync, stored, edit._replace(replace=True))
    return Outcome.UNCHANGED if version == before else Outcome.IMPORTED


async def _merge(
    sync: HistorySync, stored: StoredHistory, edit: Edit, deadline: Deadline
) -> Outcome:
    began_at = time.time()
    try:
        session = await sync.session(stored.tenant, stored.id, Need.LATEST, deadline)
    except Damaged:
        return Outcome.DAMAGED
    # A delete that is being committed has taken its time already, and may precede `began_at`.
    async with sync.sessions.locked(stored.tenant, stored.id):
        ours, used_at, origin = session.history, session.used_at, None
    if ours.version:
        origin = await asyncio.to_thread(
            origins.read, sync.sessions.database, session.key, ours.version, session.created_at
        )
    prompt = await edit.prompt.resolve(None)
    theirs = History(stored.version, edit.tokenizer, prompt, stored.metadata)
    is_deleted = await _is_deleted_since(sync, stored, deadline)
    is_later = not is_deleted and _is_later(stored, theirs, ours, used_at, origin)
    # Both are then states of one session, with no save of this daemon's at stake.
    is_successor = is_later and origin is not None and 0 < origin.created_at == stored.created_at
    if not ours.version:
        outcome = Outcome.DELETED if is_deleted else Outcome.IMPORTED
    elif is_successor and theirs[1:] == ours[1:]:
        await _note_origin(sync, stored, ours)
        outcome = Outcome.UNCHANGED
    elif is_successor:
        outcome = Outcome.IMPORTED
    else:
        outcome = _compare(theirs, ours, is_later, is_deleted)
    if outcome is not Outcome.IMPORTED:
        return outcome
    if sync.is_cut_off and ours.version:
        raise Unavailable(
            f"only S3 can tell whether session {stored.id!r} has changed, and it fails: "
            f"{sync.backlog().note}"
        )
    try:
        edit = edit._replace(if_version=ours.version, began_at=began_at)
        version = await _write(sync, stored, edit)
    except Conflict:
        return Outcome.CHANGED
    except SessionNotFound:
        return Outcome.DELETED
    return Outcome.UNCHANGED if version == ours.version else Outcome.IMPORTED


async def _is_deleted_since(sync: HistorySync, stored: StoredHistory, deadline: Deadline) -> bool:
    deleted_at = await sync.sessions.deleted_at(stored.tenant, stored.id)
    if stored.branch_of:
        # This takes in the bucket's tombstone, if it has one.
        with contextlib.suppress(Damaged):
            await sync.session(stored.tenant, stored.branch_of, Need.LATEST, deadline)
        of_parent = await sync.sessions.deleted_at(stored.tenant, stored.branch_of)
        deleted_at = max(deleted_at, of_parent)
    return 0 < deleted_at >= stored.used_at


def _is_later(
    stored: StoredHistory, theirs: History, ours: History, used_at: float, origin: Origin | None
) -> bool:
    """Whether both the clock and the version say that the backup's history came after ours.

    Neither is enough alone: a stale copy can be used late, and each daemon counts its own versions.
    """
    version = ours.version
    if origin is not None:
        version, used_at = origin.version, origin.used_at
        # Between the two backups it was deleted and made again, so its versions started over.
        if stored.created_at > used_at and stored.created_at != origin.created_at:
            return True
    is_ahead = (theirs.version, len(theirs.prompt)) > (version, len(ours.prompt))
    return is_ahead and stored.used_at >= used_at


def _compare(theirs: History, ours: History, is_later: bool, is_deleted: bool) -> Outcome:
    common = theirs.prompt.common(ours.prompt) if theirs.tokenizer == ours.tokenizer else -1
    if common == len(theirs.prompt):
        if common < len(ours.prompt) or theirs.metadata == ours.metadata:
            return Outcome.UNCHANGED
        return Outcome.IMPORTED if is_later else Outcome.METADATA
    if is_deleted:
        return Outcome.DELETED
    if common == len(ours.prompt):
        return Outcome.IMPORTED if is_later else Outcome.SHORTER
    return Outcome.DIVERGES


async def _write(sync: HistorySync, stored: StoredHistory, edit: Edit) -> int:
    """Gives the session's version."""
    accepted = await sync.sessions.save(stored.tenant, stored.id, edit, ())
    written = History(accepted.version, edit.tokenizer, accepted.prompt, stored.metadata)
    await _note_origin(sync, stored, written)
    return accepted.version


async def _note_origin(sync: HistorySync, stored: StoredHistory, history: History) -> None:
    async with sync.sessions.locked(stored.tenant, stored.id) as session:
        if session.history == history:
            await sync.sessions.journal.commit([origins.row(session, stored)])
