"""Keeps blocking sockets open between requests."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TypeVar

from kvtier.threads.interrupts import finishing
from kvtier.threads.primitives import Condition
from kvtier.wire.deadline import Deadline
from kvtier.wire.sockets.blocking import BlockingSocket

Result = TypeVar("Result")


@dataclass(eq=False)
class _Checkout:
    owner: Hashable
    socket: BlockingSocket | None = None


class SocketPool:
    """Safe across threads and interrupts."""

    def __init__(self, max_busy: int, max_idle_per_destination: int) -> None:
        self._max_busy, self._max_idle = max_busy, max_idle_per_destination
        self._changed = Condition()
        self._busy: set[_Checkout] = set()
        self._idle: defaultdict[Hashable, list[tuple[BlockingSocket, float]]] = defaultdict(list)
        """Each with the time of its last use, oldest first."""
        self._is_closed = False

    @property
    def is_busy(self) -> bool:
        return bool(self._busy)

    def run(
        self,
        destination: Hashable,
        connect: Callable[[], BlockingSocket],
        work: Callable[[BlockingSocket], Result],
        deadline: Deadline,
        owner: Hashable = None,
    ) -> Result:
        """Do the work on an idle socket or a new one, which is closed if the work raises.

        The deadline bounds the wait for a turn. `owner` is a name for `cancel`.
        """
        checkout = _Checkout(owner)

        def use() -> Result:
            with self._changed:
                if not self._changed.wait_for(self._has_room, deadline.left_seconds):
                    raise TimeoutError(f"other copies kept all {self._max_busy} sockets busy")
                self._busy.add(checkout)
                self._take_idle(destination, checkout)
            connected = checkout.socket = checkout.socket or connect()
            if self._is_closed:
                raise ConnectionAbortedError("this end is closing")
            result = work(connected)
            entry = connected, time.monotonic()
            with self._changed:
                if not self._is_closed and len(self._idle[destination]) < self._max_idle:
                    checkout.socket = None
                    self._idle[destination].append(entry)
            return result

        def check_in() -> None:
            with self._changed:
                if checkout.socket is not None:
                    checkout.socket.close()
                self._busy.discard(checkout)
                self._changed.notify_all()

        return finishing(use, check_in)

    def _has_room(self) -> bool:
        return len(self._busy) < self._max_busy

    def _take_idle(self, destination: Hashable, checkout: _Checkout) -> None:
        while checkout.socket is None and (idle := self._idle.get(destination)):
            checkout.socket, _ = idle.pop()
            if checkout.socket.is_closed:
                checkout.socket.close()
                checkout.socket = None

    def cancel(self, owner: Hashable = None) -> None:
        """Have the work that is under way fail: this owner's, or all."""
        with self._changed:
            for checkout in self._busy:
                if checkout.socket is not None and owner in (None, checkout.owner):
                    checkout.socket.shut_down()

    def close_idle(self, idle_seconds: float) -> None:
        cutoff = time.monotonic() - idle_seconds
        with self._changed:
            for destination, idle in list(self._idle.items()):
                while idle and idle[0][1] <= cutoff:
                    idle[0][0].close()
                    del idle[0]
                if not idle:
                    del self._idle[destination]

    def close(self) -> None:
        """Work that is under way fails, and so does any that comes later."""
        with self._changed:
            self._is_closed = True
            self.cancel()
            self.close_idle(0.0)
