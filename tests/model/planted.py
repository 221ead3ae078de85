"""Bugs to plant in the daemon. The model must find each, or it proves less than it seems to."""

from typing import NamedTuple

from kvtier.history import records, stamps
from kvtier.history.namespaces import Namespaces
from kvtier.history.quota.limits import HistoryQuota
from kvtier.policy.index import TierState
from kvtier.remote.histories import replicator
from kvtier.remote.histories.resolve import Resolution
from kvtier.server.assembly import core
from kvtier.server.maintenance import accounts
from kvtier.tiers.disk.queue import DriveQueue
from kvtier.transfer import matching
from kvtier.transfer.grants import Grant
from kvtier.transfer.restore import RestoreLease
from kvtier.transfer.session_chunks import SessionChunks
from kvtier.transfer.session_refs import SessionRefs
from kvtier.transfer.session_snapshots import SessionSnapshots
from kvtier.wire.v1.records_pb2 import StampsRecord


class Bug(NamedTuple):
    owner: object
    name: str
    instead: object
    """Is called with the real function, and then its arguments."""
    symptom: str
    """A pattern for the failure that it must cause."""


def _flip(real, queue, locations, reads):
    errors = real(queue, locations, reads)
    for _, into in reads:
        into[0][0] ^= 1
    return errors


def _load_nothing(init, lease, connection, cache, target, pieces, *more, **named):
    init(lease, connection, cache, target, [], *more, **named)


def _leak(release, grant):
    if grant.pages is not None and grant.pages.runs and grant.tier:
        grant.pages.share()
    release(grant)


def _miscount(add, state, run, footprint_bytes):
    accounts._AUDIT_CHUNKS = 0
    add(state, run, footprint_bytes + (state.name == "disk"))


async def _nothing(*_):
    pass


BUGS = {
    "always misses": Bug(matching, "match", lambda *_, **__: [], "are owed"),
    "finds but never loads": Bug(RestoreLease, "__init__", _load_nothing, "are owed"),
    "forgets the disk at a start": Bug(
        core, "recover", lambda real, *given: real(*given[:-1], lambda _: False), "are owed"
    ),
    "deletes shared KV": Bug(SessionRefs, "__contains__", lambda *_: False, "are owed"),
    "keeps dropped KV": Bug(SessionChunks, "_erase", lambda *_: None, "past the"),
    "keeps dropped snapshots": Bug(SessionSnapshots, "_erase", lambda *_: None, "past the|left in"),
    "forgets snapshots at a start": Bug(SessionSnapshots, "is_orphan", lambda *_: True, "owed"),
    "ignores an invalidate": Bug(Namespaces, "retire", _nothing, "past the|== 0"),
    "flips a bit from disk": Bug(DriveQueue, "_read", _flip, "wrong|does not hold just"),
    "leaves a deleted history": Bug(records, "deletion", lambda *_: [], "are stored|, not Hist"),
    "never refunds a history": Bug(
        HistoryQuota,
        "charge",
        lambda real, quota, tenant, size_bytes: real(quota, tenant, max(size_bytes, 0)),
        "are counted",
    ),
    "leaks pages": Bug(Grant, "release", _leak, "no lease is open|have no owner"),
    "miscounts a large store": Bug(TierState, "add_run", _miscount, "disk tier counts"),
}
# Only two daemons on one bucket can show these.
PAIR_BUGS = {
    "takes a save that equals its copy for no write": Bug(
        stamps, "stamps_of", lambda *_: StampsRecord(), "save is lost"
    ),
    "keeps no branch": Bug(
        replicator,
        "after_write",
        lambda real, *given: real(*given)._replace(is_branch=False),
        "save is lost",
    ),
    "uploads a stale copy over a tombstone": Bug(
        replicator,
        "after_delete",
        lambda real, session, *_: Resolution(session.history, is_sent=False),
        "deleted history is back|disagree",
    ),
}
