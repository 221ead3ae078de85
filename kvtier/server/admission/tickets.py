"""The clients that have tickets or offer capacity, and what each has yet to hear."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from kvtier.core.errors import Overloaded, Unavailable
from kvtier.policy.admission.claim import Claim, ClaimState
from kvtier.server.auth.tokens import Caller
from kvtier.wire.v1 import capacity_pb2 as pb

_MAX_HOLDERS_PER_TENANT = 4096
_MAX_TICKETS_PER_TENANT = 2**16


@dataclass(eq=False)
class TicketHolder:
    caller: Caller
    id: int
    expires_at: float
    tickets: dict[int, "IssuedTicket"] = field(default_factory=dict)
    offers: set[str] = field(default_factory=set)
    updated: set[int] = field(default_factory=set)
    has_updates: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(eq=False, slots=True)
class IssuedTicket:
    holder: TicketHolder
    number: int
    claim: Claim
    version: int

    def message(self) -> pb.Ticket:
        claim = self.claim
        held = pb.Ticket.GROWING if claim.more_tokens else pb.Ticket.HELD
        states = {
            ClaimState.WAITING: pb.Ticket.WAITING,
            ClaimState.HELD: held,
            ClaimState.OVER: pb.Ticket.OVER,
        }
        return pb.Ticket(
            number=self.number,
            version=self.version,
            state=states[claim.state],
            tokens=claim.tokens,
            priority_class=claim.rank.label,
            place=claim.place,
            wait_seconds=claim.wait_seconds,
            should_yield=claim.asked_at is not None,
            refusal=claim.refusal.message if claim.refusal else "",
            retry_after_seconds=claim.refusal.retry_after if claim.refusal else 0.0,
            model=claim.request.model,
            **claim.advice._asdict(),
        )


class TicketRegistry:
    def __init__(self, timeout_seconds: float) -> None:
        self.timeout_seconds = timeout_seconds
        self._holders: dict[tuple[Caller, int], TicketHolder] = {}
        self._tickets: dict[Claim, IssuedTicket] = {}
        self._holder_counts: Counter[str] = Counter()
        self._ticket_counts: Counter[str] = Counter()

    def heard_from(self, caller: Caller, holder_id: int, now: float) -> TicketHolder:
        """Ids are per caller, so nobody can touch another's tickets."""
        if caller.is_revoked:
            raise Unavailable("the caller's rights have changed, so this call has ended")
        holder = self._holders.get((caller, holder_id))
        if holder is None:
            if self._holder_counts[caller.tenant] >= _MAX_HOLDERS_PER_TENANT:
                raise Overloaded(f"{_MAX_HOLDERS_PER_TENANT} of this tenant's clients have tickets")
            self._holder_counts[caller.tenant] += 1
            holder = self._holders[caller, holder_id] = TicketHolder(caller, holder_id, now)
        # A client that has gone over to a new token keeps its tickets when the old one ends.
        holder.caller = caller
        holder.expires_at = now + self.timeout_seconds
        return holder

    def add(
        self, holder: TicketHolder, number: int, version: int, make: Callable[[], Claim]
    ) -> IssuedTicket:
        if self._ticket_counts[holder.caller.tenant] >= _MAX_TICKETS_PER_TENANT:
            raise Overloaded(f"this tenant has {_MAX_TICKETS_PER_TENANT} tickets; release some")
        claim = make()
        self._ticket_counts[holder.caller.tenant] += 1
        holder.tickets[number] = self._tickets[claim] = IssuedTicket(holder, number, claim, version)
        return holder.tickets[number]

    def remove(self, ticket: IssuedTicket) -> None:
        self._ticket_counts[ticket.holder.caller.tenant] -= 1
        del ticket.holder.tickets[ticket.number], self._tickets[ticket.claim]
        ticket.holder.updated.discard(ticket.number)

    def forget(self, holder: TicketHolder) -> None:
        self._holder_counts[holder.caller.tenant] -= 1
        del self._holders[holder.caller, holder.id]
        holder.has_updates.set()

    def changed(self, claim: Claim) -> None:
        if (ticket := self._tickets.get(claim)) is not None:
            ticket.version += 1
            ticket.holder.updated.add(ticket.number)
            ticket.holder.has_updates.set()

    def revoked(self) -> list[TicketHolder]:
        return [holder for holder in self._holders.values() if holder.caller.is_revoked]

    def silent(self, now: float, stalled_seconds: float) -> list[TicketHolder]:
        """Time in which the daemon itself stood still is not held against anyone."""
        for holder in self._holders.values() if stalled_seconds else ():
            holder.expires_at += stalled_seconds
        return [holder for holder in self._holders.values() if holder.expires_at < now]
