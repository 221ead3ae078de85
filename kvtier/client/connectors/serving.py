"""What a serving engine's connector needs of a cache, beyond the public API."""

from kvtier.client.cache import Cache
from kvtier.client.client import Client
from kvtier.wire.v1 import cache_pb2 as pb


def ping(client: Client, timeout_seconds: float) -> None:
    """Raises unless the daemon answers."""
    link = client._link
    link.channel.call(pb.ReportRequest(), pb.ReportResponse, link.deadline(timeout_seconds))


def is_retired(cache: Cache) -> bool:
    """Whether a call has found the cache's KV invalidated, so that it will never hit again."""
    return cache._binding.is_retired


def silence_retirement(cache: Cache) -> None:
    """For an engine that makes a new cache after an `invalidate`, so its user need not."""
    cache._binding.warns_when_retired = False
