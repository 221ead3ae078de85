"""What to do when the bucket's head is not the one that this daemon built on. Pure."""

import hashlib
from typing import NamedTuple

from kvtier.history import stamps
from kvtier.history.delete_order import PlacedDelete
from kvtier.history.session import History, Session
from kvtier.wire.v1.records_pb2 import HeadRecord, ReplicaRecord


class Resolution(NamedTuple):
    history: History
    """What the session has here from now on. Version 0 deletes it."""
    is_sent: bool
    """Whether the bucket already has that."""
    is_branch: bool = False
    """Whether acknowledged saves lose, and must first be kept as a branch."""


def metadata_hash(history: History) -> bytes:
    return hashlib.sha256(history.metadata).digest()[:8]


def has_same_history(session: Session, head: HeadRecord) -> bool:
    """Whether the head differs from the one built on only in hints, such as its chains."""
    base = session.replica
    # A save that changed nothing there still comes after an earlier one here.
    restated_at = stamps.since(head.stamps, base.stamps).saved_at
    if session.is_unsent and restated_at > stamps.earliest(base.unsent):
        return False
    return (head.life, head.tokenizer) == (base.life, base.tokenizer) and [
        part.sha256 for part in head.parts
    ] == [part.sha256 for part in base.parts]


def saved_at(head: HeadRecord) -> float:
    """When its last save began, or for a head that does not say, its last use."""
    return head.stamps.saved_at or head.changed_at


def _starts_with(longer: History, shorter: History) -> bool:
    same = longer.prompt.common(shorter.prompt)
    return longer.tokenizer == shorter.tokenizer and same == len(shorter.prompt)


def after_delete(session: Session, tombstone: HeadRecord, placed: PlacedDelete) -> Resolution:
    ours = session.history
    is_used_since = session.used_at > tombstone.changed_at
    is_made_since = not session.replica.life and session.created_at > max(placed.stamp, placed.at)
    if ours.version and (is_made_since or (is_used_since and tombstone.is_expiry)):
        return Resolution(ours, is_sent=False)
    began_at = session.replica.unsent.saved_at or session.used_at
    is_later = session.is_unsent and began_at > placed.doubtful_from
    return Resolution(History(), is_sent=True, is_branch=is_later)


def after_write(
    session: Session, head: HeadRecord, theirs: History, is_ours: bool, leap: int
) -> Resolution:
    """A version never means two histories on one daemon, so `if_version` stays safe.

    Where the bucket's number has been used here, the next is `leap` further. In a fleet that is
    far, since the next number is also the one that another node's next save gets.
    """
    ours, base = session.history, session.replica
    we_asked, they_asked = base.unsent, stamps.since(head.stamps, base.stamps)
    if ours[1:] == theirs[1:]:
        is_sent = leap == 1 or ours.version <= theirs.version
        return Resolution(ours._replace(version=max(ours.version, theirs.version)), is_sent)
    adopted = (
        theirs if theirs.version > ours.version else theirs._replace(version=ours.version + leap)
    )
    is_other_life = bool(base.life) and base.life != head.life
    # Under a new life but as old as ever: a lost or damaged head, rewritten from some copy.
    is_repair = is_other_life and head.created_at <= session.created_at
    if is_repair:
        base = ReplicaRecord(metadata_hash=base.metadata_hash)
    elif not session.is_unsent:
        return Resolution(adopted, is_sent=True)
    elif is_other_life:
        return Resolution(adopted, is_sent=True, is_branch=True)
    if is_ours and theirs.version < ours.version:
        # This daemon's own earlier write, whose answer never came.
        return Resolution(ours, is_sent=False)
    kept_metadata = not we_asked.metadata_at and (
        metadata_hash(ours) == base.metadata_hash or not (base.life or ours.metadata)
    )
    they_set_metadata = they_asked.metadata_at or metadata_hash(theirs) != base.metadata_hash
    is_rival = (
        bool(they_set_metadata and not kept_metadata and ours.metadata != theirs.metadata)
        and (ours.prompt == theirs.prompt or they_asked.metadata_at > we_asked.metadata_at)
        and (bool(base.life) or they_asked.metadata_at > we_asked.metadata_at > 0)
    )
    # If they cut the history short, ours is no continuation of theirs.
    they_cut = len(theirs.prompt) < base.tokens or (
        len(theirs.prompt) < len(ours.prompt) and they_asked.replaced_at > we_asked.saved_at > 0
    )
    if _starts_with(ours, theirs) and not they_cut and not is_rival:
        merged = (
            ours._replace(metadata=theirs.metadata) if kept_metadata and not is_repair else ours
        )
        version = max(ours.version + (merged != ours), theirs.version + 1)
        return Resolution(merged._replace(version=version), is_sent=False)
    only_lags = (
        _starts_with(theirs, ours)
        and len(ours.prompt) >= base.tokens
        and we_asked.replaced_at <= saved_at(head)
        and (kept_metadata or ours.metadata == theirs.metadata)
    )
    return Resolution(adopted, is_sent=True, is_branch=not only_lags)
