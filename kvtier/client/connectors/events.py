"""Follows the chunks that the daemon lists for KV events. events.proto has the protocol."""

import enum
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kvtier.client.cache import Cache
from kvtier.client.connectors.tenants import for_tenant
from kvtier.core.prompt import Prompt
from kvtier.core.tails import Tail
from kvtier.wire.v1 import events_pb2 as pb


class Place(enum.IntEnum):
    UNLISTED = pb.ListedChunk.PLACE_UNLISTED
    NONE = pb.ListedChunk.PLACE_NONE
    MEMORY = pb.ListedChunk.PLACE_MEMORY
    STORAGE = pb.ListedChunk.PLACE_STORAGE


class Change(NamedTuple):
    key: bytes
    place: Place
    ids: bytes
    """Of a shared chunk, the first time."""
    parent: bytes


class News(NamedTuple):
    follower: int
    changes: list[Change]
    has_more: bool
    namespace_keys: dict[str, bytes]
    """By tenant, without those that this client may not act for."""


def follow(
    cache: Cache,
    follower: int,
    described: Mapping[str, Sequence[tuple[bytes, bytes]]],
    timeout_seconds: float,
) -> News:
    """`described` is by tenant, and has each chunk's key, with its ids if it is to be shared."""
    binding = cache._binding
    deadline = binding.link.deadline(timeout_seconds)
    request = pb.FollowChunksRequest(binding=binding.message(deadline), follower=follower)
    tenants = [tenant for tenant in described if binding.may_name_tenants or not tenant]
    for tenant in tenants:
        group = request.described.add(binding=for_tenant(cache, tenant)._binding.message(deadline))
        for key, ids in described[tenant]:
            group.chunks.add(key=key, ids=ids)
    response = binding.link.channel.call(request, pb.FollowChunksResponse, deadline)
    binding.note(response.epoch_retired)
    changes = [Change(it.key, Place(it.place), it.ids, it.parent) for it in response.changes]
    keys = dict(zip(tenants, response.namespace_keys, strict=False))
    return News(response.follower, changes, response.has_more, keys)


def chunks_of(
    cache: Cache, namespace_key: bytes, prompt: Prompt, end: int, has_session: bool
) -> Iterator[tuple[bytes, int, int]]:
    """The key, start and end of each chunk in which a save puts the first `end` tokens."""
    spec = cache._binding.spec
    size = spec.chunk_tokens
    prompt.extend_keys(keys := list[bytes](), namespace_key, size, end)
    for at, key in enumerate(keys):
        yield key, at * size, (at + 1) * size
    start, parent = len(keys) * size, keys[-1] if keys else namespace_key
    if not has_session:
        tail = Tail(prompt, spec, parent, start)
        for parent in tail.keys(tail.blocks_before(end)):
            yield parent, start, start + tail.step
            start += tail.step
    if start < end:
        yield prompt.key(parent, start, end), start, end
