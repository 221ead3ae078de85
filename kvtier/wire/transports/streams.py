"""The worker's end of the gRPC streams, which pass wherever gRPC does."""

from collections.abc import Iterator, Sequence

from kvtier.core.chunks import Slot
from kvtier.core.errors import Unavailable
from kvtier.memory.views.view import View
from kvtier.wire.deadline import Deadline
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.transports.staging import staged
from kvtier.wire.v1 import transfer_pb2 as pb
from kvtier.wire.v1.cache_pb2 import LeaseId

MESSAGE_BYTES = 2**20
_LENGTH_DELIMITED = 2


def _data_prefix(kind: type[pb.ReadResponse | pb.WriteRequest], size_bytes: int) -> bytes:
    prefix = [kind.DATA_FIELD_NUMBER << 3 | _LENGTH_DELIMITED]
    while size_bytes >= 0x80:
        prefix.append(size_bytes & 0x7F | 0x80)
        size_bytes >>= 7
    return bytes([*prefix, size_bytes])


def encode_data(kind: type[pb.ReadResponse | pb.WriteRequest], parts: list[memoryview]) -> bytes:
    """A message that holds only `data`, in one copy where protobuf would make four."""
    return b"".join([_data_prefix(kind, sum(map(len, parts))), *parts])


def _decode_data(message: bytes) -> memoryview:
    prefix = _data_prefix(pb.ReadResponse, MESSAGE_BYTES)
    if len(message) == len(prefix) + MESSAGE_BYTES and message.startswith(prefix):
        return memoryview(message)[len(prefix) :]
    return memoryview(pb.ReadResponse.FromString(message).data)


def receive(
    channel: Channel, lease: LeaseId, view: View, slots: Sequence[Slot], deadline: Deadline
) -> None:
    request = pb.ReadRequest(lease=lease, starts=[slot.start for slot in slots])
    channel.download(request, lambda messages: _scatter(messages, view, slots), deadline)


def _scatter(messages: Iterator[bytes], view: View, slots: Sequence[Slot]) -> None:
    rest = memoryview(b"")
    for buffer in staged(view, slots):
        room = buffer.data
        while room:
            if not rest:
                if (message := next(messages, None)) is None:
                    raise Unavailable("the daemon sent fewer bytes than the slots hold")
                rest = _decode_data(message)
            size = min(len(room), len(rest))
            room[:size] = rest[:size]
            room, rest = room[size:], rest[size:]
        buffer.scatter()
    if rest or next(messages, None) is not None:
        raise Unavailable("the daemon sent more bytes than the slots hold")


def send(
    channel: Channel, lease: LeaseId, view: View, slots: Sequence[Slot], deadline: Deadline
) -> None:
    def messages() -> Iterator[bytes]:
        yield pb.WriteRequest(lease=lease, starts=[s.start for s in slots]).SerializeToString()
        for buffer in staged(view, slots):
            buffer.gather()
            for at in range(0, len(buffer.data), MESSAGE_BYTES):
                yield encode_data(pb.WriteRequest, [buffer.data[at : at + MESSAGE_BYTES]])

    channel.upload(pb.WriteRequest, messages(), pb.WriteResponse, deadline)
