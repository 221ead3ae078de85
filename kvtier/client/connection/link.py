"""A client's way to its daemon: one channel, and a transport that is replaced when it dies."""

import itertools
import os
import threading
import time
import weakref
from functools import partial

from kvtier.client.admission.keepalive import TicketKeepAlive
from kvtier.client.connection.gpu_pools import GpuPoolMapper
from kvtier.client.connection.lease import ClientLease as ClientLease
from kvtier.client.connection.misses import FilterLink
from kvtier.client.connection.prompts import KnownPrompts
from kvtier.client.connection.save_queue import SaveQueue
from kvtier.client.connection.transports import Transports
from kvtier.client.outcomes.reporter import OutcomeReporter
from kvtier.core.errors import Unavailable
from kvtier.threads.primitives import shielded, start_thread
from kvtier.wire.deadline import Deadline
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.status import too_late
from kvtier.wire.transports.connector import Choice, Connector

_DISCONNECT_SECONDS = 1.0
# How long the calls of other threads may outlast a close. Python's exit would wait for them.
_GRACE_SECONDS = 2.0
_POLL_SECONDS = 0.02


class DaemonLink:
    def __init__(self, channel: Channel, transport: Choice, timeout_seconds: float) -> None:
        self.channel = channel
        self.filter = FilterLink(channel, is_wanted=transport != "streams")
        self._connector = Connector(channel, transport)
        self._timeout_seconds = timeout_seconds
        self._numbers = itertools.count(1)
        self._is_closed = False
        self._reset()
        _links.add(self)

    def _reset(self) -> None:
        """Also in a forked child, where the parent's threads are gone and their locks are stuck."""
        self.prompts = KnownPrompts()
        self.save_queue = SaveQueue()
        self.keepalive = TicketKeepAlive(self.channel)
        self.outcomes = OutcomeReporter(self.channel)
        self._gpus = GpuPoolMapper(self.channel)
        self._connecting = threading.Lock()
        self._transports = Transports()
        if hasattr(self, "_finalizer"):
            self._finalizer.detach()
        self._finalizer: weakref.finalize = weakref.finalize(self, self._transports.retire)  # type: ignore[type-arg]

    def deadline(self, timeout: float | None) -> Deadline:
        return Deadline.after(self._timeout_seconds if timeout is None else timeout)

    def lease(self, deadline: Deadline) -> ClientLease:
        connect = partial(self.connect, deadline)
        return ClientLease(next(self._numbers), self.channel, self._transports, connect, self._gpus)

    def connect(self, deadline: Deadline) -> None:
        if self._is_closed:
            raise Unavailable("this kvtier client is closed")
        if not self._transports.is_connected:
            shielded(partial(self._connect, deadline), "kvtier-connect")

    def reconnect(self) -> None:
        """Have the next lease use a new connection."""
        self._transports.retire()

    def _connect(self, deadline: Deadline) -> None:
        if not self._connecting.acquire(timeout=deadline.left_seconds):
            raise too_late(self.channel.address)
        try:
            if not self._transports.is_connected:
                self._transports.retire()
                self._transports.install(self._connector.open(deadline))
        finally:
            self._connecting.release()

    def close(self, deadline: Deadline | None) -> None:
        unfinished = self.save_queue.close(deadline)
        close_deadline = (
            deadline.within(_DISCONNECT_SECONDS)
            if deadline
            else Deadline.after(_DISCONNECT_SECONDS)
        )
        shielded(partial(self._disconnect, close_deadline), "kvtier-close")
        if unfinished:
            raise Unavailable(f"closed with {unfinished} saves that did not finish in time")

    def _disconnect(self, close_deadline: Deadline) -> None:
        self.outcomes.close(close_deadline.within(_DISCONNECT_SECONDS / 2))
        self.keepalive.close(close_deadline)
        self._is_closed = True
        self.filter.close()
        self._transports.close()
        self._connector.wait_closed(close_deadline)
        self.channel.close()
        if self._is_busy:
            start_thread(
                threading.Thread(target=self._cancel_late, name="kvtier-cancel", daemon=True)
            )

    @property
    def _is_busy(self) -> bool:
        return self.channel.is_busy or self._transports.is_busy

    def _cancel_late(self) -> None:
        grace = Deadline.after(_GRACE_SECONDS)
        while self._is_busy and grace.left_seconds:
            time.sleep(_POLL_SECONDS)
        self.channel.cancel()
        self._connector.cancel()


_links: weakref.WeakSet[DaemonLink] = weakref.WeakSet()


def _after_fork() -> None:
    for link in list(_links):
        link._reset()


os.register_at_fork(after_in_child=_after_fork)
