"""The Events service."""

from kvtier.cache import CacheManager
from kvtier.core.limits import MAX_DESCRIBED_CHUNKS, check_count
from kvtier.history import Namespaces
from kvtier.policy.index import Chunk
from kvtier.server.auth.tokens import Role
from kvtier.server.events.listings import Listings
from kvtier.server.rpc.guard import Call
from kvtier.server.rpc.messages import decode_namespace
from kvtier.wire.v1 import events_pb2 as pb

_KEY_BYTES = 32


class EventsService:
    def __init__(self, namespaces: Namespaces, cache: CacheManager, limit_tokens: int) -> None:
        self._namespaces = namespaces
        self._cache = cache
        self._is_off = not limit_tokens
        self._memory_tiers = sum(pool.state.bit for pool in cache.pools)
        self._storage_tiers = sum(backend.state.bit for backend in cache.backends)
        self._listings = Listings(limit_tokens, self._place_of)
        namespaces.on_new_epoch.append(lambda: self._listings.keep_only(namespaces.is_live))

    def _place_of(self, chunk: Chunk) -> pb.ListedChunk.Place:
        """What a peer holds is for that peer's engines to announce."""
        if chunk.tiers & self._memory_tiers:
            return pb.ListedChunk.PLACE_MEMORY
        if chunk.tiers & self._storage_tiers:
            return pb.ListedChunk.PLACE_STORAGE
        return pb.ListedChunk.PLACE_NONE

    async def follow_chunks(
        self, request: pb.FollowChunksRequest, call: Call
    ) -> pb.FollowChunksResponse:
        namespaces, listings = self._namespaces, self._listings
        chunks = sum(len(group.chunks) for group in request.described)
        check_count("the number of bindings", len(request.described), 0, MAX_DESCRIBED_CHUNKS)
        check_count("the number of described chunks", chunks, 0, MAX_DESCRIBED_CHUNKS)
        for group in request.described:
            for one in group.chunks:
                check_count("the length of a key", len(one.key), _KEY_BYTES, _KEY_BYTES)
        followed = namespaces.bound(decode_namespace(request.binding, call))
        described = [
            namespaces.bound(decode_namespace(group.binding, call)) for group in request.described
        ]
        if self._is_off or not namespaces.is_live(followed):
            return pb.FollowChunksResponse(epoch_retired=not self._is_off)
        self._cache.placement.watcher = listings
        # Any other worker can't read its tenant's prompts without their session ids.
        may_read = call.caller.role >= Role.TRUSTED
        follower = listings.follower(request.follower, call.tenant, followed, may_read)
        try:
            for namespace, group in zip(described, request.described, strict=True):
                is_live = namespaces.is_live(namespace)
                for one in group.chunks:
                    chunk = self._cache.index.get(one.key) if is_live else None
                    listings.describe(follower, namespace, one.key, one.ids, chunk)
        finally:
            listings.trim()
        return pb.FollowChunksResponse(
            follower=follower.number,
            changes=listings.take_changes(follower),
            has_more=bool(follower.backlog or follower.pending),
            namespace_keys=[namespace.key for namespace in described],
        )
