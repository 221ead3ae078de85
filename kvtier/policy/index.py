"""The prefix index: which chunks exist, how they descend from each other, and where they are."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from kvtier._index import RUN_CHUNKS, Chunk, insert_below, keys_of, runs_of
from kvtier.core.chunks import ChunkInfo
from kvtier.core.presence import Presence
from kvtier.core.sharded import Sharded
from kvtier.policy.partial import BlockMarks, SnapshotEnds

__all__ = [
    "RUN_CHUNKS",
    "Chunk",
    "PrefixIndex",
    "TierState",
    "ancestry",
    "keys_of",
    "make_tier_states",
    "runs_of",
    "without_inner_blocks",
]

_info = partial(tuple.__new__, ChunkInfo)


def ancestry(chunk: Chunk) -> list[Chunk]:
    """The chain that ends in this chunk, head first."""
    chain = [chunk]
    while (parent := chunk.parent) is not None and parent.info.tokens:  # A gap has none.
        chain.append(chunk := parent)
    chain.reverse()
    return chain


def without_inner_blocks(chain: Sequence[Chunk], chunk_tokens: int) -> Sequence[Chunk]:
    """The chain with its last tail block standing for all, as if they were one short chunk."""
    whole = len(chain)
    while whole and chain[whole - 1].info.tokens < chunk_tokens:
        whole -= 1
    return [*chain[:whole], chain[-1]] if whole < len(chain) - 1 else chain


class TierState:
    """One tier as the index and the policy see it."""

    def __init__(self, name: str, bit: int, capacity_bytes: int) -> None:
        self.name = name
        self.bit = bit
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0
        self.chunks = 0
        self._forks: dict[Chunk, int] = {}
        """For the few chunks that have several children here, how many beyond the first."""

    def holds(self, chunk: Chunk) -> bool:
        return bool(chunk.tiers & self.bit)

    def is_leaf(self, chunk: Chunk) -> bool:
        """Whether the tier holds this chunk and none of its children."""
        return bool(chunk.tiers & self.bit) and not chunk.continued & self.bit

    def add_run(self, run: Sequence[Chunk], footprint_bytes: int) -> None:
        """Each chunk takes `footprint_bytes`."""
        bit = self.bit
        for chunk in run:
            chunk.tiers |= bit
            if (parent := chunk.parent) is None:
                continue
            if parent.continued & bit:
                self._forks[parent] = self._forks.get(parent, 0) + 1
            else:
                parent.continued |= bit
        self.used_bytes += footprint_bytes * len(run)
        self.chunks += len(run)

    def remove_run(self, run: Sequence[Chunk], footprint_bytes: int) -> None:
        """No chunk but the last has a child here outside the run."""
        others = ~self.bit
        for chunk in run:
            chunk.tiers &= others
        for chunk in run[:-1]:
            chunk.continued &= others
        self.used_bytes -= footprint_bytes * len(run)
        self.chunks -= len(run)
        if (parent := run[0].parent) is not None:
            if (forks := self._forks.pop(parent, 0)) > 1:
                self._forks[parent] = forks - 1
            elif not forks:
                parent.continued &= others

    def run_to(self, leaf: Chunk, limit: int, spared: Chunk | None) -> list[Chunk]:
        """The leaf, and the ancestors that are like it and would each be a leaf next. Head first.

        Chunks are alike in their state, length and tiers, so a policy ranks them the same.
        """
        run, chunk, forks = [leaf], leaf.parent, self._forks
        state, tokens, tiers = leaf.state, leaf.info.tokens, leaf.tiers
        for _ in range(limit - 1):
            if chunk is None or chunk is spared or chunk.state is not state:
                break
            if chunk.tiers != tiers or chunk.info.tokens != tokens or chunk in forks:
                break
            run.append(chunk)
            chunk = chunk.parent
        return run[::-1]


def make_tier_states(capacities: Sequence[tuple[str, int]]) -> list[TierState]:
    """States for tiers given as (name, capacity in bytes), fastest first."""
    return [TierState(name, 1 << at, size) for at, (name, size) in enumerate(capacities)]


class PrefixIndex:
    def __init__(self, presence: Presence | None = None) -> None:
        self.marks = BlockMarks(presence)
        self.snapshot_ends = SnapshotEnds()
        self._chunks: Sharded[Chunk] = Sharded()
        self._shards = self._chunks.shards
        self._gaps: dict[tuple[bytes, int], Chunk] = {}
        """By key and end. Nobody finds one, until an insert makes it a real chunk."""

    def __len__(self) -> int:
        return len(self._chunks)

    def __iter__(self) -> Iterator[Chunk]:
        """In no order. The index may change meanwhile, and a chunk given may have just left it."""
        return self._chunks.each_value()

    def get(self, key: bytes) -> Chunk | None:
        return self._shards[key[:1]].get(key)

    def stored(self, key: bytes) -> Chunk | None:
        """The chunk, if some tier holds it."""
        chunk = self._shards[key[:1]].get(key)
        return chunk if chunk is not None and chunk.tiers else None

    def stored_among(self, keys: Iterable[bytes]) -> list[Chunk]:
        shards = self._shards
        return [chunk for key in keys if (chunk := shards[key[:1]].get(key)) and chunk.tiers]

    def insert_chain(self, keys: list[bytes], first: ChunkInfo, now: float) -> list[Chunk]:
        """As `insert`, for `first` and the chunks like it that follow it. `keys` has them all."""
        chain = [self.insert(first, now)]
        if not self._gaps:
            return chain + insert_below(self._shards, chain[0], keys[1:], now)
        for key in keys[1:]:
            above = chain[-1].info
            start = above.start + above.tokens
            chain.append(self.insert(above._replace(key=key, parent=above.key, start=start), now))
        return chain

    def insert(self, info: ChunkInfo, now: float) -> Chunk:
        """The chunk under `info.key`, added in no tier if it is new. Add parents first."""
        if (chunk := self.get(info.key)) is not None:
            return chunk
        if (parent := self.get(info.parent)) is not None:
            return self.insert_under(parent, info, now)
        return self._add(info, None, now)

    def insert_under(self, parent: Chunk, info: ChunkInfo, now: float) -> Chunk:
        """As `insert`, for a chunk that is new."""
        parent.children += 1
        above = parent.info
        key, _, _, start, tokens, size_bytes = info
        # With the parent's own objects for its key and namespace, which saves a copy of each.
        info = _info((key, above.key, above.namespace, start, tokens, size_bytes))
        return self._add(info, parent, now)

    def insert_past_gap(self, info: ChunkInfo, now: float) -> Chunk:
        """As `insert`, for a new chunk whose parent is lost. The two join if that returns."""
        place = info.parent, info.start
        if (gap := self._gaps.get(place)) is None:
            lost = ChunkInfo(info.parent, b"", info.namespace, info.start, 0, 0)
            gap = self._gaps[place] = Chunk(lost, None, now)
        return self.insert_under(gap, info, now)

    def _add(self, info: ChunkInfo, parent: Chunk | None, now: float) -> Chunk:
        key = info.key
        if self._gaps and (chunk := self._gaps.pop((key, info.start + info.tokens), None)):
            chunk.info, chunk.parent, chunk.used_at = info, parent, now
        else:
            chunk = Chunk(info, parent, now)
        self._shards[key[:1]][key] = chunk
        return chunk

    def load(
        self, stored: Iterable[tuple[ChunkInfo, float]], is_kept: Callable[[ChunkInfo], bool]
    ) -> list[Chunk]:
        """Insert new chunks, parents first, each with its last use. A start has millions.

        `is_kept` is asked about each one whose parent is absent.
        """
        chunks: list[Chunk] = []
        shards, gaps, key = self._shards, self._gaps, None
        for info, used_at in stored:
            # Most follow their parent, and share its key's object already.
            if info.parent is key and not gaps:
                parent, key = chunks[-1], info.key
                parent.children += 1
                chunk = shards[key[:1]][key] = Chunk(info, parent, used_at)
            else:
                if (above := self.get(info.parent)) is not None:
                    chunk = self.insert_under(above, info, used_at)
                elif not is_kept(info):
                    continue
                elif info.start:
                    # A lost drive leaves a gap in every conversation, and must cost no more.
                    chunk = self.insert_past_gap(info, used_at)
                else:
                    chunk = self._add(info, None, used_at)
                key = info.key
            chunks.append(chunk)
        return chunks

    def prune(self, chunk: Chunk) -> list[Chunk]:
        """Take out the chunk, and then its ancestors, while each is in no tier and childless."""
        pruned: list[Chunk] = []
        if chunk.tiers or chunk.children or self.get(chunk.info.key) is not chunk:
            return pruned
        shards = self._shards
        node: Chunk | None = chunk
        while node and not (node.tiers or node.children):
            key = node.info.key
            if self._gaps and node.is_gap:
                del self._gaps[key, node.info.start]
                break
            del shards[key[:1]][key]
            pruned.append(node)
            if node := node.parent:
                node.children -= 1
        return pruned
