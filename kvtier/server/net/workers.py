"""Whose each connection is, and the clock that runs on the leases of remote workers."""

import asyncio
import hmac
import logging
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvtier.core.errors import InvalidArgument, Overloaded, Unavailable
from kvtier.eventloop.periodic import REST_SECONDS, pause
from kvtier.memory.pool import masked_views
from kvtier.server.auth.access import Access
from kvtier.server.auth.tokens import Caller, Role
from kvtier.tiers.host import HostTier
from kvtier.transfer.leases import Lease, LeaseId, Leases
from kvtier.wire.transports.bulk_frames import KEY_BYTES

log = logging.getLogger(__name__)

MAX_CONNECTIONS_PER_TENANT = 4096
_IDLE_SECONDS = 600.0
# Less does not count, so that a trickle can't keep a lease forever.
_PROGRESS_BYTES = 256 * 2**10


@dataclass
class RemoteWorker:
    tenant: str
    is_trusted: bool
    key: bytes = field(default_factory=lambda: secrets.token_bytes(KEY_BYTES), repr=False)
    used_at: float = field(default_factory=time.monotonic)
    has_control_socket: bool = False
    """A bulk socket will tell of the worker's end, so the connection never expires."""
    sockets: set[asyncio.Task[None]] = field(default_factory=set)


class WindowCopy:
    """Slots of a window that the daemon copies for a worker, under pins of its own.

    The lease may end at any moment. The pages stay until the copy is left.
    """

    def __init__(
        self, workers: "WorkerRegistry", lease_id: LeaseId, starts: Sequence[int], counter: str
    ) -> None:
        self._workers = workers
        self._lease_id = lease_id
        self._lease = workers.leases.get(lease_id)
        self._counter = counter
        self.pins = self._lease.pin_slots(starts)
        self._slots = len(starts)
        runs = self.runs = [run for pin in self.pins for run in self._lease.copied_runs(pin)]
        arena, hidden = workers.host.arena, self._lease.hidden_runs()
        self.buffers = masked_views(arena.buffer, runs, hidden) if hidden else arena.views(runs)
        self.size_bytes = self.left_bytes = sum(size for _, size in runs)
        self._unreported_bytes = 0
        self._keeps_lease = False
        self.timeout = asyncio.timeout(workers.timeout_seconds)

    def advance(self, moved_bytes: int) -> None:
        self.left_bytes -= moved_bytes
        self._workers.counters[self._counter] += moved_bytes
        self._unreported_bytes += moved_bytes
        if self._unreported_bytes >= _PROGRESS_BYTES and not self.timeout.expired():
            self._unreported_bytes = 0
            self.timeout.reschedule(time.monotonic() + self._workers.timeout_seconds)
            self._workers.note_progress(self._lease_id)

    def complete(self) -> None:
        """Every byte has moved, and nothing touches the pages any more."""
        self._keeps_lease = True
        self._lease.note_copied(self._slots)

    def give_up(self) -> None:
        """For a restore's copy, which the worker may ask for again."""
        self._keeps_lease = True

    async def __aenter__(self) -> "WindowCopy":
        await self.timeout.__aenter__()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for pin in self.pins:
            pin.release()
        try:
            await self.timeout.__aexit__(kind, None, None)
        except TimeoutError:
            self._workers.expire(self._lease_id)
            raise Unavailable("the copy stalled for lease_timeout, so its lease ended") from None
        finally:
            if not self._keeps_lease:
                self._workers.release(*self._lease_id)


