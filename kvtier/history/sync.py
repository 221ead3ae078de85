"""What the store asks of the world beyond this machine. This class is the daemon that is alone."""

from collections.abc import AsyncIterator, Coroutine, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from kvtier.history.database import Damaged
from kvtier.history.expiry import Name
from kvtier.history.session import Session
from kvtier.history.sessions import Sessions
from kvtier.policy.index import Chunk
from kvtier.transfer.matching import Target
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


class Elsewhere:
    is_on = False
    is_fleet = False
    """Whether sessions are expected to move between daemons, so that no local copy is trusted."""

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions

    async def start(self, deadline: Deadline) -> None:
        """Catch up, before serving, with what happened while this daemon was away."""

    def work(self) -> list[Coroutine[Any, Any, None]]:
        return []

    async def session(
        self, tenant: str, session_id: str, need: Need, deadline: Deadline
    ) -> Session:
        """The session, which may not exist."""
        return await self._sessions.load(tenant, session_id)

    @property
    def may_serve_kv(self) -> bool:
        """False once an invalidation elsewhere may have gone unheard for too long."""
        return True

    @property
    def is_cut_off(self) -> bool:
        """Whether the bucket is taken to be failing."""
        return False

    async def confirm(self, session: Session, deadline: Deadline) -> None:
        """Raises `Unavailable` if its delete elsewhere may have gone unheard for too long."""

    async def make_room(self, deadline: Deadline) -> bool:
        """Let cold histories leave this machine. Says whether there may be more room."""
        return False

    async def peek(self, tenant: str, session_id: str, deadline: Deadline) -> HeadRecord | None:
        """What is kept elsewhere of the session, without taking a copy. Never fails."""
        return None

    async def discover(self, target: Target, start: int, end: int, deadline: Deadline) -> None:
        """Index the chunks kept elsewhere that would lengthen a hit. Never fails."""

    def used(self, target: Target, chain: Sequence[Chunk]) -> None:
        """These chunks are being saved or loaded, so they are here or soon will be."""

    async def survey(self, target: Target, deadline: Deadline) -> None:
        """Check, for every chunk of the target, whether it is kept elsewhere. Never fails."""

    async def sync_epochs(self, deadline: Deadline) -> bool:
        """Try to exchange epochs. Says whether every daemon can now know this one's."""
        return True

    async def wait_for_history(self, session: Session, version: int, deadline: Deadline) -> None:
        """Raises `Unavailable` if it has not arrived, and `Conflict` if it lost."""

    async def wait_for_delete(self, tenant: str, session_id: str, deadline: Deadline) -> None:
        """A delete that has not arrived stays queued. A fleet then raises `Unavailable`."""

    async def dropped(self, session: Session, deadline: Deadline) -> None:
        """The session's KV has been forgotten here. Never fails."""

    async def flush(self) -> None:
        """Send all pending histories, and take in other daemons' deletes and invalidations."""

    async def collect(self) -> None:
        """Remove the KV kept elsewhere that is retired, expired or over its quota."""

    async def count_branches(self, session: Session, deadline: Deadline) -> int:
        return 0

    async def expire_branches(self, session: Session, used_before: float) -> None:
        """Remove those that old, of a session that has just been found not to exist."""

    async def histories(
        self, after: str
    ) -> AsyncIterator[tuple[str, StoredHistory | Damaged | None]]:
        """The histories and branches kept elsewhere, in the order of the names given with them."""
        return
        yield

    async def names(
        self, tenant: str, prefix: str, after: str = ""
    ) -> AsyncIterator[tuple[str, str | None]]:
        """The same names, each with its session's id if that is the tenant's and starts so."""
        return
        yield

    async def idle_sessions(self, used_before: float) -> AsyncIterator[tuple[Name, float]]:
        """The sessions kept elsewhere that may expire, each with the time of its last use."""
        return
        yield

    def backlog(self) -> Backlog:
        return Backlog()

    def close(self) -> None:
        """Stop what is under way."""
