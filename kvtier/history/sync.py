"""Sessions as a request sees them. These classes serve a daemon that has no bucket."""

from collections.abc import AsyncIterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from kvtier.core.errors import Damaged, SessionNotFound
from kvtier.history.expiry import Name
from kvtier.history.session import Edit, Session
from kvtier.history.sessions import Accepted, Sessions
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1.backup_pb2 import StoredHistory
from kvtier.wire.v1.records_pb2 import HeadRecord


class Need(Enum):
    """How much a call needs a session's history."""

    IF_ANY = auto()
    """It can do without, so it waits only briefly, and only for one that is not here."""
    TO_SAVE = auto()
    """The same, and sending the save will check a local copy anyway."""
    REQUIRED = auto()
    """It fails without. A local copy serves at once."""
    LATEST = auto()
    """It fails without, and waits briefly to check a local copy."""


class Backlog(NamedTuple):
    histories: int = 0
    lag_seconds: float = 0.0
    note: str = ""


class Inventory:
    """What the bucket holds, read without taking a copy of any session."""

    async def peek(self, tenant: str, session_id: str, deadline: Deadline) -> HeadRecord | None:
        """Never fails."""
        return None

    async def count_branches(self, session: Session, deadline: Deadline) -> int:
        return 0

    async def expire_branches(self, session: Session, used_before: float) -> None:
        """Remove those that old, of a session that has just been found not to exist."""

    async def histories(
        self, after: str
    ) -> AsyncIterator[tuple[str, StoredHistory | Damaged | None]]:
        """The histories and branches, in the order of the names given with them."""
        return
        yield

    async def names(
        self, tenant: str, prefix: str, after: str, user: str = ""
    ) -> AsyncIterator[tuple[str, str | None]]:
        """The same names, each with its session's id if it has this tenant, prefix and user."""
        return
        yield

    async def idle_sessions(
        self, used_before: float, period_seconds: float
    ) -> AsyncIterator[tuple[Name, float]]:
        """The sessions that may expire, each with the time of its last use.

        All daemons together list each session once in a period, and a call does at most one slice.
        """
        return
        yield


class HistorySync:
    def __init__(self, sessions: Sessions, inventory: Inventory, is_fleet: bool = False) -> None:
        """In a fleet, sessions are expected to move, so no local copy is trusted."""
        self.sessions = sessions
        self.inventory = inventory
        self.has_bucket = bool(sessions.unsent.bucket)
        self.is_fleet = is_fleet

    @property
    def is_cut_off(self) -> bool:
        """Whether the bucket is taken to be failing."""
        return False

    def backlog(self) -> Backlog:
        return Backlog()

    async def session(
        self, tenant: str, session_id: str, need: Need, deadline: Deadline
    ) -> Session:
        """The session, which may not exist."""
        return await self.sessions.load(tenant, session_id)

    async def find(
        self, tenant: str, session_id: str, deadline: Deadline, need: Need = Need.LATEST
    ) -> Session:
        """Raises `SessionNotFound`."""
        session = await self.session(tenant, session_id, need, deadline)
        if session.history.version:
            await self._confirm(session, deadline)
        if not session.history.version:
            raise SessionNotFound(f"no history is stored for session {session_id!r}")
        return session

    async def _confirm(self, session: Session, deadline: Deadline) -> None:
        """Raises `Unavailable` if its delete elsewhere may have gone unheard for too long."""

    async def save(
        self,
        tenant: str,
        session_id: str,
        edit: Edit,
        namespaces: Sequence[bytes],
        deadline: Deadline,
    ) -> Accepted:
        """As `Sessions.save`. The bucket gets it later."""
        return await self.sessions.save(tenant, session_id, edit, namespaces)

    def send_soon(self, session: Session) -> None:
        """Another daemon is waiting for its history."""

    async def wait_for_history(self, session: Session, version: int, deadline: Deadline) -> None:
        """Raises `Unavailable` if it has not reached the bucket, and `Conflict` if it lost."""

    async def wait_for_delete(self, tenant: str, session_id: str, deadline: Deadline) -> None:
        """A delete that has not arrived stays queued. A fleet then raises `Unavailable`."""

    async def flush(self) -> None:
        """Send all pending histories, and take in other daemons' deletes and invalidations."""
