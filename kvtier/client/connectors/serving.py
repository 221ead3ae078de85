"""What a serving engine's connector needs of a cache, beyond the public API."""

from typing import NamedTuple

from kvtier.client.cache import Cache
from kvtier.client.client import Client
from kvtier.client.connection.misses import Spared
from kvtier.core.prompt import Prompt
from kvtier.wire.v1 import cache_pb2 as pb
from kvtier.wire.v1.cluster_pb2 import LocateRequest, LocateResponse


class Reached(NamedTuple):
    daemon: int
    """Tells one daemon's process from another."""
    has_bucket: bool


def ping(client: Client, timeout_seconds: float) -> Reached:
    """Raises unless the daemon answers."""
    link = client._link
    said = link.channel.call(pb.ReportRequest(), pb.ReportResponse, link.deadline(timeout_seconds))
    return Reached(said.daemon, said.has_bucket)


def is_in_fleet(client: Client) -> bool:
    """Whether the daemon's deletes reach others, even those that are down now."""
    link = client._link
    found = link.channel.call(LocateRequest(session="any"), LocateResponse, link.deadline(None))
    return bool(found.locations[0].address)


def delete_keeping_responses(cache: Cache, session_id: str, timeout_seconds: float) -> None:
    """`Cache.delete`, but the responses that a gateway has stored of the session stay."""
    link, tenant = cache._link, cache._binding.tenant
    link.prompts.forget(cache._binding.known_as(session_id))
    request = pb.ForgetRequest(
        session=session_id, history=True, tenant=tenant, keeps_responses=True
    )
    link.channel.call(request, pb.ForgetResponse, link.deadline(timeout_seconds))


def is_sure_miss(cache: Cache, session_id: str | None, prompt: Prompt) -> bool:
    """Whether a lookup is known to find nothing. It makes no call, and never waits."""
    return cache._binding.is_sure_miss(Spared.LOOKUP, session_id, prompt)


def is_retired(cache: Cache) -> bool:
    """Whether a call has found the cache's KV invalidated, so that it will never hit again."""
    return cache._binding.is_retired


def silence_retirement(cache: Cache) -> None:
    """For an engine that makes a new cache after an `invalidate`, so its user need not."""
    cache._binding.warns_when_retired = False
