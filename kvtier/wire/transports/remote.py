"""The transport of a worker that the daemon copies for: the bulk socket, or else gRPC streams."""

import contextlib
import queue
import threading
from collections.abc import Callable, Sequence

from kvtier.core.chunks import Slot
from kvtier.core.errors import Error
from kvtier.memory.views.view import View
from kvtier.wire.address import TcpAddress, UnixAddress
from kvtier.wire.deadline import Deadline
from kvtier.wire.nixl.staging import Staging
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.transports import bulk_frames, streams
from kvtier.wire.transports.bulk import BulkSockets
from kvtier.wire.transports.bulk_routes import BulkRoute, TcpRoute, UnixRoute
from kvtier.wire.transports.staging import check_slots
from kvtier.wire.v1 import cache_pb2, transfer_pb2

_PROBE_SECONDS = 5.0
# A firewall may drop packets without a word. After this long, streams serve while the probe lasts.
_PROBE_WAIT_SECONDS = 1.0
_RELEASE_SECONDS = 2.0


def _route(channel: Channel, reply: transfer_pb2.ConnectResponse) -> BulkRoute | None:
    hello = bulk_frames.HELLO.pack(bulk_frames.MAGIC, reply.connection, reply.bulk_key)
    if isinstance(channel.address, UnixAddress):
        return UnixRoute(channel.address, hello)
    if not reply.bulk_port:
        return None
    return TcpRoute(TcpAddress(channel.address.host, reply.bulk_port), channel.credentials, hello)


class RemoteTransport:
    def __init__(
        self,
        channel: Channel,
        deadline: Deadline,
        on_fallback: Callable[[str], None] | None,
        open_nixl: Callable[[bool, Deadline], Staging | None] = lambda *_: None,
    ) -> None:
        """`on_fallback` is told why the bulk socket can't be used. With None it is not tried.

        `open_nixl` is told whether the daemon offers NIXL to this worker.
        """
        reply = channel.call(transfer_pb2.ConnectRequest(), transfer_pb2.ConnectResponse, deadline)
        self.connection = reply.connection
        self._channel = channel
        self._nixl = open_nixl(reply.offers_nixl, deadline)
        self._bulk: BulkSockets | None = None
        self._is_closed = False
        self._lock = threading.RLock()
        self._releases: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._releaser = threading.Thread(
            target=self._send_releases, name="kvtier-end", daemon=True
        )
        self._releaser.start()
        if on_fallback and (route := _route(channel, reply)):
            probe = threading.Thread(
                target=self._probe, args=(route, on_fallback), name="kvtier-probe", daemon=True
            )
            probe.start()
            probe.join(min(_PROBE_WAIT_SECONDS, deadline.left_seconds / 2))

    def _probe(self, route: BulkRoute, on_fallback: Callable[[str], None]) -> None:
        try:
            bulk = BulkSockets(route, Deadline.after(_PROBE_SECONDS), self._nixl)
        except (OSError, Error) as error:
            if not self._is_closed:
                on_fallback(f"the bulk socket at {route.address} can't be reached ({error})")
            return
        with self._lock:
            if self._is_closed:
                bulk.close()
            else:
                self._bulk = bulk

    @property
    def alive(self) -> bool:
        return not self._is_closed and (self._bulk is None or self._bulk.alive)

    @property
    def has_bulk_sockets(self) -> bool:
        return self._bulk is not None

    def send(self, lease: int, view: View, slots: Sequence[Slot], deadline: Deadline) -> None:
        check_slots(view, slots)
        if self._bulk is not None:
            self._bulk.copy(lease, view, slots, deadline, is_write=True)
        else:
            streams.send(self._channel, self._id(lease), view, slots, deadline)

    def receive(self, lease: int, view: View, slots: Sequence[Slot], deadline: Deadline) -> None:
        if not view.writable:
            raise ValueError("the view was not checked as a destination")
        check_slots(view, slots)
        if self._bulk is not None:
            self._bulk.copy(lease, view, slots, deadline, is_write=False)
        else:
            streams.receive(self._channel, self._id(lease), view, slots, deadline)

    def release(self, lease: int) -> None:
        if self._bulk is not None:
            self._bulk.release(lease)
        else:
            self._releases.put(lease)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._bulk is not None:
                self._bulk.close()
        self._releases.put(None)

    def cancel(self) -> None:
        """Have the copies that are under way on the bulk socket fail."""
        if self._bulk is not None:
            self._bulk.cancel()

    def wait_closed(self, seconds: float) -> None:
        """Give the Disconnect call time to reach the daemon, before the channel is closed."""
        self._releaser.join(seconds)

    def _id(self, lease: int) -> cache_pb2.LeaseId:
        return cache_pb2.LeaseId(connection=self.connection, number=lease)

    def _send_releases(self) -> None:
        """No caller waits for these calls. What one fails to end, the daemon's timeout does."""
        while (lease := self._releases.get()) is not None:
            request = cache_pb2.ReleaseRequest(lease=self._id(lease))
            while not self._is_closed:
                deadline = Deadline.after(_RELEASE_SECONDS)
                try:
                    self._channel.call(request, cache_pb2.ReleaseResponse, deadline)
                except Error:
                    # A daemon that hangs still has the lease when it wakes.
                    if deadline.left_seconds < _RELEASE_SECONDS / 2:
                        continue
                break
        if self._bulk is None:
            with contextlib.suppress(Error):
                self._channel.call(
                    transfer_pb2.DisconnectRequest(connection=self.connection),
                    transfer_pb2.DisconnectResponse,
                    Deadline.after(_RELEASE_SECONDS),
                )
