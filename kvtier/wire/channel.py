"""The caller's end of gRPC: typed calls that reconnect, and raise kvtier's errors."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from kvtier.core.errors import Error, Unavailable
from kvtier.core.limits import MAX_MESSAGE_BYTES
from kvtier.wire.address import Address, TcpAddress, check_private
from kvtier.wire.credentials import NO_CREDENTIALS, Credentials
from kvtier.wire.deadline import Deadline
from kvtier.wire.forks import no_fork
from kvtier.wire.status import from_status, is_lost
from kvtier.wire.v1 import (
    admin_pb2,
    cache_pb2,
    capacity_pb2,
    cluster_pb2,
    pages_pb2,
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
        capacity_pb2,
        cluster_pb2,
        watch_pb2,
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
_CLOSE_SECONDS = 1.0
# Each method has a request type of its own, so a request says where it goes.
_PATHS = {
    method.input_type.full_name: f"/{service.full_name}/{method.name}"
    for service in SERVICES
    for method in service.methods
}
# What a child inherited belongs to the parent: it is kept, so that nothing closes it.
_inherited: list[object] = []


class _Link:
    """One gRPC channel. It closes when the last call that uses it lets go of it."""

    def __init__(self, address: Address, credentials: Credentials) -> None:
        check_private(address)
        self.pid = os.getpid()
        self.tls = credentials.tls_to_connect()
        if self.tls is not None and isinstance(address, TcpAddress):
            self.channel = grpc.secure_channel(address.target, self.tls.for_grpc(), _OPTIONS)
        else:
            self.channel = grpc.insecure_channel(address.target, _OPTIONS)
        self.methods: dict[str, Any] = {
            name: self.channel.unary_unary(path) for name, path in _PATHS.items()
        }

    def __del__(self) -> None:
        if hasattr(self, "methods"):
            if self.pid == os.getpid():
                self.channel.close()
            else:
                _inherited.append((self.channel, self.methods))


class Channel:
    """Safe across threads and fork."""

    def __init__(self, address: Address, credentials: Credentials = NO_CREDENTIALS) -> None:
        self.address = address
        self.credentials = credentials
        self._link: _Link | None = None
        self._closed = False

    @property
    def _metadata(self) -> tuple[tuple[str, str], ...] | None:
        return self.credentials.metadata

    def call(self, request: Message, response: type[Response], deadline: Deadline) -> Response:
        """Make the call that takes this type of request. Every call may be sent twice."""
        data = request.SerializeToString()
        with no_fork.within(deadline):
            while True:
                link, is_new = self._current()
                try:
                    method = link.methods[request.DESCRIPTOR.full_name]
                    reply = method(data, timeout=deadline.left_seconds, metadata=self._metadata)
                    return response.FromString(reply)
                except grpc.RpcError as failure:
                    lost, error = is_lost(failure), self._error(failure)
                # A new channel connects at once, where the old one would back off.
                if lost and self._link is link:
                    self._link = None
                del link, method
                if is_new or not lost:
                    raise error

    @contextlib.contextmanager
    def download(self, request: Message, deadline: Deadline) -> Iterator[Iterator[bytes]]:
        """A call that streams its responses, serialized. Make no other call inside it."""
        with self._streaming(deadline) as channel:
            method: Any = channel.unary_stream(_PATHS[request.DESCRIPTOR.full_name])
            replies = method(
                request.SerializeToString(), timeout=deadline.left_seconds, metadata=self._metadata
            )
            try:
                yield replies
            finally:
                replies.cancel()

    def upload(
        self,
        kind: type[Message],
        requests: Iterator[bytes],
        response: type[Response],
        deadline: Deadline,
    ) -> Response:
        """A call that streams its requests, which are of this kind and serialized."""
        with self._streaming(deadline) as channel:
            method: Any = channel.stream_unary(_PATHS[kind.DESCRIPTOR.full_name])
            return response.FromString(
                method(requests, timeout=deadline.left_seconds, metadata=self._metadata)
            )

    @contextlib.contextmanager
    def _streaming(self, deadline: Deadline) -> Iterator[grpc.Channel]:
        with no_fork.within(deadline):
            link, _ = self._current()
            try:
                yield link.channel
            except grpc.RpcError as failure:
                raise self._error(failure) from None
            finally:
                del link

    def _current(self) -> tuple[_Link, bool]:
        """The link, and whether it is new."""
        if self._closed:
            raise Unavailable("this kvtier client is closed")
        link = self._link
        # gRPC would go on reconnecting with the files that the channel was made from.
        if link is not None and link.pid == os.getpid() and link.tls is self.credentials.tls:
            return link, False
        link = self._link = _Link(self.address, self.credentials)
        return link, True

    def _error(self, failure: grpc.RpcError) -> Error:
        tls = self.credentials.tls
        if not isinstance(self.address, TcpAddress):
            advice = ""
        elif tls is None:
            advice = "If it uses TLS, give tls_ca. "
        elif tls.certificate is None:
            advice = "Does it use TLS, and does it need tls_client_cert? "
        else:
            advice = "Does it use TLS, and did its tls_client_ca sign this certificate? "
        return from_status(failure, self.address, advice)

    def close(self) -> None:
        self._closed = True
        # Behind a fork that is stuck, the link is left to the garbage collector.
        with contextlib.suppress(Unavailable), no_fork.within(Deadline.after(_CLOSE_SECONDS)):
            self._link = None
