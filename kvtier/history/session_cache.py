"""The sessions in memory, by name: one object and one lock for each that is in use."""

import asyncio
from collections import OrderedDict
from weakref import WeakValueDictionary

from kvtier.history.expiry import Name
from kvtier.history.session import Session

_CAPACITY_BYTES = 48 * 2**20
_OVERHEAD_BYTES = 3072


class SessionCache:
    """A session stays for as long as something refers to it. The most recent are kept so."""

    def __init__(self) -> None:
        self._live: WeakValueDictionary[Name, Session] = WeakValueDictionary()
        self._locks: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()
        self._recent: OrderedDict[Session, int] = OrderedDict()
        self._recent_bytes = 0

    def get(self, tenant: str, session_id: str) -> Session | None:
        return self._live.get((tenant, session_id))

    def add(self, session: Session) -> None:
        self._live[session.tenant, session.id] = session
        if session.history.version:
            self.keep(session)

    def keep(self, session: Session) -> None:
        self.release(session)
        self._recent[session] = session.size_bytes(session.history) + _OVERHEAD_BYTES
        self._recent_bytes += self._recent[session]
        while self._recent_bytes > _CAPACITY_BYTES and len(self._recent) > 1:
            self._recent_bytes -= self._recent.popitem(last=False)[1]

    def renew(self, session: Session) -> None:
        """`keep`, for a history that has not changed since."""
        if session in self._recent:
            self._recent.move_to_end(session)
        else:
            self.keep(session)

    def release(self, session: Session) -> None:
        self._recent_bytes -= self._recent.pop(session, 0)

    def lock(self, digest: bytes) -> asyncio.Lock:
        return self._locks.setdefault(digest, asyncio.Lock())

    def is_locked(self, digest: bytes) -> bool:
        lock = self._locks.get(digest)
        return lock is not None and lock.locked()
