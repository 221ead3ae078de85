"""The worker's end of the local transport: it maps the daemon's arena and copies for itself."""

import os
import select
import socket
import threading
import time
import weakref
from collections.abc import Sequence
from functools import partial

from kvtier.core.chunks import Slot
from kvtier.core.errors import PermissionDenied, Unavailable
from kvtier.memory import copy
from kvtier.memory.arena import Arena
from kvtier.memory.gpu.pinning import pinning_failure
from kvtier.memory.gpu.pool import DevicePool
from kvtier.memory.views.view import View
from kvtier.threads.interrupts import undoing
from kvtier.threads.primitives import Event, start_thread
from kvtier.wire.address import UnixAddress, check_private
from kvtier.wire.deadline import Deadline
from kvtier.wire.forks import no_fork
from kvtier.wire.sockets.blocking import connect_unix
from kvtier.wire.transports import local_frames as frames
from kvtier.wire.transports.local_frames import memory_socket

_GONE = "the kvtier daemon went away"
_RESEND_SECONDS = 0.05


class NotTrusted(PermissionDenied):
    """The token is not one that the daemon shares its memory with."""


class LocalTransport:
    def __init__(self, address: UnixAddress, deadline: Deadline, token: str = "") -> None:
        check_private(address)
        self._stop = Event()
        self._sending = threading.RLock()
        self._unsent: list[bytes] = []
        """Releases that found the socket full."""
        self._gpu_pools: dict[str, DevicePool | None] | None = {}
        self._arena: Arena | None = None
        _open_transports.add(self)
        try:
            self._socket = connect_unix(memory_socket(address), deadline)
            greet = partial(self._greet, address, token, deadline)
            self.connection, arena = undoing(greet, self._socket.close)
        except PermissionError as error:
            raise PermissionDenied(f"this user may not open {address}: {error}") from None
        except OSError as error:
            raise Unavailable(
                f"no kvtier daemon answers at {address}; is `kvtier serve` running? ({error})"
            ) from None
        self._arena = arena
        threading.Thread(target=self._watch, name="kvtier-watch", daemon=True).start()

    def _greet(self, address: UnixAddress, token: str, deadline: Deadline) -> tuple[int, Arena]:
        self._socket.send(frames.HELLO.pack(frames.MAGIC, token.encode()), deadline)
        # The wait comes first, since a fork waits for `_attach`.
        if not self._socket.poll(select.POLLIN, deadline.left_seconds):
            raise TimeoutError("timed out")
        return no_fork.run(partial(self._attach, address))

    def _attach(self, address: UnixAddress) -> tuple[int, Arena]:
        data, fds, _, _ = socket.recv_fds(self._socket.raw, frames.GREETING.size, 1)
        if data == frames.REFUSAL:
            raise NotTrusted(f"the kvtier daemon at {address} shares no memory with this worker")
        is_known = data.startswith((frames.MAGIC, frames.GROWING_MAGIC))
        if len(data) != frames.GREETING.size or not is_known or not fds:
            for fd in fds:
                os.close(fd)
            raise Unavailable(f"the kvtier daemon at {address} did not share its memory")
        os.set_inheritable(fds[0], False)
        return frames.GREETING.unpack(data)[1], Arena.attach(fds[0])

    def _watch(self) -> None:
        """Unmap a dead daemon's memory at once, and not at this worker's next call.

        A copy that is under way holds its own reference, so the memory outlasts it.
        """
        self._socket.poll(select.POLLIN, None)
        self._stop.set()
        self._arena = self._gpu_pools = None
        with self._sending:
            self._socket.close()

    @property
    def alive(self) -> bool:
        return not self._stop.is_set()

    def _mapped(self) -> Arena:
        if (arena := self._arena) is None:
            raise Unavailable(_GONE)
        return arena

    @property
    def gpu_pools(self) -> dict[str, DevicePool | None]:
        """By UUID, for the caller to fill. None stands for a pool that can't be had."""
        if (pools := self._gpu_pools) is None:
            raise Unavailable(_GONE)
        return pools

    @property
    def pinning_failure(self) -> str | None:
        return pinning_failure(arena) if (arena := self._arena) else None

    def pools_for(
        self, view: View, slots: Sequence[Slot], gpu_slots: Sequence[Slot]
    ) -> list[tuple[copy.Pool, Sequence[Slot]]]:
        """`slots` lie in the arena, and `gpu_slots` in the pool of the view's GPU."""
        parts: list[tuple[copy.Pool, Sequence[Slot]]] = []
        if gpu_slots:
            if view.device is None or (pool := self.gpu_pools.get(view.device.uuid)) is None:
                raise Unavailable("the daemon granted pages of a GPU pool that is not mapped")
            parts.append((pool, gpu_slots))
        if slots:
            parts.append((self._mapped(), slots))
        return parts

    def send(
        self,
        lease: int,
        view: View,
        slots: Sequence[Slot],
        deadline: Deadline,
        gpu_slots: Sequence[Slot] = (),
    ) -> None:
        for pool, some in self.pools_for(view, slots, gpu_slots):
            copy.gather(view, pool, some)

    def receive(
        self,
        lease: int,
        view: View,
        slots: Sequence[Slot],
        deadline: Deadline,
        gpu_slots: Sequence[Slot] = (),
    ) -> None:
        for pool, some in self.pools_for(view, slots, gpu_slots):
            copy.scatter(view, pool, some)
        if gpu_slots:
            self.confirm_gpu_pools()

    def confirm_gpu_pools(self) -> None:
        """Call it after a read. The arena outlives its daemon, but CUDA promises no pool does."""
        with self._sending:
            # The watcher may not have run yet, so ask the socket.
            if self._socket.is_closed:
                raise Unavailable(f"{_GONE} while its GPU memory was being read")

    def release(self, lease: int, *others: int) -> None:
        message = b"".join(map(frames.RELEASE.pack, (lease, *others)))
        with self._sending:
            # A full socket means a daemon that has been stopped for hundreds of leases.
            if not self._unsent:
                if self._send(message):
                    return
                start_thread(
                    threading.Thread(target=self._resend, name="kvtier-release", daemon=True)
                )
            self._unsent.append(message)

    def _send(self, message: bytes) -> bool:
        """False if the socket is full."""
        return self._socket.try_send(message) or self._socket.is_closed

    def _resend(self) -> None:
        while True:
            with self._sending:
                while self._unsent and self._send(self._unsent[-1]):
                    self._unsent.pop()
                if not self._unsent:
                    return
            time.sleep(_RESEND_SECONDS)

    def close(self) -> None:
        self._stop.set()
        # Here and not on the watcher's thread, which Python's exit would cut short inside CUDA.
        self._gpu_pools = None
        with self._sending:
            self._socket.shut_down()

    def _abandon(self) -> None:
        """In a forked child: drop the parent's memory. The socket layer closes the socket."""
        self._stop = Event()
        self._stop.set()
        self._sending = threading.RLock()
        self._arena = self._gpu_pools = None


_open_transports: weakref.WeakSet[LocalTransport] = weakref.WeakSet()


def _abandon_all() -> None:
    for transport in list(_open_transports):
        transport._abandon()


os.register_at_fork(after_in_child=_abandon_all)
