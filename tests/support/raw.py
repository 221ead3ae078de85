"""A worker that follows transfer.proto and frames.py step by step, and can leave steps out."""

import contextlib
import itertools
import socket

import grpc
import numpy as np

from kvtier.wire.address import parse_address
from kvtier.wire.deadline import Deadline
from kvtier.wire.messages import encode_spec
from kvtier.wire.rpc import call_frames
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.security.credentials import find_credentials
from kvtier.wire.transports import bulk_frames
from kvtier.wire.transports.local_frames import memory_socket
from kvtier.wire.v1 import cache_pb2 as pb
from kvtier.wire.v1 import transfer_pb2
from tests.support.kv import CHUNK, kv_for


def chunks_of(tokens, spec):
    """The bytes that the proto describes."""
    kv = kv_for(tokens, spec)
    return b"".join(
        tensor[:, start : start + CHUNK].tobytes()
        for start in range(0, len(tokens), CHUNK)
        for pair in kv
        for tensor in pair
    )


def size_of(window):
    return sum(sum(slot.runs[1::2]) for slot in window.slots)


def starts_of(window):
    return [slot.start for slot in window.slots]


def read_exactly(connected, size_bytes):
    """Fewer bytes only if the daemon closes the socket."""
    data = bytearray()
    with contextlib.suppress(ConnectionResetError):
        while len(data) < size_bytes and (part := connected.recv(size_bytes - len(data))):
            data += part
    return bytes(data)


def open_call_socket(address):
    connected = socket.socket(socket.AF_UNIX)
    connected.settimeout(30)
    connected.connect(str(memory_socket(parse_address(address))))
    connected.sendall(call_frames.HELLO.pack(call_frames.MAGIC, b""))
    assert connected.recv(1) == call_frames.OK
    return connected


def call_frame(name, request, kv=b"", room_bytes=0):
    path, message = f"/kvtier.v1.{name}".encode(), request.SerializeToString()
    head = call_frames.CALL.pack(len(message), len(kv), room_bytes, 30_000, len(path))
    return head + path + message + kv


def read_answer(connected):
    """Its code, message and KV."""
    head = read_exactly(connected, call_frames.ANSWER.size)
    message_bytes, kv_bytes, code, _ = call_frames.ANSWER.unpack(head)
    return code, read_exactly(connected, message_bytes), read_exactly(connected, kv_bytes)


class RawWorker(contextlib.ExitStack):
    def __init__(self, address, spec, token="", **tls):
        super().__init__()
        self.channel = Channel(parse_address(address), find_credentials(token, **tls))
        self.callback(self.channel.close)
        self.binding = pb.Binding(spec=encode_spec(spec))
        self.grant = self.call(transfer_pb2.ConnectRequest(), transfer_pb2.ConnectResponse)
        self._numbers = itertools.count(1)

    def call(self, request, response):
        return self.channel.call(request, response, Deadline.after(30))

    def new_lease(self):
        return pb.LeaseId(connection=self.grant.connection, number=next(self._numbers))

    def begin_save(self, session, tokens, lease=None):
        lease = lease or self.new_lease()
        request = pb.SaveRequest(
            binding=self.binding,
            session=session,
            prompt=pb.Prompt(ids=np.array(tokens, "<u4").tobytes()),
            kv_tokens=len(tokens),
            lease=lease,
        )
        return lease, self.call(request, pb.SaveResponse).window

    def begin_restore(self, session, lease=None, tokens=None):
        lease = lease or self.new_lease()
        request = pb.RestoreRequest(binding=self.binding, session=session, limit=2**24, lease=lease)
        if tokens is not None:
            request.prompt.ids = np.array(tokens, "<u4").tobytes()
        return lease, self.call(request, pb.RestoreResponse).window

    def advance(self, lease, window):
        return self.call(pb.AdvanceRequest(lease=lease, window=window.number), pb.Window)

    def release(self, lease):
        self.call(pb.ReleaseRequest(lease=lease), pb.ReleaseResponse)

    def disconnect(self, connection=None):
        request = transfer_pb2.DisconnectRequest(connection=connection or self.grant.connection)
        self.call(request, transfer_pb2.DisconnectResponse)

    def read(self, lease, starts):
        request = transfer_pb2.ReadRequest(lease=lease, starts=starts)
        messages = self.channel.download(request, list, Deadline.after(30))
        return b"".join(transfer_pb2.ReadResponse.FromString(m).data for m in messages)

    def write(self, lease, starts, data, message_bytes=50_001):
        kind = transfer_pb2.WriteRequest
        messages = [kind(lease=lease, starts=starts)]
        messages += [
            kind(data=data[at:][:message_bytes]) for at in range(0, len(data), message_bytes)
        ]
        serialized = (message.SerializeToString() for message in messages)
        self.channel.upload(kind, serialized, transfer_pb2.WriteResponse, Deadline.after(30))

    def start_read(self, lease, window):
        """Replies that arrive no faster than they are taken."""
        target, options = self.channel.address.target, [("grpc.http2.bdp_probe", 0)]
        channel = self.enter_context(grpc.insecure_channel(target, options))
        request = transfer_pb2.ReadRequest(lease=lease, starts=starts_of(window))
        method = channel.unary_stream("/kvtier.v1.Transfer/Read")
        return method(request.SerializeToString(), timeout=60)

    def dial(self):
        """A bulk socket on which nothing has been sent."""
        connected = self.enter_context(socket.socket())
        # Small, so that a worker that does not read holds the daemon up.
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        connected.settimeout(30)
        connected.connect(("127.0.0.1", self.grant.bulk_port))
        assert read_exactly(connected, len(bulk_frames.MAGIC)) == bulk_frames.MAGIC
        return connected

    def bulk(self):
        connected = self.dial()
        grant = self.grant
        connected.sendall(
            bulk_frames.HELLO.pack(bulk_frames.MAGIC, grant.connection, grant.bulk_key)
        )
        assert connected.recv(1) == bulk_frames.OK
        return connected

    def ask(self, operation, lease, window):
        """A new bulk socket, with a request for the whole window on it."""
        connected = self.bulk()
        starts, size_bytes = starts_of(window), size_of(window)
        connected.sendall(bulk_frames.encode_request(operation, lease.number, starts, size_bytes))
        return connected
