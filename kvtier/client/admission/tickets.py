"""A slot that a request holds, with the advice that came with it."""

import contextlib
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, Self

from kvtier.client.admission.keepalive import TicketRecord
from kvtier.client.connection.link import DaemonLink
from kvtier.core.errors import Error, InvalidArgument, Overloaded
from kvtier.core.limits import MAX_TOKENS, check_count
from kvtier.threads.interrupts import undoing
from kvtier.threads.primitives import Event
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1 import capacity_pb2 as pb

OnWait = Callable[[int, float], object]

# `timeout` bounds the wait in the queue, and may be 0. A call to the daemon gets at least this,
# and never more than the client's own time-out.
_LEAST_CALL_SECONDS = 1.0


class CallStep(NamedTuple):
    """Blocks on the daemon."""

    run: Callable[[], None]
    deadline: Deadline
    """The caller's. The call itself may take a little longer."""


class NotifyStep(NamedTuple):
    """May give something to await."""

    notify: Callable[[], object]


class WaitStep(NamedTuple):
    """Until there is a later version, or the deadline."""

    version: int
    deadline: Deadline


Steps = Iterator[CallStep | NotifyStep | WaitStep]


class BaseTicket:
    """What a ticket says and does. The steps are carried out by a thread, or by asyncio."""

    def __init__(self, link: DaemonLink, request: pb.AdmitRequest, on_wait: OnWait | None) -> None:
        _check_callback(on_wait)
        self._link = link
        self._keepalive = link.keepalive
        self._record = TicketRecord(request)
        self._waited_seconds = 0.0

    @property
    def model(self) -> str:
        """The name of the model to use: the cache's own, or a fallback."""
        return self._record.known.model

    @property
    def tokens(self) -> int:
        """How many are reserved, for the prompt and the output together."""
        return self._record.known.tokens

    @property
    def priority_class(self) -> str:
        """The class that it was admitted as."""
        return self._record.known.priority_class

    @property
    def step(self) -> int:
        """The ladder's highest step that was on when the request came, or 0."""
        return self._record.known.step

    @property
    def max_output_tokens(self) -> int | None:
        """Generate no more tokens than this."""
        return self._record.known.max_output_tokens or None

    @property
    def max_context_tokens(self) -> int | None:
        """Cut the prompt to this many tokens."""
        return self._record.known.max_context_tokens or None

    @property
    def features_off(self) -> frozenset[str]:
        """The features that the ladder has turned off."""
        return frozenset(self._record.known.features_off)

    @property
    def waited_seconds(self) -> float:
        """How long it was in the queue."""
        return self._waited_seconds

    @property
    def should_yield(self) -> bool:
        """Whether a higher class needs the slot, or it was lost. Reading it makes no call."""
        known = self._record.known
        is_held = known.state in (pb.Ticket.HELD, pb.Ticket.GROWING) and not self._record.ended
        return known.should_yield or not is_held

    def __repr__(self) -> str:
        session = self._record.request.session
        return f"<{type(self).__name__} of {session!r}: {self.tokens} tokens of {self.model!r}>"

    def _entering(self, on_wait: OnWait | None, deadline: Deadline) -> Steps:
        self._record.request.patience_seconds = deadline.left_seconds
        self._keepalive.open(self._record)
        yield CallStep(
            lambda: self._keepalive.enter(self._record, self._for_a_call(deadline)), deadline
        )
        yield from self._queueing(on_wait, deadline)

    def _giving_way(self, on_wait: OnWait | None, deadline: Deadline) -> Steps:
        _check_callback(on_wait)
        yield self._change(pb.ChangeTicketRequest(give_way=True), deadline)
        yield from self._queueing(on_wait, deadline)

    def _queueing(self, on_wait: OnWait | None, deadline: Deadline) -> Steps:
        began_at = time.monotonic()
        while (known := self._known()).state == pb.Ticket.WAITING:
            if not deadline.left_seconds:
                yield self._change(pb.ChangeTicketRequest(stop_waiting=True), deadline)
                continue
            if on_wait is not None:
                yield NotifyStep(partial(on_wait, known.place, known.wait_seconds))
            yield WaitStep(known.version, deadline)
        self._waited_seconds += time.monotonic() - began_at
        if known.state == pb.Ticket.OVER:
            raise Overloaded(known.refusal, known.retry_after_seconds)

    def _growing(self, tokens: int, deadline: Deadline) -> Steps:
        total = self.tokens + check_count("tokens", tokens, 0, MAX_TOKENS)
        # More than once only if the daemon restarts meanwhile.
        while self._known().tokens < total:
            yield self._change(pb.ChangeTicketRequest(grow_to=total), deadline)
            while (known := self._known()).state == pb.Ticket.GROWING:
                if deadline.left_seconds:
                    yield WaitStep(known.version, deadline)
                else:
                    yield self._change(pb.ChangeTicketRequest(stop_waiting=True), deadline)
            if known.tokens < total and (known.refusal or known.state != pb.Ticket.HELD):
                reason = known.refusal or "the ticket has lost its slot; call give_way"
                raise Overloaded(reason, known.retry_after_seconds or known.wait_seconds)

    def _stop_growing(self) -> None:
        """After an interruption, or the daemon would go on holding others back for it."""
        if self._record.known.state == pb.Ticket.GROWING:
            with contextlib.suppress(Error):
                self._change(pb.ChangeTicketRequest(stop_waiting=True), Deadline.after(0)).run()

    def _known(self) -> pb.Ticket:
        if self._record.ended:
            raise self._record.ended
        return self._record.known

    def _has_changed(self, step: WaitStep) -> bool:
        return self._record.known.version > step.version or self._record.ended is not None

    def _for_a_call(self, deadline: Deadline) -> Deadline:
        return self._link.deadline(None).within(max(deadline.left_seconds, _LEAST_CALL_SECONDS))

    def _change(self, change: pb.ChangeTicketRequest, deadline: Deadline) -> CallStep:
        return CallStep(
            lambda: self._keepalive.change(self._record, change, self._for_a_call(deadline)),
            deadline,
        )


