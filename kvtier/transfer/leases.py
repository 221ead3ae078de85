"""Connections, and the leases that they hold.

Leases can't be taken back at once. So where there are tokens or roles, one tenant's leases hold at
most three quarters of what the others' leave of a pool. While other tenants are active they also
hold at most half of it, or an equal part. Beyond that a transfer takes smaller windows, and waits
only behind its own tenant's.
"""

import asyncio
import secrets
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby, starmap
from operator import itemgetter
from typing import NamedTuple

from kvtier.cache.gpu import GpuPool
from kvtier.cache.pool import HostPool
from kvtier.cache.tenants.lease_shares import LeaseShares
from kvtier.core.chunks import Run
from kvtier.core.errors import InvalidArgument, Overloaded, Unavailable
from kvtier.eventloop.wait_queue import WaitQueue
from kvtier.memory.pages import Nodes, PageRef, whole_pages
from kvtier.policy.index import Chunk
from kvtier.transfer.base import Piece, Target
from kvtier.transfer.grants import Grant
from kvtier.wire.deadline import Deadline
from kvtier.wire.status import Stale

WINDOW_SLOTS = 2048
_MAX_LEASES = 1024
_GPU_SHARE = 0.75
# A killed process's socket can close before the driver has stopped its copies.
_GPU_QUIET_SECONDS = 1.0
_REMEMBERED_RELEASES = 1024


class Window(NamedTuple):
    grants: Sequence[Grant]
    last: bool
    stored_tokens: int = 0
    number: int = 0
    is_snapshot: bool = False


class Connection:
    """One worker process. A cap bounds the pages that it holds, so it can stall harmlessly."""

    def __init__(
        self, cap_bytes: int, is_remote: bool = False, shares: LeaseShares | None = None
    ) -> None:
        self.cap_bytes = cap_bytes
        self.shares = shares
        self.is_remote = is_remote
        """The daemon copies for this worker, which never touches a page itself."""
        self.uses_gpu = False
        self.held_bytes = 0
        self.gpu_bytes = 0
        self.leases: dict[int, Lease] = {}
        self.released: OrderedDict[int, None] = OrderedDict()
        """Leases released before they were opened, by a worker that had given up waiting."""
        self._waiters = WaitQueue()

    def claim(self, piece: Piece, tenant: str) -> Grant | None:
        """Room under the cap and the tenant's share for the piece's head, if nobody waits."""
        shares = self.shares
        if not self._waiters.is_empty or (shares and tenant in shares.waiters):
            return None
        return self._within_share(self._claim(piece), shares, tenant)

    async def wait_to_claim(self, piece: Piece, tenant: str, deadline: Deadline) -> Grant | None:
        grant = await self._waiters.wait(lambda: self._claim(piece), deadline)
        if grant is None or (shares := self.shares) is None:
            return grant
        claimed = None
        try:
            attempt = partial(grant.take_share, shares, tenant)
            claimed = await shares.waiters.wait(tenant, attempt, deadline)
        finally:
            if claimed is None:
                grant.release()
        return claimed

    def claim_gpu(self, piece: Piece, tenant: str, pool: GpuPool) -> Grant | None:
        """The same for a gpu pool. Nobody waits for that, since the host tier can serve instead."""
        cap_bytes = int(_GPU_SHARE * pool.tier.capacity_bytes)
        if (fitting := _fitting(piece, self.gpu_bytes, cap_bytes)) is None:
            return None
        grant = Grant(fitting, self._give_back_gpu, on_gpu=True)
        self.gpu_bytes += grant.size_bytes
        return self._within_share(grant, pool.lease_shares, tenant)

    def _claim(self, piece: Piece) -> Grant | None:
        if (fitting := _fitting(piece, self.held_bytes, self.cap_bytes)) is None:
            return None
        grant = Grant(fitting, self._give_back)
        self.held_bytes += grant.size_bytes
        return grant

    def _within_share(
        self, grant: Grant | None, shares: LeaseShares | None, tenant: str
    ) -> Grant | None:
        if grant and shares and not grant.take_share(shares, tenant):
            grant.release()
            return None
        return grant

    def _give_back(self, size_bytes: int) -> None:
        self.held_bytes -= size_bytes
        self._waiters.wake()

    def _give_back_gpu(self, size_bytes: int) -> None:
        self.gpu_bytes -= size_bytes


