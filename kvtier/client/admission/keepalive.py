"""Keeps a client's tickets and reported capacity alive at the daemon, and fetches changes.

One thread does that for all of them, and only while there are any. After a restart of the daemon,
or a pause of this process, it puts back what the daemon has lost.
"""

import atexit
import contextlib
import logging
import os
import secrets
import threading
import weakref
from collections.abc import Callable
from functools import partial

from kvtier.core.errors import (
    Error,
    InvalidArgument,
    Overloaded,
    OverPlan,
    PermissionDenied,
    Unavailable,
)
from kvtier.threads.interrupts import holding
from kvtier.threads.primitives import Event, start_thread
from kvtier.wire.deadline import Deadline
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.status import Stale, too_late
from kvtier.wire.v1 import capacity_pb2 as pb

log = logging.getLogger(__name__)

_CALL_SECONDS = 5.0
_PAUSE_SECONDS = 0.5
_CLOSE_SECONDS = 1.0
_CLOSED = "this kvtier client is closed"


class TicketRecord:
    """The client's record of one ticket."""

    def __init__(self, request: pb.AdmitRequest) -> None:
        self.request = request
        self.known = pb.Ticket()
        """The latest that the daemon has said. It is replaced, and never changed."""
        self.ended: Error | None = None
        """What any further use raises."""
        self.callbacks: set[Callable[[], None]] = set()
        self.call_lock = threading.RLock()
        """Held for a call, so that a release never overtakes the call that makes the ticket."""
        self._lock = threading.RLock()

    def learn(self, ticket: pb.Ticket) -> None:
        with self._lock:
            if ticket.version > self.known.version:
                self.known = ticket
        self._wake()

    def end(self, error: Error) -> None:
        self.ended = self.ended or error
        self._wake()

    def _wake(self) -> None:
        for callback in self.callbacks.copy():
            callback()


