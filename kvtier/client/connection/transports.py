"""A client's current transport, and old ones that a lease still copies through."""

import threading

from kvtier.wire.transports.base import Transport


class Transports:
    """Each method finishes what an interrupted call of it began."""

    def __init__(self) -> None:
        self.current: Transport | None = None
        self._by_lease: dict[int, Transport] = {}
        self._lock = threading.RLock()
        self._is_closed = False

    @property
    def is_connected(self) -> bool:
        return (current := self.current) is not None and current.alive

    @property
    def is_busy(self) -> bool:
        return bool(self._by_lease)

    def install(self, transport: Transport) -> None:
        with self._lock:
            self.retire()
            self.current = transport
            if self._is_closed:
                self.retire()

    def enter(self, lease: int) -> Transport | None:
        with self._lock:
            if self.current is not None:
                self._by_lease[lease] = self.current
            return self.current

    def leave(self, lease: int, *, has_ended: bool = False) -> None:
        """Release the lease, if it has entered and the daemon has not ended it."""
        if (transport := self._by_lease.get(lease)) is None:
            return
        if not has_ended:
            transport.release(lease)
        with self._lock:
            if transport is not self.current and self._leases_of(transport) == [lease]:
                transport.close()
            self._by_lease.pop(lease, None)

    def retire(self) -> None:
        with self._lock:
            # Closing it under a copy would let the daemon give those pages to someone else.
            if self.current is not None and not self._leases_of(self.current):
                self.current.close()
            self.current = None

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self.retire()

    def _leases_of(self, transport: Transport) -> list[int]:
        return [lease for lease, used in self._by_lease.items() if used is transport]