def _fitting(piece: Piece, held_bytes: int, cap_bytes: int) -> Piece | None:
    """The head that fits under the cap. One chunk always does, if nothing is held."""
    count = (cap_bytes - held_bytes) // whole_pages(piece.chunks[0].info.size_bytes)
    return piece.head(max(count, 1)) if count > 0 or not held_bytes else None


class Lease(ABC):
    """A save or restore in progress. The worker may touch the pages of `window`, and no others."""

    is_save = False

    def __init__(self, connection: Connection, target: Target) -> None:
        self.connection = connection
        self.target = target
        self.tenant = target.namespace.tenant
        self.window: list[Grant] = []
        self.window_number = 0
        self.computed = 0
        """In a restore: the worker needs nothing before this position."""
        self.is_closed = False
        self.is_advancing = False
        # A remote worker fills each slot once, so that nothing writes to a committed chunk.
        self._filling: set[int] = set()
        self._copied_slots = 0

    @abstractmethod
    async def advance(self, deadline: Deadline) -> Window:
        """The worker is done with the window. Wait for the next."""

    @abstractmethod
    def void(self) -> None:
        """Grant and store nothing more. The worker keeps its window, since it may be copying."""

    def close(self) -> None:
        """The worker has stopped copying. May come while `advance` waits."""
        self.is_closed = True
        self._release_window()

    @property
    def tail(self) -> Chunk | None:
        """The chunk that a save pins in the index."""
        return None

    @property
    def granted(self) -> Sequence[Grant]:
        """All that the worker may be touching."""
        return self.window

    @property
    def is_filled(self) -> bool:
        """Whether a save's window has all its bytes. A local worker's word is taken for that."""
        slots = (len(grant.piece.chunks) for grant in self.granted)
        return not self.connection.is_remote or self._copied_slots == sum(slots)

    def finish(self) -> None:  # noqa: B027
        """The worker has filled its window, and is about to release. Only for a rank's lease."""

    def pin_window(self) -> list[PageRef]:
        return [grant.pages.share() for grant in self.granted if grant.pages]

    def note_copied(self, slots: int) -> None:
        """All bytes of so many slots from `pin_slots` have moved."""
        self._copied_slots += slots

    def copied_runs(self, pages: PageRef) -> Iterable[Run]:
        """What the worker sends or gets of some pages from `pin_slots`."""
        return starmap(Run, pages.runs)

    def hidden_runs(self) -> list[Run]:
        """Where the window holds another prompt's KV, for which a remote worker gets zeros."""
        return []

    def slot_starts(self) -> list[int]:
        """What the worker names the window's slots by. A snapshot's is 0, wherever it lies."""
        starts = [chunk.info.start for grant in self.granted for chunk in grant.piece.chunks]
        return [0] * len(starts) if self.target.namespace.is_state else starts

    def pin_slots(self, starts: Sequence[int]) -> list[PageRef]:
        """The pages of these slots of the window, in order, for a copy that the daemon makes."""
        if not self._filling.isdisjoint(starts):
            raise InvalidArgument("a slot is written only once")
        places = ((one.pages, at) for one in self.granted for at in range(len(one.piece.chunks)))
        slots = dict(zip(self.slot_starts(), places, strict=True))
        try:
            wanted = [slots.pop(start) for start in starts]
        except KeyError:
            raise InvalidArgument("starts must name slots of the window, each once") from None
        if self.is_save:
            self._filling.update(starts)
        runs = groupby(wanted, itemgetter(0))
        return [pages.select([place for _, place in run]) for pages, run in runs if pages]

    def _forget_copies(self) -> None:
        self._filling.clear()
        self._copied_slots = 0

    def _release_window(self) -> None:
        for grant in self.window:
            grant.release()
        self.window = []


class LeaseId(NamedTuple):
    connection: int
    number: int


