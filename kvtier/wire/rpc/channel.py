"""Typed calls that reconnect, and raise kvtier's errors. gRPC makes those that no socket takes."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from kvtier.core.errors import Error, Unavailable
from kvtier.core.limits import MAX_MESSAGE_BYTES
from kvtier.wire.address import Address, TcpAddress, check_private
from kvtier.wire.deadline import Deadline
from kvtier.wire.forks import no_fork
from kvtier.wire.rpc.call import ClientCall, GrpcConnection, Result, keep_grpc_running
from kvtier.wire.rpc.call_route import CallRoute
from kvtier.wire.rpc.call_sockets import CallSockets, Request
from kvtier.wire.security.credentials import NO_CREDENTIALS, Credentials
from kvtier.wire.sockets.base import IoVector
from kvtier.wire.status import Status, from_status, is_lost, too_late
from kvtier.wire.v1 import (
    admin_pb2,
    cache_pb2,
    capacity_pb2,
    cluster_pb2,
    events_pb2,
    pages_pb2,
    ranks_pb2,
    requests_pb2,
    transfer_pb2,
    watch_pb2,
)

Response = TypeVar("Response", bound=Message)

SERVICES = tuple(
    service
    for module in (
        cache_pb2,
        admin_pb2,
        transfer_pb2,
        pages_pb2,
        ranks_pb2,
        events_pb2,
        capacity_pb2,
        cluster_pb2,
        watch_pb2,
        requests_pb2,
    )
    for service in module.DESCRIPTOR.services_by_name.values()
)
MESSAGE_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
]
_OPTIONS: list[tuple[str, Any]] = [
    *MESSAGE_OPTIONS,
    # A shared pool would hand a new channel the old one's back-off, or the parent's socket.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
]
# Each method has a request type of its own, so a request says where it goes.
_PATHS = {
    method.input_type.full_name: f"/{service.full_name}/{method.name}".encode()
    for service in SERVICES
    for method in service.methods
}
_CLOSED = "this kvtier client is closed"


class Channel:
    """Safe across threads, fork and interrupts. Every call ends at its deadline."""

    def __init__(
        self,
        address: Address,
        credentials: Credentials = NO_CREDENTIALS,
        *,
        has_call_sockets: bool = False,
    ) -> None:
        """Call sockets serve only the methods that are open to workers."""
        self.address = address
        self.credentials = credentials
        self._sockets: CallSockets | None = None
        if has_call_sockets:
            self._sockets = CallSockets(CallRoute(address, credentials), credentials)
        self._connection: GrpcConnection | None = None
        self._calls: set[ClientCall] = set()
        self._pid = os.getpid()
        self._is_closed = False

    def call(self, request: Message, response: type[Response], deadline: Deadline) -> Response:
        """Make the call that takes this type of request. Every call may be sent twice."""
        if (answer := self.call_inline(request, response, deadline)) is not None:
            return answer
        reply = self._call_grpc(request, response, deadline)
        if self._sockets is not None:
            self._sockets.route.seek(self._get_call_port)
        return reply

    def call_inline(
        self,
        request: Message,
        response: type[Response],
        deadline: Deadline,
        kv: IoVector | None = None,
        place_kv: Callable[[bytes], IoVector] | None = None,
    ) -> Response | None:
        """On a call socket, where KV may go with the call or its answer. None if none took it."""
        if self._sockets is None:
            return None
        self._prepare(deadline)
        path, message = _PATHS[request.DESCRIPTOR.full_name], request.SerializeToString()
        answer = self._sockets.call(Request(path, message, kv, place_kv), deadline)
        if isinstance(answer, Status):
            raise self._error(answer)
        return None if answer is None else response.FromString(answer)

    def _get_call_port(self, deadline: Deadline) -> transfer_pb2.GetCallPortResponse:
        request = transfer_pb2.GetCallPortRequest()
        return self._call_grpc(request, transfer_pb2.GetCallPortResponse, deadline)

    def _call_grpc(
        self, request: Message, response: type[Response], deadline: Deadline
    ) -> Response:
        attempt = partial(self._attempt, request.SerializeToString())
        while True:
            # Only a connection that an earlier call made can have been lost before this one.
            is_new = self._current() is None
            reply = self._new_call(request, deadline).run(attempt)
            if isinstance(reply, bytes):
                return response.FromString(reply)
            if is_new or not is_lost(reply):
                raise self._error(reply)

    def download(
        self, request: Message, consume: Callable[[Iterator[bytes]], Result], deadline: Deadline
    ) -> Result:
        """A call that streams its responses, serialized.

        `consume` may run on another thread, and must make no other call.
        """

        def responses(call: ClientCall) -> Iterator[bytes]:
            call.begin(request.SerializeToString(), has_one_reply=False)
            yield from iter(call.receive, None)
            self._check(call)

        return self._new_call(request, deadline).run(lambda call: consume(responses(call)))

    def upload(
        self,
        kind: type[Message],
        requests: Iterator[bytes],
        response: type[Response],
        deadline: Deadline,
    ) -> Response:
        """A call that streams its requests, serialized. They may be drawn on another thread."""

        def send(call: ClientCall) -> Response:
            call.begin(None, has_one_reply=True)
            if all(map(call.send, requests)):
                call.send(None)
            self._check(call)
            return response.FromString(call.reply())

        return self._new_call(kind, deadline).run(send)

    @property
    def is_busy(self) -> bool:
        return bool(self._calls or (self._sockets and self._sockets.is_busy))

    def close(self) -> None:
        """Calls that are under way go on, until `cancel`."""
        self._is_closed = True
        self._connection = None
        if self._sockets is not None:
            self._sockets.close()

    def cancel(self) -> None:
        """End the calls that are under way."""
        for call in self._calls.copy() if self._pid == os.getpid() else ():
            no_fork.run(call.cancel)
        if self._sockets is not None:
            self._sockets.cancel()

    def _prepare(self, deadline: Deadline) -> None:
        if self._is_closed:
            raise Unavailable(_CLOSED)
        if not deadline.left_seconds:
            raise too_late(self.address)
        keep_grpc_running()

    def _new_call(self, kind: Message | type[Message], deadline: Deadline) -> ClientCall:
        self._prepare(deadline)
        if self._pid != os.getpid():
            self._calls, self._pid = set(), os.getpid()
        path = _PATHS[kind.DESCRIPTOR.full_name]
        return ClientCall(self._connect, path, self.credentials.metadata, deadline, self._calls)

    def _attempt(self, request: bytes, call: ClientCall) -> bytes | Status:
        call.begin(request, has_one_reply=True)
        if (failure := call.failure()) is None:
            return call.reply()
        # A new connection is made at once, where the old one would back off.
        if is_lost(failure) and self._connection is call.connection:
            self._connection = None
        return failure

    def _check(self, call: ClientCall) -> None:
        if (failure := call.failure()) is not None:
            raise self._error(failure)

    def _current(self) -> GrpcConnection | None:
        known = self._connection
        # gRPC would go on reconnecting with the files that the channel was made from.
        is_good = known and known.pid == os.getpid() and known.tls is self.credentials.tls
        return known if is_good else None

    def _connect(self) -> GrpcConnection:
        if (connection := self._current()) is None:
            connection = self._connection = self._open()
            if self._is_closed:
                self._connection = None
        return connection

    def _open(self) -> GrpcConnection:
        check_private(self.address)
        target, tls = self.address.target, self.credentials.tls_to_connect()
        if tls is not None and isinstance(self.address, TcpAddress):
            return GrpcConnection(grpc.secure_channel(target, tls.for_grpc(), _OPTIONS), tls)
        return GrpcConnection(grpc.insecure_channel(target, _OPTIONS), tls)

    def _error(self, failure: Status) -> Error:
        if self._is_closed and is_lost(failure):
            return Unavailable(_CLOSED)
        tls = self.credentials.tls
        if not isinstance(self.address, TcpAddress):
            advice = ""
        elif tls is None:
            advice = "If it uses TLS, give tls_ca. "
        elif tls.identity is None:
            advice = "Does it use TLS, and does it need tls_client_cert? "
        else:
            advice = "Does it use TLS, and did its tls_client_ca sign this certificate? "
        return from_status(failure, self.address, advice)
