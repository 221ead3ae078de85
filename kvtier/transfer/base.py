"""What a transfer is about, and what it asks of other daemons."""

from collections.abc import Sequence
from typing import NamedTuple

from kvtier.core.namespace import Namespace
from kvtier.core.prompt import Prompt
from kvtier.history import Namespaces, Session
from kvtier.policy.index import Chunk
from kvtier.wire.deadline import Deadline


class Piece(NamedTuple):
    """The tokens `first..end` of a prompt, whose KV a chunk holds."""

    chunk: Chunk
    first: int
    end: int


class Target(NamedTuple):
    """A prompt in a namespace, with the session whose own chunks it may use."""

    namespace: Namespace
    prompt: Prompt
    session: Session | None


def targets(namespaces: Namespaces, session: Session) -> list[Target]:
    """The session's history in each live namespace that it has saved KV in."""
    live = filter(namespaces.is_live, filter(None, map(namespaces.get, session.chains)))
    return [Target(namespace, session.history.prompt, session) for namespace in live]


class ChunkLocator:
    """Finds the KV that is kept outside this daemon. This one serves a daemon with no bucket."""

    is_shared = False

    @property
    def may_serve_kv(self) -> bool:
        """False once an invalidation elsewhere may have gone unheard for too long."""
        return True

    async def discover(self, target: Target, start: int, end: int, deadline: Deadline) -> None:
        """Index the chunks that would lengthen a hit. Never fails."""

    async def survey(self, target: Target, deadline: Deadline) -> None:
        """Check, for every chunk of the target, whether the bucket has it. Never fails."""

    def used(self, target: Target, chain: Sequence[Chunk]) -> None:
        """These chunks are being saved or loaded, so they are here or soon will be."""

    async def dropped(self, session: Session, deadline: Deadline) -> None:
        """The session's KV has been dropped here. Never fails."""

    async def sync_epochs(self, deadline: Deadline) -> bool:
        """Try to exchange epochs. Says whether every daemon can now know this one's."""
        return True

    async def collect(self) -> None:
        """Remove the KV in the bucket that is retired, expired or over its quota."""