class Lessee(NamedTuple):
    """The worker that a lease is for."""

    lease: LeaseId
    gpu: str = ""
    """The UUID of the device that its KV is on."""
    has_pool: bool = False
    is_layerwise: bool = False
    nodes: Nodes = ()
    """Where it copies."""


class Leases:
    def __init__(self, host: HostPool, gpus: Mapping[str, GpuPool]) -> None:
        self.cap_bytes = host.tier.capacity_bytes // 4
        self._shares = host.lease_shares
        self._gpus = gpus
        self.connections: dict[int, Connection] = {}

    def __iter__(self) -> Iterator[Lease]:
        for connection in self.connections.values():
            yield from connection.leases.values()

    def connect(self, is_remote: bool = False) -> int:
        # Random, so that no number from before a restart is taken for a new one.
        number = secrets.randbits(63) + 1
        self.connections[number] = Connection(self.cap_bytes, is_remote, self._shares)
        return number

    def disconnect(self, connection: int) -> None:
        found = self.connections.get(connection)
        if found is not None and found.uses_gpu and found.leases:
            found.uses_gpu = False
            for lease in found.leases.values():
                lease.void()
            asyncio.get_running_loop().call_later(_GPU_QUIET_SECONDS, self.disconnect, connection)
        elif found is not None:
            del self.connections[connection]
            while found.leases:
                found.leases.popitem()[1].close()

    def finish(self, connection: int, lease: int) -> None:
        if (found := self.connections.get(connection)) and (held := found.leases.get(lease)):
            held.finish()

    def release(self, connection: int, lease: int) -> None:
        if (found := self.connections.get(connection)) is None:
            return
        if (held := found.leases.pop(lease, None)) is not None:
            held.close()
        else:
            found.released[lease] = None
            if len(found.released) > _REMEMBERED_RELEASES:
                found.released.popitem(last=False)

    def connection_for(self, lease_id: LeaseId) -> Connection:
        """The connection, if it may open a lease under this number."""
        connection = self.connections.get(lease_id.connection)
        if connection is None or lease_id.number in connection.leases:
            raise Stale("the daemon does not know this connection; connect again")
        if lease_id.number in connection.released:
            raise Unavailable("the lease was released before it was opened")
        if len(connection.leases) >= _MAX_LEASES:
            raise Overloaded(f"this connection has {_MAX_LEASES} leases open", retry_after=0.1)
        return connection

    def route(self, worker: Lessee) -> tuple[Connection, GpuPool | None]:
        """As `connection_for`, with the gpu pool that the worker can copy to and from."""
        connection = self.connection_for(worker.lease)
        if connection.is_remote or not worker.gpu:
            return connection, None
        connection.uses_gpu = True
        return connection, self._gpus.get(worker.gpu) if worker.has_pool else None

    def void_where(self, is_affected: Callable[[Target], bool]) -> None:
        for lease in self:
            if is_affected(lease.target):
                lease.void()

    async def open(self, lease_id: LeaseId, lease: Lease, deadline: Deadline) -> Window:
        lease.connection.leases[lease_id.number] = lease
        return await self.advance(lease_id, 0, deadline)

    def get(self, lease_id: LeaseId) -> Lease:
        connection = self.connections.get(lease_id.connection)
        lease = connection.leases.get(lease_id.number) if connection else None
        if lease is None or lease.is_advancing:
            raise Unavailable("the lease has ended")
        return lease

    async def advance(
        self, lease_id: LeaseId, done: int, deadline: Deadline, computed: int = 0
    ) -> Window:
        lease = self.get(lease_id)
        if done != lease.window_number:
            raise Unavailable(f"the lease is at window {lease.window_number}, not {done}")
        lease.window_number += 1
        lease.computed = max(lease.computed, computed)
        lease.is_advancing = True
        window = Window([], last=True)
        try:
            window = await lease.advance(deadline)
            return Window(*window[:3], lease.window_number, lease.target.namespace.is_state)
        finally:
            lease.is_advancing = False
            # Whatever went wrong, the worker has not been told of any new pages.
            if lease.is_closed or (window.last and not window.grants):
                lease.connection.leases.pop(lease_id.number, None)
                lease.close()