class Ticket(BaseTicket):
    """Made by `Cache.admit`. The slot is held until `release`, or the end of a `with`.

    The reservation assumes that the ladder's advice, such as `model` and `max_output_tokens`, is
    followed. A ticket that is never released holds until its client closes. If its process dies,
    the slot comes back in about 2 seconds. A holder that stalls for `ticket_timeout` loses the
    slot; if that is taken when it wakes, it is queued, and `should_yield` is true.

    Tickets stay usable while the daemon is down. After a restart, clients put their capacity,
    tickets and places back, and nobody new gets in for 2 seconds.
    """

    @classmethod
    def _admit(
        cls,
        link: DaemonLink,
        request: pb.AdmitRequest,
        on_wait: OnWait | None,
        timeout: float | None,
    ) -> Self:
        deadline = link.deadline(timeout)
        ticket = cls(link, request, on_wait)
        ticket._follow(ticket._entering(on_wait, deadline), ticket.release)
        return ticket

    def grow(self, tokens: int, *, timeout: float | None = None) -> None:
        """Reserve this many more tokens. After `Overloaded`, the ticket holds what it did."""
        self._follow(self._growing(tokens, self._link.deadline(timeout)), self._stop_growing)

    def give_way(self, *, on_wait: OnWait | None = None, timeout: float | None = None) -> None:
        """Free the slot, and wait to have it again. Save first, and restore afterwards.

        After an error, the ticket is released.
        """
        self._follow(self._giving_way(on_wait, self._link.deadline(timeout)), self.release)

    def release(self) -> None:
        """Never fails, and is harmless if repeated."""
        undoing(
            partial(self._keepalive.release, self._record),
            partial(self._keepalive.forget, self._record),
        )

    def __enter__(self) -> Self:
        try:
            self._known()
            # For an interrupt that comes before the first line of `__exit__`.
            weakref.finalize(self, self._keepalive.forget, self._record).atexit = False
        except BaseException:
            self.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        undoing(self.release, self.release)

    def _follow(self, steps: Steps, undo: Callable[[], None]) -> None:
        changed = Event()

        def follow() -> None:
            self._record.callbacks.add(changed.set)
            for step in steps:
                if isinstance(step, CallStep):
                    step.run()
                elif isinstance(step, NotifyStep):
                    step.notify()
                else:
                    while not self._has_changed(step) and changed.wait(step.deadline.left_seconds):
                        changed.clear()
            self._record.callbacks.discard(changed.set)

        def give_up() -> None:
            self._record.callbacks.discard(changed.set)
            undo()

        undoing(follow, give_up)


def _check_callback(on_wait: object) -> None:
    if on_wait is not None and not callable(on_wait):
        raise InvalidArgument("on_wait must be a function of (place, seconds)")
