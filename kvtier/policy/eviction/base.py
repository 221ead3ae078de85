"""The interface of a policy. It is told what happens, and says what should leave or move."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from kvtier.policy.index import Chunk, TierState


class Use(NamedTuple):
    """One save or restore."""

    now: float
    is_save: bool
    tokens: int
    """How many it saves, or asks for."""
    session: bytes | None = None
    """Equal for the uses of one session."""
    chunk_tokens: int = 0
    """The length of a whole chunk. At 0, the chain's first chunk is taken to be whole."""
    output_tokens: int | None = None
    stop: str | None = None
    """Why generation stopped, in the caller's own words, such as "tool_call"."""
    expected_return_seconds: float | None = None
    priority: float = 1.0
    """A positive weight on the seconds that this use's chunks save."""
    is_interim: bool = False
    """A save by a request that is still running, and will save again."""
    has_reply: bool = False
    """Whether `tokens` counts the `output_tokens` too, as an engine's save does."""

    @property
    def prompt_tokens(self) -> int:
        return max(self.tokens - (self.output_tokens or 0), 0) if self.has_reply else self.tokens


class Policy(Protocol):
    def used(self, chain: Sequence[Chunk], use: Use) -> None:
        """The chunks of one prefix, head first, were used. Some may be in no tier yet.

        The caller sets their `used_at` afterwards, so it still tells the previous use.
        """

    def added(self, run: Sequence[Chunk], tier: TierState) -> None:
        """The tier now holds these chunks, each of which is the parent of the next."""

    def recovered(self, chunks: Sequence[Chunk], tier: TierState) -> None:
        """The tier now holds all these, which an earlier run left. Parents come first."""

    def leaves(self, tier: TierState) -> Sequence[Chunk]:
        """Each leaf of the tier, once."""

    def removed(self, run: Sequence[Chunk], tier: TierState) -> None:
        """The tier has lost one chunk, or a run that ended in a leaf and had no other branch."""

    def erasing(self, run: Sequence[Chunk]) -> None:
        """The chunks are about to leave every tier, since their session has given them up."""

    def forgotten(self, chunks: Sequence[Chunk]) -> None:
        """The chunks have left the index, tails first."""

    def victim(
        self, tier: TierState, now: float, may_leave: Callable[[Chunk], bool]
    ) -> Chunk | None:
        """The leaf of the tier that should go first, among those that `may_leave`."""

    def displaces(self, chunk: Chunk, victim: Chunk, tier: TierState, now: float) -> bool:
        """Whether `chunk` is worth more on the tier than `victim`. Never so for its ancestor."""

    def wants(self, chunk: Chunk, tier: TierState, now: float) -> bool:
        """Whether a copy of the chunk on this slower tier pays for the write."""

    def gain(self, chunk: Chunk, tier: TierState, now: float) -> float:
        """About how many seconds per byte that copy would save. A write budget ranks by it."""
