"""What a serving engine finds out as it starts, so that it neither fails nor idles later."""

from kvtier.client.arguments import Kv
from kvtier.client.cache import Cache
from kvtier.client.client import Client
from kvtier.client.connection.lease import ClientLease
from kvtier.core.chunks import Run, Slot
from kvtier.core.spec import block_bytes
from kvtier.memory.copy import gather, scatter
from kvtier.memory.numa.locality import worker_nodes
from kvtier.memory.pool import BufferPool
from kvtier.threads.interrupts import using
from kvtier.wire.v1 import cache_pb2 as pb


def try_copy(cache: Cache, kv: Kv) -> None:
    """Copy the first block out and back, without the daemon, and raise what a transfer would."""
    # The engine may have queued the zeroing of its new pool.
    view = cache._binding.view(kv, "the KV cache", writable=True).refreshed()
    tokens, size_bytes = cache.spec.block_tokens, block_bytes(cache.spec)
    pool = BufferPool(bytearray(size_bytes))
    slots = [Slot(0, tokens, 0, tokens, (Run(0, size_bytes),))]
    gather(view, pool, slots)
    scatter(view, pool, slots)


def numa_node(cache: Cache, kv: Kv) -> int | None:
    """That of this KV's GPU, or of this thread. None if it is unknown, or there is no other."""
    view = cache._binding.view(kv, "the KV cache", writable=False)
    return next(iter(worker_nodes(view.device)), None)


def gpu_tier_bytes(client: Client) -> int:
    """What the gpu tier takes of each GPU. A daemon on another machine takes nothing of ours."""
    link = client._link
    deadline = link.deadline(None)

    def ask(lease: ClientLease) -> int:
        if not lease.is_local:
            return 0
        request = pb.GetGpuPoolsRequest(lease=lease.id)
        pools = link.channel.call(request, pb.GetGpuPoolsResponse, deadline).pools
        return max((pool.size_bytes for pool in pools), default=0)

    return using(link.lease(deadline), ask)
