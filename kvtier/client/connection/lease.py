"""The worker's end of a lease. Every copy of a window goes through it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Self, TypeVar

from kvtier.client.connection.gpu_pools import GpuPoolMapper
from kvtier.client.connection.transports import Transports
from kvtier.core.chunks import Slot
from kvtier.memory.gpu.device import DeviceError
from kvtier.memory.layerwise import LayerGather, LayerScatter
from kvtier.memory.numa.locality import worker_nodes
from kvtier.memory.views.view import View
from kvtier.wire.deadline import Deadline
from kvtier.wire.messages import decode_slot
from kvtier.wire.transports.base import Transport
from kvtier.wire.transports.local import LocalTransport
from kvtier.wire.v1 import cache_pb2 as pb

_Transfer = TypeVar("_Transfer", LayerGather, LayerScatter)


class ClientLease:
    """A number for a lease. It is released on leaving, whether or not the daemon has opened it.

    It holds nothing until it is entered or opened, so make it before the code that `close` guards.
    """

    transport: Transport

    def __init__(
        self, number: int, transports: Transports, connect: Callable[[], None], gpus: GpuPoolMapper
    ) -> None:
        self.number = number
        self.gpus = gpus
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
        self._transports.leave(self.number)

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

    def send(self, view: View, slots: Iterable[pb.Slot], deadline: Deadline) -> None:
        """Copy the worker's KV into a window. After `Unavailable`, none of it counts."""
        on_host, on_gpu = _by_pool(slots)
        with self.reporting(view, deadline):
            if isinstance(self.transport, LocalTransport):
                self.transport.send(self.number, view, on_host, deadline, on_gpu)
            else:
                self.transport.send(self.number, view, on_host, deadline)

    def receive(self, view: View, slots: Iterable[pb.Slot], deadline: Deadline) -> None:
        """Copy a window into the worker's KV. After `Unavailable`, none of it counts."""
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


def _by_pool(slots: Iterable[pb.Slot]) -> tuple[list[Slot], list[Slot]]:
    """Those in the arena, and those in the pool of the view's GPU."""
    on_host: list[Slot] = []
    on_gpu: list[Slot] = []
    for slot in slots:
        (on_gpu if slot.on_gpu else on_host).append(decode_slot(slot))
    return on_host, on_gpu
