"""The chunks that this engine could load, kept in step with the daemon's listing."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from msgspec import Struct

from kvtier import Cache
from kvtier.client.arguments import check_prompt
from kvtier.client.connectors.events import Change, Place, chunks_of, follow
from kvtier.core.sharded import Sharded
from kvtier.engines.vllm.events.blocks import BlockFormat, Blocks
from kvtier.engines.vllm.events.pacing import paced
from kvtier.engines.vllm.messages import TokenSequence
from kvtier.engines.vllm.scheduler.origins import KvOrigin

_USES_PER_CALL = 64
_DESCRIBED_PER_CALL = 128


class Use(NamedTuple):
    """A request whose first `end` tokens were saved or loaded."""

    request: Any
    origin: KvOrigin
    sequence: TokenSequence
    end: int


class KnownChunk(Struct, eq=False, gc=False):
    """Nothing in it may lead back to it. A collection that walked them all would stop vLLM."""

    key: bytes
    tenant: str
    """Empty for the engine's own."""
    depth: int
    """More than its parent's."""
    blocks: Blocks
    is_shared: bool
    """Only plain text of the engine's own tenant is. The rest is told to no other engine."""
    origin: KvOrigin | None = None
    """If it has an adapter."""
    place: Place = Place.NONE
    told: Place = Place.NONE
    """Where routers believe it to be."""


class Follower:
    """For one set of weights. After a call has failed, the next starts over with the daemon."""

    def __init__(
        self,
        block_format: BlockFormat,
        current_cache: Callable[[], Cache],
        timeout_seconds: float,
        on_move: Callable[[KnownChunk], None],
    ) -> None:
        self._format = block_format
        self._current_cache = current_cache
        self._timeout_seconds = timeout_seconds
        self._on_move = on_move
        self._number = 0
        self._chunks: Sharded[tuple[KnownChunk, ...]] = Sharded()
        """A key has several if vLLM hashes more than kvtier: an adapter's name, or a next token."""
        self._undescribed: deque[KnownChunk] = deque()
        self._origins: set[KvOrigin] = set()

    def all_chunks(self, *, children_first: bool = False) -> Iterator[KnownChunk]:
        """Or else parents first. It rests on its way, and a sort would keep the GIL throughout."""
        levels: defaultdict[int, deque[KnownChunk]] = defaultdict(deque)
        for named in paced(self._chunks.each_value()):
            for chunk in named:
                levels[chunk.depth].append(chunk)
        ordered = map(levels.pop, sorted(levels, reverse=children_first))
        return paced(level.popleft() for level in ordered for _ in range(len(level)))

    def step(self, uses: deque[Use], is_stale: Callable[[KvOrigin], bool]) -> bool:
        """Makes one call, and says whether there is more to do."""
        number, self._number = self._number, 0
        described: dict[str, list[tuple[bytes, bytes]]] = {}
        for _ in range(min(len(self._undescribed), _DESCRIBED_PER_CALL)):
            chunk = self._undescribed.popleft()
            ids = chunk.blocks.ids if chunk.is_shared else b""
            described.setdefault(chunk.tenant, []).append((chunk.key, ids))
        # A use is read once all changes from before its save are known. Or else a chunk that was
        # lost and saved again would be taken for listed.
        ready = list(islice(uses.copy(), _USES_PER_CALL))
        for use in ready:
            described.setdefault(use.sequence.tenant, [])
        cache = self._current_cache()
        news = follow(cache, number, described, self._timeout_seconds)
        if not news.follower:
            self.forget(lambda chunk: True)
            uses.clear()
            return False
        if news.follower != number:
            self._undescribed = deque(self.all_chunks())
        for change in news.changes:
            self._apply(change)
        if not (news.has_more or self._undescribed):
            for use in ready:
                uses.popleft()
                key = news.namespace_keys.get(use.sequence.tenant)
                if key is not None and not is_stale(use.origin):
                    self._undescribed += self._read(use, cache, key)
        self._number = news.follower
        return bool(news.has_more or self._undescribed or uses)

    def _apply(self, change: Change) -> None:
        key = change.key
        if change.ids and key not in self._chunks and not self._format.lookahead_tokens:
            if not change.parent:
                blocks, depth = self._format.of_text(change.ids, None), 0
            elif parents := self._chunks.get(change.parent):
                blocks = self._format.of_text(change.ids, parents[0].blocks.last_hash)
                depth = parents[0].depth + 1
            else:
                return
            self._chunks[key] = (KnownChunk(key, "", depth, blocks, is_shared=True),)
        take = self._chunks.pop if change.place is Place.UNLISTED else self._chunks.get
        for chunk in take(key, ()):
            chunk.place = change.place
            self._on_move(chunk)

    def _read(self, use: Use, cache: Cache, namespace_key: bytes) -> Iterator[KnownChunk]:
        """The chunks that are new, and the last, whose use keeps all of them listed."""
        request, origin, sequence, _ = use
        prompt, tenant = check_prompt(sequence.tokens, sequence.media), sequence.tenant
        plain_tokens = sequence.media[0][0] if sequence.media else len(prompt)
        # No engine could hash the last block of a chunk without the tokens that follow it.
        if tenant or self._format.lookahead_tokens:
            plain_tokens = 0
        if origin.adapter:
            self._origins.add(origin)
        saved = chunks_of(cache, namespace_key, prompt, use.end, sequence.session is not None)
        hashed_tokens = self._format.hashed_tokens(request)
        chunks = [(key, start, end) for key, start, end in saved if end <= hashed_tokens]
        for depth, (key, start, end) in enumerate(chunks):
            named, last_hash = self._chunks.get(key, ()), self._format.last_hash(request, end)
            if known := [it for it in named if it.blocks.last_hash == last_hash]:
                yield from known if depth == len(chunks) - 1 else ()
                continue
            blocks = self._format.of_request(request, prompt.cut(start, end), start, end)
            adapter = origin if origin.adapter else None
            chunk = KnownChunk(key, tenant, depth, blocks, end <= plain_tokens, adapter)
            self._chunks[key] = (*named, chunk)
            yield chunk

    def forget_adapters(self, is_revoked: Callable[[KvOrigin], bool]) -> None:
        """The daemon keeps a replaced adapter's KV, which this engine will no longer ask for."""
        if revoked := set(filter(is_revoked, self._origins)):
            self._origins -= revoked
            self.forget(lambda chunk: chunk.origin in revoked)

    def forget(self, is_due: Callable[[KnownChunk], bool]) -> None:
        for chunk in self.all_chunks(children_first=True):
            if is_due(chunk):
                if others := tuple(it for it in self._chunks.pop(chunk.key) if it is not chunk):
                    self._chunks[chunk.key] = others
                chunk.place = Place.UNLISTED
                self._on_move(chunk)
        for _ in paced(range(len(self._undescribed))):
            if (chunk := self._undescribed.popleft()).place is not Place.UNLISTED:
                self._undescribed.append(chunk)