class TicketKeepAlive:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._pid = os.getpid()
        self._holder = secrets.randbits(64)
        self._lock = threading.RLock()
        self._records: dict[int, TicketRecord] = {}
        self._next_number = 1
        self._offers: dict[str, pb.OfferCapacityRequest] = {}
        self._unsent: set[str] = set()
        self._offering = threading.RLock()
        self._thread: threading.Thread | None = None
        self._wake = Event()
        self._is_closed = False

    def open(self, record: TicketRecord) -> None:
        with self._lock:
            self._ensure_thread()
            record.request.holder, record.request.number = self._holder, self._next_number
            self._next_number += 1
            self._records[record.request.number] = record
            if len(self._records) == 1:
                self._wake.set()

    def enter(self, record: TicketRecord, deadline: Deadline) -> None:
        def enter() -> None:
            if record.ended:
                return
            ticket = self._channel.call(record.request, pb.Ticket, deadline)
            if ticket.plan_limit:
                is_rate = ticket.plan_limit == pb.Ticket.RATE
                raise OverPlan(ticket.refusal, ticket.retry_after_seconds, is_rate)
            record.learn(ticket)

        self._holding(record.call_lock, deadline, enter)

    def change(
        self, record: TicketRecord, change: pb.ChangeTicketRequest, deadline: Deadline
    ) -> None:
        if self._pid != os.getpid():
            raise InvalidArgument("a ticket belongs to the process that was admitted")
        change.holder, change.number = self._holder, record.request.number
        self._holding(record.call_lock, deadline, partial(self._change, record, change, deadline))

    def _change(
        self, record: TicketRecord, change: pb.ChangeTicketRequest, deadline: Deadline
    ) -> None:
        if record.ended:
            raise record.ended
        try:
            record.learn(self._channel.call(change, pb.Ticket, deadline))
        except Stale:
            self._rejoin(record, deadline)
            if record.ended:
                raise record.ended from None
            record.learn(self._channel.call(change, pb.Ticket, deadline))

    def release(self, record: TicketRecord) -> None:
        """Never fails: what the next Follow does not list is released too."""
        number = record.request.number
        if self._pid != os.getpid() or number not in self._records:
            return
        record.end(InvalidArgument("this ticket has been released"))
        request = pb.ChangeTicketRequest(holder=self._holder, number=number, release=True)
        deadline = Deadline.after(_CLOSE_SECONDS)

        def tell() -> None:
            if record.known.version:
                self._channel.call(request, pb.Ticket, deadline)

        with contextlib.suppress(Error):
            self._holding(record.call_lock, deadline, tell)
        self.forget(record)

    def forget(self, record: TicketRecord) -> None:
        """Leave the release to the next Follow. It takes no lock, so a finalizer may call it."""
        self._records.pop(record.request.number, None)

    def offer(self, change: pb.OfferCapacityRequest, deadline: Deadline) -> None:
        """If the daemon does not answer, the offer is made when it does."""
        with self._lock:
            self._ensure_thread()
            before = self._offers.get(change.model)
            offer = self._offers[change.model] = pb.OfferCapacityRequest(holder=self._holder)
            for part in filter(None, (before, change)):
                offer.MergeFrom(part)
            self._unsent.add(change.model)
        try:
            self._send_offer(change.model, deadline)
        except Error as error:
            if isinstance(error, Unavailable):
                self._wake.set()
            elif before is None:
                with self._lock:
                    self._offers.pop(change.model, None)
            raise

    def close(self, deadline: Deadline) -> None:
        if self._pid != os.getpid():
            return
        with self._lock:
            was_closed, self._is_closed, thread = self._is_closed, True, self._thread
            records, self._records = self._records, {}
        if was_closed or thread is None:
            return
        for record in records.copy().values():
            record.end(Unavailable(_CLOSED))
        self._wake.set()
        with contextlib.suppress(Error):
            closing = pb.FollowRequest(holder=self._holder, is_closing=True)
            self._channel.call(closing, pb.FollowResponse, deadline)
        thread.join(deadline.left_seconds)

    def _ensure_thread(self) -> None:
        """The caller holds the lock."""
        if self._is_closed:
            raise Unavailable(_CLOSED)
        if self._thread is None:
            thread = threading.Thread(target=self._run, name="kvtier-tickets", daemon=True)
            _running.add(self)
            if not start_thread(thread):
                raise Unavailable("this process can start no thread to keep its tickets")
            self._thread = thread

    def _run(self) -> None:
        with self._lock:
            if self._thread is not threading.current_thread():  # Its start was interrupted.
                return
        while not self._is_closed:
            self._wake.clear()
            had_tickets, pause_seconds = bool(self._records), _PAUSE_SECONDS
            try:
                pause_seconds = max(self._follow(), _PAUSE_SECONDS)
                if had_tickets:
                    continue
            except Error as error:
                log.debug("tickets and capacity were not renewed: %s", error)
            is_woken = self._wake.wait(pause_seconds if self._offers else _PAUSE_SECONDS)
            with self._lock:
                if not (is_woken or had_tickets or self._records or self._offers):
                    self._thread = None
                    return

    def _follow(self) -> float:
        """Returns how long the next may wait, if there are no tickets."""
        with self._lock:
            records = self._records.copy()
            request = pb.FollowRequest(
                holder=self._holder,
                numbers=records,
                versions=[record.known.version for record in records.values()],
                next_number=self._next_number,
                may_wait=bool(records),
            )
        updates = self._channel.call(request, pb.FollowResponse, Deadline.after(_CALL_SECONDS))
        for ticket in updates.tickets:
            if record := self._records.get(ticket.number):
                record.learn(ticket)
        with self._lock:
            self._unsent |= self._offers.keys() - set(updates.offers)
            models, lost = (
                list(self._unsent),
                list(filter(None, map(self._records.get, updates.lost))),
            )
        for model in models:
            try:
                self._send_offer(model, Deadline.after(_CALL_SECONDS))
            except PermissionDenied as error:
                log.warning("the capacity of %r is withdrawn: %s", model, error)
                with self._lock:
                    self._offers.pop(model, None)
                    self._unsent.discard(model)
        # Those at work come first, or the waiters would be given their slots.
        for record in sorted(lost, key=lambda record: record.known.state == pb.Ticket.WAITING):
            self._rejoin(record, Deadline.after(_CALL_SECONDS))
        return updates.rest_seconds

    def _send_offer(self, model: str, deadline: Deadline) -> None:
        def send() -> None:
            offer = self._offers.get(model)
            if offer is not None and not self._is_closed:
                self._channel.call(offer, pb.OfferCapacityResponse, deadline)
            with self._lock:
                if self._offers.get(model) is offer:
                    self._unsent.discard(model)

        # In turn, so that the latest offer is also the last to arrive.
        self._holding(self._offering, deadline, send)

    def _rejoin(self, record: TicketRecord, deadline: Deadline) -> None:
        def rejoin() -> None:
            if not record.ended and record.known.state != pb.Ticket.OVER:
                record.request.rejoin.CopyFrom(record.known)
                try:
                    record.learn(self._channel.call(record.request, pb.Ticket, deadline))
                    return
                except Unavailable:
                    raise
                except Error as error:
                    record.end(error)
            record.end(Overloaded(record.known.refusal, record.known.retry_after_seconds))
            self.forget(record)

        self._holding(record.call_lock, deadline, rejoin)

    def _holding(self, lock: threading.RLock, deadline: Deadline, work: Callable[[], None]) -> None:
        holding(lock, deadline.left_seconds, work, too_late(self._channel.address))


_running: weakref.WeakSet[TicketKeepAlive] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """Gives the slots back at once, and leaves no thread inside gRPC as the interpreter ends."""
    for keepalive in list(_running):
        keepalive.close(Deadline.after(_CLOSE_SECONDS))
