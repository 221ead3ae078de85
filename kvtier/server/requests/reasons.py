"""Gives each computed token of a request one reason, from what its read found."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count

from kvtier.cache.losses import Loss, Losses
from kvtier.core.namespace import Namespace
from kvtier.core.page_keys import page_key
from kvtier.core.prompt import Prompt
from kvtier.core.tails import Tail
from kvtier.history import Namespaces
from kvtier.history.session import Chain
from kvtier.server.requests.entries import Past, Read, Stretch
from kvtier.wire.v1.requests_pb2 import Outcome

REASONS = (
    *("new", "diverged", "evicted", "unsaved", "other_key", "invalidated"),
    *("declined", "failed", "outage", "uncached", "partial", "unknown"),
)
"""docs/misses.md explains each."""
_WITHOUT_READ = {Outcome.CONTACT_OUTAGE: "outage", Outcome.CONTACT_UNCACHED: "uncached"}
# The table of losses forgets, so the search for evicted chunks goes on past a few that it lacks.
_UNKNOWN_CHUNKS = 2
_HASHED_PER_TOKEN = 64


@dataclass
class Reasons:
    """For one request."""

    outcome: Outcome
    namespace: Namespace
    read: Read | None
    prompt: Prompt | None
    asked_at: float
    namespaces: Namespaces
    losses: Losses
    loss: Loss | None = None
    """Set by `stretches`: that of the first chunk that was missed for it."""
    _at: int = 0
    """The first token that has no reason yet."""

    def stretches(self, hit: int) -> list[Stretch]:
        found: list[Stretch] = []
        self._at = hit
        for reason, until in self._bounds():
            if (end := min(until, self.outcome.prompt_tokens)) > self._at:
                found.append(Stretch(reason, self._at, end))
                self._at = end
        return found

    def _bounds(self) -> Iterator[tuple[str, int]]:
        """Each reason, and the position up to which it holds for tokens that have none yet."""
        outcome, read, end = self.outcome, self.read, self.outcome.prompt_tokens
        yield "declined" if outcome.is_declined else "failed", outcome.stored_tokens
        if reason := _WITHOUT_READ.get(outcome.contact):
            yield reason, end
        elif outcome.summed or (outcome.contact and read is None and self.prompt is None):
            yield "unknown", end
        elif read is not None and not read.is_live:
            yield "invalidated", read.past.common if read.past else end
        elif read is not None:
            yield _why_unused(read), min(read.ends.values())
        if self._at < end and not (read and read.is_cut):
            yield "evicted", self._evicted_end()
        if read is not None and read.past is not None:
            yield from self._by_history(read, read.past)
        elif read is not None and read.state_key:
            yield "unsaved", max(read.ends.values())
        yield "new", end

    def _by_history(self, read: Read, past: Past) -> Iterator[tuple[str, int]]:
        block = self.namespace.spec.block_tokens
        saved = min(past.common, past.chains.get(self.namespace.key, Chain()).tokens)
        saved -= saved % block
        if read.state_key:
            snapshots = past.chains.get(read.state_key, Chain()).snapshots
            usable = min(past.common, self.outcome.prompt_tokens - 1)
            yield "evicted", max((at for at, _ in snapshots if at <= usable), default=0)
        # A hybrid's attention KV may be there, and of no use for want of a snapshot.
        is_there = read.ends.get(self.namespace.key, 0) >= saved or self.namespace.is_state
        if not (read.state_key and is_there):
            yield "partial" if read.is_cut else "evicted", saved
        others = (self.namespaces.get(key) for key in past.chains if key not in read.ends)
        for other in filter(None, others) if not saved else ():
            reason = "invalidated" if other.spec == self.namespace.spec else "other_key"
            yield reason, min(past.common, past.chains[other.key].tokens)
        # An engine stores whole blocks, and has no KV for a reply's last token.
        yield "partial" if past.common - self._at <= block else "unsaved", past.common
        yield "diverged", past.tokens

    def _evicted_end(self) -> int:
        """A chunk's key names its whole prefix, so all before a lost one was stored once."""
        if not self.losses:
            return 0
        root, size = self.namespace.key, self.namespace.spec.chunk_tokens
        if pages := self.outcome.missing_pages:
            ends = count(self.outcome.stored_tokens + size, size)
            return self._last_lost((page_key(root, name) for name in pages), ends)[0]
        # A session's record says how far its KV reached, so most turns hash nothing here.
        if self.read and (past := self.read.past) and (chain := past.chains.get(root)):
            self.loss = self.read.tail_loss
            if chain.tokens and (self.loss or min(chain.tokens, past.common) <= self._at):
                return 0
        return 0 if self.prompt is None else self._lost_of(self.prompt)

    def _lost_of(self, prompt: Prompt) -> int:
        root, size = self.namespace.key, self.namespace.spec.chunk_tokens
        start, parent = (self.read.anchors.get(root) if self.read else None) or (0, root)
        last = min(len(prompt), self.outcome.prompt_tokens)
        # A long prefix is not hashed for the sake of a few tokens.
        if self._at - start > _HASHED_PER_TOKEN * (last - self._at):
            return 0
        while start + size <= min(self._at, last):
            parent, start = prompt.key(parent, start, start + size), start + size

        def keys(key: bytes) -> Iterator[bytes]:
            for at in range(start, last - size + 1, size):
                yield (key := prompt.key(key, at, at + size))

        end, key = self._last_lost(keys(parent), count(start + size, size))
        # An earlier turn without a session has ended in tail blocks.
        tail = Tail(prompt, self.namespace.spec, key or parent, end or start)
        numbers = range(max(tail.blocks_before(self._at), 0) + 1, tail.blocks_before(last) + 1)
        ends = (tail.start + number * tail.step for number in numbers)
        return self._last_lost(map(tail.key_after, numbers), ends)[0] or end

    def _last_lost(self, keys: Iterable[bytes], ends: Iterable[int]) -> tuple[int, bytes]:
        """Of consecutive chunks, the end and the key of the last that is known to be lost."""
        found, unknown = (0, b""), 0
        for key, end in zip(keys, ends, strict=False):
            loss = self.losses.find(key)
            if loss is not None and loss.at <= self.asked_at:
                found, unknown, self.loss = (end, key), 0, self.loss or loss
            elif (unknown := unknown + 1) > _UNKNOWN_CHUNKS:
                break
        return found


def _why_unused(read: Read) -> str:
    """Of tokens that were stored."""
    if read.missed and read.missed["unread"] > 0:
        return "failed"
    if read.declined or (read.missed and read.missed["recomputed"] > 0):
        return "declined"
    return "partial"
