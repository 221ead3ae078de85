"""The worker's end of a lease. Every copy of a window goes through it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self, TypeVar

from google.protobuf.message import Message

from kvtier.client.connection.gpu_pools import GpuPoolMapper
from kvtier.client.connection.transports import Transports
from kvtier.core.chunks import Slot
from kvtier.memory.gpu.device import DeviceError
from kvtier.memory.layerwise import LayerGather, LayerScatter
from kvtier.memory.numa.locality import worker_nodes
from kvtier.memory.views.view import View
from kvtier.wire.deadline import Deadline
from kvtier.wire.messages import decode_slot
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.sockets.base import IoVector
from kvtier.wire.transports.base import Transport
from kvtier.wire.transports.inline import InlineWindow, is_small
from kvtier.wire.transports.local import LocalTransport
from kvtier.wire.transports.remote import RemoteTransport
from kvtier.wire.v1 import cache_pb2 as pb
from kvtier.wire.v1.pages_pb2 import PageLease

_Transfer = TypeVar("_Transfer", LayerGather, LayerScatter)
_Answer = TypeVar("_Answer", pb.RestoreResponse, PageLease, pb.Window)


class ClientLease:
    """A number for a lease. It is released on leaving, whether or not the daemon has opened it.

    It holds nothing until it is entered or opened, so make it before the code that `close` guards.
    """

    transport: Transport

    def __init__(
        self,
        number: int,
        channel: Channel,
        transports: Transports,
        connect: Callable[[], None],
        gpus: GpuPoolMapper,
    ) -> None:
        self.number = number
        self.gpus = gpus
        self.has_ended = False
        """The daemon has said so, and needs no release."""
        self._channel = channel
        self._arrived: InlineWindow | None = None
        """The current window's KV, if it came with the answer."""
        self._transports = transports
        self._connect = connect

    def open(self) -> Self:
        transport = None
        while transport is None:
            self._connect()
            transport = self._transports.enter(self.number)
        self.transport = transport
        return self

    def close(self) -> None:
        """When no copy is under way. Any thread may, and more than once."""
        self._transports.leave(self.number, has_ended=self.has_ended)

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def id(self) -> pb.LeaseId:
        return pb.LeaseId(connection=self.transport.connection, number=self.number)

    @property
    def is_local(self) -> bool:
        """Whether this worker copies for itself, and so can do it layer by layer."""
        return isinstance(self.transport, LocalTransport)

    def gpu(self, view: View, deadline: Deadline) -> pb.Gpu | None:
        """The `gpu` of the request that opens this lease."""
        if view.device is None:
            return None
        transport, uuid = self.transport, view.device.uuid
        if isinstance(transport, LocalTransport):
            return pb.Gpu(uuid=uuid, has_pool=self.gpus.has_pool(transport, uuid, deadline))
        return pb.Gpu(uuid=uuid)

    def numa_nodes(self, view: View | None) -> list[int]:
        """Its `numa_nodes`."""
        return worker_nodes(view.device if view else None) if self.is_local else []

    @property
    def _takes_inline(self) -> bool:
        return isinstance(self.transport, RemoteTransport) and self.transport.has_bulk_sockets

    def read(
        self,
        request: Message,
        response: type[_Answer],
        deadline: Deadline,
        into: View | None = None,
    ) -> _Answer:
        """Make the call that opens or advances a restore. `receive` copies its window.

        With `into`, which must be where all of the window will go, the copy may begin here.
        """
        arrived: list[InlineWindow] = []

        def place_kv(message: bytes) -> IoVector:
            arrived.append(InlineWindow(_window_of(response.FromString(message))))
            return arrived[0].destination(into)

        answer = self._arrived = None
        if self._takes_inline:
            answer = self._channel.call_inline(request, response, deadline, place_kv=place_kv)
        if answer is None:
            answer = self._channel.call(request, response, deadline)
        elif arrived:
            self._arrived = arrived[0]
        window = _window_of(answer)
        self.has_ended = window.last and (self._arrived is not None or not window.slots)
        return answer

    def write(self, view: View, window: pb.Window, deadline: Deadline) -> pb.Window:
        """`send` all of a save's window, and `commit` it."""
        if self._takes_inline and is_small(window):
            inline = InlineWindow(window)
            with self.reporting(view, deadline):
                kv = inline.source(view)
            request = pb.AdvanceRequest(lease=self.id, window=window.number)
            if (answer := self._channel.call_inline(request, pb.Window, deadline, kv)) is not None:
                return answer
        self.send(view, window.slots, deadline)
        return self.commit(window, deadline)

    def commit(self, window: pb.Window, deadline: Deadline) -> pb.Window:
        """Store a save's window that has been sent. Returns the next."""
        request = pb.AdvanceRequest(lease=self.id, window=window.number)
        return self._channel.call(request, pb.Window, deadline)

    def send(self, view: View, slots: Iterable[pb.Slot], deadline: Deadline) -> None:
        """Copy the worker's KV into a window. After `Unavailable`, none of it counts."""
        on_host, on_gpu = _by_pool(slots)
        with self.reporting(view, deadline):
            if isinstance(self.transport, LocalTransport):
                self.transport.send(self.number, view, on_host, deadline, on_gpu)
            else:
                self.transport.send(self.number, view, on_host, deadline)

    def receive(self, view: View, slots: Sequence[pb.Slot], deadline: Deadline) -> None:
        """Copy a window into the worker's KV. After `Unavailable`, none of it counts."""
        if self._arrived is not None:
            with self.reporting(view, deadline):
                self._arrived.scatter(view, slots)
            return
        on_host, on_gpu = _by_pool(slots)
        with self.reporting(view, deadline):
            if isinstance(self.transport, LocalTransport):
                self.transport.receive(self.number, view, on_host, deadline, on_gpu)
            else:
                self.transport.receive(self.number, view, on_host, deadline)

    def layer_copies(
        self, kind: type[_Transfer], view: View, slots: Iterable[pb.Slot], into: list[_Transfer]
    ) -> None:
        """A layer-wise copy for each pool of a local lease's window, listed before it starts."""
        assert isinstance(self.transport, LocalTransport)
        for pool, some in self.transport.pools_for(view, *_by_pool(slots)):
            kind(view, pool, some, into.append)

    def confirm(self, slots: Iterable[pb.Slot]) -> None:
        """After a layer-wise read: raise `Unavailable` unless its bytes can be trusted."""
        if isinstance(self.transport, LocalTransport) and any(slot.on_gpu for slot in slots):
            self.transport.confirm_gpu_pools()

    @contextlib.contextmanager
    def reporting(self, view: View, deadline: Deadline) -> Iterator[None]:
        """Around a copy: make it known if the GPU failed it, or took it by a slower path."""
        transport = self.transport
        try:
            yield
        except DeviceError as error:
            reason = f"a GPU copy failed, so its KV counts as a miss: {error}"
            self.gpus.warn(transport.connection, "copy", reason, deadline)
            raise
        failure = transport.pinning_failure if isinstance(transport, LocalTransport) else None
        if failure and view.device is not None:
            self.gpus.report(transport.connection, "pinning", failure, deadline)


def _window_of(answer: pb.RestoreResponse | PageLease | pb.Window) -> pb.Window:
    return answer if isinstance(answer, pb.Window) else answer.window


def _by_pool(slots: Iterable[pb.Slot]) -> tuple[list[Slot], list[Slot]]:
    """Those in the arena, and those in the pool of the view's GPU."""
    on_host: list[Slot] = []
    on_gpu: list[Slot] = []
    for slot in slots:
        (on_gpu if slot.on_gpu else on_host).append(decode_slot(slot))
    return on_host, on_gpu
