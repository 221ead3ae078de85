"""Keeps a conversation without a session from leaving a tail behind at every turn."""

from dataclasses import dataclass
from itertools import takewhile

from kvtier.cache import CacheManager
from kvtier.core.spec import ModelSpec, is_paged, layer_groups
from kvtier.core.tails import Tail
from kvtier.policy.index import Chunk, runs_of
from kvtier.transfer.base import Target
from kvtier.transfer.session_refs import SessionRefs
from kvtier.transfer.snapshots import bare_snapshots
from kvtier.transfer.tails import end_of, has_tails

# Prompts part ways near an earlier one's end, as when its reply is generated again or its reasoning
# is left out, and where a save begins to add chunks, as after a system prompt.
_MARKED_LAST_CHUNKS = 4
# A remote hit by marks costs the loop a step for each head of each layer, to hide what follows.
_MAX_MARKED_HEADS = 4096


def _heads(spec: ModelSpec) -> int:
    return sum(group.layers * group.kv_heads for group in layer_groups(spec))


@dataclass
class BarePrefixes:
    cache: CacheManager
    refs: SessionRefs

    def stored(self, target: Target, chain: list[Chunk], first_new: Chunk | None) -> None:
        """A save has stored the chain's last chunk, and others from `first_new` on."""
        if target.namespace.is_state:
            self._thin_snapshots(target, end_of(chain[-1]))
        elif has_tails(target.namespace):
            self._replace_tails(target, chain, first_new)

    def _replace_tails(self, target: Target, chain: list[Chunk], first_new: Chunk | None) -> None:
        """A whole chunk that takes a tail's place is marked, so it serves the tail's hits too."""
        spec, local = target.namespace.spec, self.cache.local_tiers
        size, marks = spec.chunk_tokens, self.cache.index.marks
        marked_from = (end_of(chain[-1]) // size - _MARKED_LAST_CHUNKS) * size
        forks = [one for one in chain if one.parent is None or one.parent.children > 1]
        tails: dict[int, Tail] = {}

        def tail_of(chunk: Chunk) -> Tail:
            start, head = chunk.info.start - chunk.info.start % size, chunk
            if start not in tails:
                while head.info.start > start and head.parent is not None:
                    head = head.parent
                tails[start] = Tail(target.prompt, spec, head.info.parent, start)
            return tails[start]

        due = [first_new] if first_new else []
        due += takewhile(lambda one: one.info.start >= marked_from, reversed(chain))
        due += [one for one in forks if one.tiers & local and self._erase_within(tail_of(one), one)]
        for chunk in due if is_paged(spec) or _heads(spec) <= _MAX_MARKED_HEADS else ():
            if chunk.info.tokens == size and chunk.tiers and not marks.renew(chunk):
                tail = tail_of(chunk)
                if keys := tail.keys(tail.blocks_before(tail.end)):
                    marks.add(chunk, keys)

    def _erase_within(self, tail: Tail, chunk: Chunk) -> bool:
        """Erase the smaller chunks whose tokens this one holds too. Says whether there were any."""
        index, count = self.cache.index, tail.blocks_before(chunk.info.start)
        blocks: list[Chunk] = []
        if end_of(chunk) > tail.end and any(map(index.get, tail.keys(1))):
            blocks += filter(None, takewhile(bool, map(index.get, tail.keys(chunk.info.tokens))))
        # A stub hangs where the blocks end, or beside one of them.
        places = [] if chunk.parent and chunk.parent.children == 1 + bool(blocks) else [count]
        places += [at for at, block in enumerate(blocks, 1) if block.children > (at < len(blocks))]
        keys = [key for at in places for end, key in tail.stubs(at) if end < end_of(chunk)]
        stubs = [stub for stub in index.stored_among(keys) if self._is_free(stub, 0)]
        for stub in stubs:
            self.cache.erase_run([stub], is_outgrown=True)
        first = len(blocks)
        while first and self._is_free(blocks[first - 1], first < len(blocks)):
            first -= 1
        for run in reversed(runs_of(blocks[first:])):
            if run[0].tiers:
                self.cache.erase_run(run, is_outgrown=True)
        return bool(stubs or blocks[first:])

    def _is_free(self, chunk: Chunk, own_children: int) -> bool:
        """Whether no other prefix goes on from it, and no session ends in it."""
        return chunk.children == own_children and not self.refs.ends_session(chunk.info.key)

    def _thin_snapshots(self, target: Target, position: int) -> None:
        """Of those in mid-chunk, the last two stay, as in a session. So does a system prompt's."""
        found = list(bare_snapshots(self.cache.index, target, 0, position - 1))
        for snapshot in found[1:-1]:
            self.cache.erase_run([snapshot], is_outgrown=True)
