"""What a transfer is about, and what it asks of other daemons."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kvtier.core.namespace import Namespace
from kvtier.core.prompt import Prompt
from kvtier.history import Namespaces, Session
from kvtier.history.session import SentPrompt
from kvtier.memory.pages import Nodes
from kvtier.policy.index import Chunk
from kvtier.wire.deadline import Deadline

SLICE_CHUNKS = 128
"""A long save enters so many chunks into the index, and then the loop serves other calls."""


class Piece(NamedTuple):
    """The tokens `first..end` of a prompt, whose KV one run of chunks holds."""

    chunks: Sequence[Chunk]
    first: int
    end: int

    @classmethod
    def whole(cls, run: Sequence[Chunk]) -> "Piece":
        first = run[0].info
        return cls(run, first.start, first.start + first.tokens * len(run))

    @property
    def tiers(self) -> int:
        """Of its first chunk. The others' were the same when the piece was made."""
        return self.chunks[0].tiers

    @property
    def size_bytes(self) -> int:
        return self.chunks[0].info.size_bytes * len(self.chunks)

    def head(self, count: int) -> "Piece":
        if count >= len(self.chunks):
            return self
        return Piece(self.chunks[:count], self.first, self.chunks[count].info.start)

    def after(self, count: int) -> "Piece | None":
        if count >= len(self.chunks):
            return None
        return Piece(self.chunks[count:], self.chunks[count].info.start, self.end)

    def parts(self, count: int) -> Iterator["Piece"]:
        """Pieces of `count` chunks."""
        rest: Piece | None = self
        while rest is not None:
            yield rest.head(count)
            rest = rest.after(count)


class PieceQueue(deque[Piece]):
    def skip(self, count: int) -> None:
        """Take so many chunks off the first piece."""
        if (rest := self.popleft().after(count)) is not None:
            self.appendleft(rest)


def chunks_of(pieces: Iterable[Piece]) -> list[Chunk]:
    return [chunk for piece in pieces for chunk in piece.chunks]


class Target(NamedTuple):
    """A prompt in a namespace, with the session whose own chunks it may use."""

    namespace: Namespace
    prompt: Prompt
    session: Session | None


class ExpectedRead(NamedTuple):
    """A request whose session has yet to be found."""

    namespace: Namespace
    session_id: str
    sent: SentPrompt | None
    start: int = 0
    limit: int = 0
    """It will load what is stored of the tokens `start..limit`."""
    nodes: Nodes = ()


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

    def expect(self, read: ExpectedRead) -> None:
        """A hint, on which it may start to fetch. Never fails."""

    async def discover(self, target: Target, start: int, end: int, deadline: Deadline) -> None:
        """Index the chunks that would lengthen a hit. Never fails."""

    async def survey(self, target: Target, deadline: Deadline) -> None:
        """Check, for every chunk of the target, whether the bucket has it. Never fails."""

    async def survey_tails(self, target: Target, deadline: Deadline) -> None:
        """The same for the tails of the bare prefixes that the target's prompt starts with."""

    def used(self, target: Target, chain: Sequence[Chunk], *, is_save: bool) -> None:
        """These chunks are being saved or loaded, so they are here or soon will be."""

    def handed_off(self, tenant: str, prompt: Prompt) -> None:
        """A prefiller is saving this prompt without a session."""

    def claimed(self, session: Session, prompt: Prompt, tokens: int) -> None:
        """So many tokens of the session's turn were such a prompt, here or elsewhere."""

    async def dropped(self, session: Session, deadline: Deadline) -> None:
        """The session's KV has been dropped here. Never fails."""

    async def sync_epochs(self, deadline: Deadline) -> bool:
        """Try to exchange epochs. Says whether every daemon can now know this one's."""
        return True

    async def collect(self) -> None:
        """Remove the KV in the bucket that is retired, expired or over its quota."""