class WorkerRegistry:
    def __init__(
        self,
        leases: Leases,
        host: HostTier,
        counters: Counter[str],
        access: Access,
        timeout_seconds: float,
    ) -> None:
        self.leases = leases
        self.host = host
        self.counters = counters
        self.timeout_seconds = timeout_seconds
        self.ring_bytes: Counter[str] = Counter()
        """By tenant, the memory that its local bulk sockets share with the daemon."""
        self._owners: dict[int, Caller] = {}
        self._remotes: defaultdict[str, dict[int, RemoteWorker]] = defaultdict(dict)
        self._progress: dict[LeaseId, tuple[int, float]] = {}
        """The window that each remote lease was last seen at, and when it last got on."""
        access.on_revoked.append(self._disconnect_revoked)

    def connect_local(self, caller: Caller) -> int:
        connection = self.leases.connect()
        self._owners[connection] = caller
        return connection

    def connect_remote(self, caller: Caller) -> tuple[int, RemoteWorker]:
        remotes, connections = self._remotes[caller.tenant], self.leases.connections
        if len(remotes) >= MAX_CONNECTIONS_PER_TENANT:
            idle = [
                n
                for n, old in remotes.items()
                if not (old.has_control_socket or connections[n].leases)
            ]
            if not idle:
                raise Overloaded(f"this tenant has {len(remotes)} connections open")
            self.disconnect(min(idle, key=lambda number: remotes[number].used_at))
        connection = self.leases.connect(is_remote=True)
        self._owners[connection] = caller
        remotes[connection] = RemoteWorker(caller.tenant, caller.role >= Role.TRUSTED)
        return connection, remotes[connection]

    def own(self, caller: Caller, connection: int) -> int:
        """`connection`, or 0 if it is another's, which then looks like one that never existed."""
        if (owner := self._owners.get(connection)) is not caller:
            if owner != caller:
                return 0
            # A worker that has gone over to a new token keeps its connection when the old one ends.
            self._owners[connection] = caller
        if remote := self._remotes[caller.tenant].get(connection):
            remote.used_at = time.monotonic()
        return connection

    def remote(self, connection: int) -> RemoteWorker | None:
        owner = self._owners.get(connection)
        return self._remotes[owner.tenant].get(connection) if owner else None

    def authenticate(self, connection: int, key: bytes) -> RemoteWorker | None:
        remote = self.remote(connection)
        return remote if remote and hmac.compare_digest(remote.key, key) else None

    def release(self, connection: int, lease: int) -> None:
        self._progress.pop(LeaseId(connection, lease), None)
        self.leases.release(connection, lease)

    def disconnect(self, connection: int) -> None:
        if (owner := self._owners.pop(connection, None)) is not None:
            if remote := self._remotes[owner.tenant].pop(connection, None):
                for task in remote.sockets:
                    task.cancel()
            self.leases.disconnect(connection)

    def is_revoked(self, connection: int) -> bool:
        return connection in self._owners and self._owners[connection].is_revoked

    def _disconnect_revoked(self) -> None:
        """Only the remote ones. `LocalServer` ends the others."""
        for remotes in self._remotes.values():
            for connection in list(filter(self.is_revoked, remotes)):
                self.disconnect(connection)

    def begin_copy(
        self, lease_id: LeaseId, starts: Sequence[int], *, is_write: bool, counter: str
    ) -> WindowCopy:
        """Enter it at once. The caller has checked that the connection is its own."""
        lease = self.leases.get(lease_id)
        if not lease.connection.is_remote:
            raise InvalidArgument("this connection shares memory, so its worker copies for itself")
        # A save's pages still hold what they held before, and a restore's are stored chunks.
        if lease.is_save != is_write:
            raise InvalidArgument("a save's lease is only written, and a restore's only read")
        return WindowCopy(self, lease_id, starts, counter)

    def note_progress(self, lease_id: LeaseId) -> None:
        self._progress.pop(lease_id, None)

    def expire(self, lease_id: LeaseId) -> None:
        connection = self.leases.connections.get(lease_id.connection)
        if connection is not None and lease_id.number in connection.leases:
            tenant = self._owners[lease_id.connection].tenant
            log.info("a remote worker of tenant %r stalled, so its lease has ended", tenant)
            self.counters["expired_leases"] += 1
            self.release(*lease_id)

    async def watch(self) -> None:
        """Take back what stalled and vanished workers hold. They never touch a page themselves."""
        while True:
            await pause(min(self.timeout_seconds / 8, REST_SECONDS))
            now = time.monotonic()
            seen, self._progress = self._progress, {}
            for remotes in self._remotes.values():
                for connection, remote in list(remotes.items()):
                    leases = self.leases.connections[connection].leases
                    for number, lease in list(leases.items()):
                        lease_id = LeaseId(connection, number)
                        self._check(lease_id, lease, seen.get(lease_id), now)
                    if (
                        not (leases or remote.has_control_socket)
                        and now - remote.used_at > _IDLE_SECONDS
                    ):
                        self.disconnect(connection)

    def _check(
        self, lease_id: LeaseId, lease: Lease, seen: tuple[int, float] | None, now: float
    ) -> None:
        if lease.is_advancing:
            return
        since = seen[1] if seen and seen[0] == lease.window_number else now
        if now - since >= self.timeout_seconds:
            self.expire(lease_id)
        else:
            self._progress[lease_id] = lease.window_number, since
