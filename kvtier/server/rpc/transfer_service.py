"""The Transfer service: connections for remote workers, and KV over gRPC streams."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable

from kvtier.core.errors import InvalidArgument
from kvtier.server.net.workers import WorkerRegistry
from kvtier.server.rpc.guard import Call
from kvtier.transfer.leases import LeaseId
from kvtier.wire.transports.streams import MESSAGE_BYTES, encode_data
from kvtier.wire.v1 import transfer_pb2 as pb

# A message is copied on the loop, which a large one would hold up.
_MAX_WRITE_BYTES = 4 * 2**20
_COUNTER = "stream_bytes"


def _take(buffers: deque[memoryview], size_bytes: int) -> list[memoryview]:
    taken = []
    while size_bytes and buffers:
        buffer = buffers.popleft()
        if len(buffer) > size_bytes:
            buffers.appendleft(buffer[size_bytes:])
        taken.append(buffer[:size_bytes])
        size_bytes -= len(taken[-1])
    return taken


class TransferService:
    def __init__(
        self, workers: WorkerRegistry, bulk_port: int, call_key: bytes, has_nixl: bool
    ) -> None:
        self._has_nixl = has_nixl
        self._workers = workers
        self._bulk_port = bulk_port
        self._call_key = call_key

    async def get_call_port(
        self, request: pb.GetCallPortRequest, call: Call
    ) -> pb.GetCallPortResponse:
        return pb.GetCallPortResponse(port=self._bulk_port, key=self._call_key)

    async def connect(self, request: pb.ConnectRequest, call: Call) -> pb.ConnectResponse:
        connection, remote = self._workers.connect_remote(call.caller)
        return pb.ConnectResponse(
            connection=connection,
            bulk_port=self._bulk_port,
            bulk_key=remote.key,
            offers_nixl=self._has_nixl and remote.is_trusted,
        )

    async def disconnect(self, request: pb.DisconnectRequest, call: Call) -> pb.DisconnectResponse:
        # A local worker may still be copying. Only its socket can say that it has stopped.
        if self._workers.remote(self._workers.own(call.caller, request.connection)):
            self._workers.disconnect(request.connection)
        return pb.DisconnectResponse()

    async def read(
        self, request: pb.ReadRequest, call: Call, send: Callable[[bytes], Awaitable[None]]
    ) -> None:
        lease = LeaseId(request.lease.connection, request.lease.number)
        copy = self._workers.begin_copy(lease, request.starts, is_write=False, counter=_COUNTER)
        async with copy:
            buffers = deque(copy.buffers)
            while parts := _take(buffers, MESSAGE_BYTES):
                await send(encode_data(pb.ReadResponse, parts))
                copy.advance(sum(map(len, parts)))
            copy.complete()

    async def write(self, requests: AsyncIterator[pb.WriteRequest], call: Call) -> pb.WriteResponse:
        request = None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._workers.timeout_seconds):
                request = await anext(requests, None)
        if request is None:
            raise InvalidArgument("Write got no message")
        lease = LeaseId(request.lease.connection, request.lease.number)
        copy = self._workers.begin_copy(lease, request.starts, is_write=True, counter=_COUNTER)
        async with copy:
            buffers = deque(copy.buffers)
            while request is not None:
                data = memoryview(request.data)
                if len(data) > _MAX_WRITE_BYTES:
                    raise InvalidArgument(f"a message may hold {_MAX_WRITE_BYTES} bytes of data")
                if len(data) > copy.left_bytes:
                    raise InvalidArgument(f"Write got more than the {copy.size_bytes} bytes due")
                copy.advance(len(data))
                for buffer in _take(buffers, len(data)):
                    buffer[:], data = data[: len(buffer)], data[len(buffer) :]
                request = await anext(requests, None)
            if copy.left_bytes:
                raise InvalidArgument(f"Write ended {copy.left_bytes} bytes short")
            copy.complete()
        return pb.WriteResponse()
