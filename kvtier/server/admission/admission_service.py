"""The Admission service: checks what a client sent, and hands it to the policy."""

import asyncio
import contextlib
import logging
import math
import time

from kvtier.core.errors import (
    Damaged,
    Error,
    InvalidArgument,
    Overloaded,
    OverPlan,
    PermissionDenied,
)
from kvtier.core.limits import MAX_TOKENS, check_count, check_name, check_number
from kvtier.history import HistorySync
from kvtier.history.sync import Need
from kvtier.policy.admission.admission import Admission
from kvtier.policy.admission.capacity import WorkerCapacity
from kvtier.policy.admission.claim import Advice, Claim, ClaimState, SlotRequest
from kvtier.policy.admission.rules import Rank
from kvtier.server.admission.tickets import IssuedTicket, TicketHolder, TicketRegistry
from kvtier.server.auth.access import Access
from kvtier.server.auth.tokens import Role
from kvtier.server.rpc.guard import Call
from kvtier.wire.status import Stale
from kvtier.wire.v1 import capacity_pb2 as pb

log = logging.getLogger(__name__)

REJOIN_SECONDS = 2.0
"""What a restarted daemon gives its clients to come back. Each calls at least that often."""

# Short, because a client's fork waits for its calls in flight.
_FOLLOW_SECONDS = 0.5
# A Follow that is cut off most likely means a dead process. A live one calls again within this.
_CUT_OFF_SECONDS = 1.5
_MAX_OFFERED_MODELS = 1024
_MAX_TICKET_BYTES = 16 * 2**10
_RANKS = {rank.label: rank for rank in Rank}


class AdmissionService:
    def __init__(
        self, admission: Admission, registry: TicketRegistry, sync: HistorySync, access: Access
    ) -> None:
        self._admission = admission
        self._registry = registry
        self._sync = sync
        self.has_arrival = asyncio.Event()
        access.on_revoked.append(self._remove_revoked)

    async def admit(self, request: pb.AdmitRequest, call: Call) -> pb.Ticket:
        wanted, last = _slot_request(request, call), request.rejoin
        check_count("the ticket's number", request.number, 1)
        check_number("patience_seconds", request.patience_seconds)
        was_held = last.state in (pb.Ticket.HELD, pb.Ticket.GROWING)
        is_known = was_held or request.is_returning
        wanted = wanted._replace(is_returning=is_known or await self._exists(wanted, call))
        now = time.monotonic()
        holder = self._registry.heard_from(call.caller, request.holder, now)
        if (ticket := holder.tickets.get(request.number)) is not None:
            return ticket.message()
        self.has_arrival.set()
        version = check_count("the ticket's version", last.version) + 1

        def claim() -> Claim:
            if request.HasField("rejoin"):
                return self._admission.rejoin(*_as_admitted(wanted, last), was_held, now)
            return self._admission.arrive(wanted, request.patience_seconds, now)

        try:
            return self._registry.add(holder, request.number, version, claim).message()
        except OverPlan as error:
            if request.HasField("rejoin"):
                raise
            # A status would not tell it from a lack of room.
            return pb.Ticket(
                number=request.number,
                version=version,
                state=pb.Ticket.OVER,
                refusal=str(error),
                retry_after_seconds=error.retry_after,
                plan_limit=pb.Ticket.RATE if error.is_rate else pb.Ticket.CONCURRENCY,
            )

    async def change_ticket(self, request: pb.ChangeTicketRequest, call: Call) -> pb.Ticket:
        now, admission = time.monotonic(), self._admission
        holder = self._registry.heard_from(call.caller, request.holder, now)
        if (ticket := holder.tickets.get(request.number)) is None:
            raise Stale("the daemon does not know this ticket")
        match request.WhichOneof("change"):
            case "release":
                self._end(ticket, now, is_done=True)
            case "stop_waiting":
                admission.stop_waiting(ticket.claim, now)
            case "give_way":
                admission.give_way(ticket.claim, now)
            case "grow_to":
                tokens = check_count("the tokens in all", request.grow_to, 0, 2 * MAX_TOKENS)
                admission.grow(ticket.claim, tokens, now)
            case _:
                raise InvalidArgument("the request names no change")
        ticket.version += 1
        return ticket.message()

    async def follow(self, request: pb.FollowRequest, call: Call) -> pb.FollowResponse:
        if len(request.numbers) != len(request.versions):
            raise InvalidArgument("numbers and versions must be of one length")
        now = time.monotonic()
        holder = self._registry.heard_from(call.caller, request.holder, now)
        if request.is_closing:
            self._remove(holder, now)
            return pb.FollowResponse()
        known = dict(zip(request.numbers, request.versions, strict=True))
        for number in holder.tickets.keys() - known.keys():
            if number < request.next_number:
                self._end(holder.tickets[number], now, is_done=False)
        holder.updated = {n for n, it in holder.tickets.items() if it.version > known.get(n, 0)}
        lost = [number for number in known.keys() - holder.tickets.keys() if known[number]]
        if request.may_wait and not (holder.updated or lost):
            await self._wait_for_updates(holder, call)
        tickets = [holder.tickets[number].message() for number in holder.updated]
        rest_seconds = min(self._registry.timeout_seconds / 4, REJOIN_SECONDS)
        return pb.FollowResponse(
            tickets=tickets, lost=lost, offers=holder.offers, rest_seconds=rest_seconds
        )

    async def offer_capacity(
        self, request: pb.OfferCapacityRequest, call: Call
    ) -> pb.OfferCapacityResponse:
        if call.caller.role < Role.TRUSTED:
            raise PermissionDenied(
                "it takes the trusted role to report capacity, which all tenants share"
            )
        name, models = check_name("the model's name", request.model), self._admission.models
        offer = WorkerCapacity(
            request.slots if request.HasField("slots") else math.inf,
            request.tokens if request.HasField("tokens") else math.inf,
            check_number("token_bytes", request.token_bytes, high=2.0**40),
            check_count("block_tokens", request.block_tokens or 1, 1, 2**16),
            check_number("state_bytes", request.state_bytes, high=2.0**53),
        )
        if name not in models and sum(m.is_limited for m in models.values()) >= _MAX_OFFERED_MODELS:
            raise Overloaded(f"capacity has been reported for {_MAX_OFFERED_MODELS} models")
        now = time.monotonic()
        holder = self._registry.heard_from(call.caller, request.holder, now)
        holder.offers.add(name)
        self._admission.offer(name, holder, offer if offer.slots and offer.tokens else None, now)
        return pb.OfferCapacityResponse()

    def expire_silent(self, now: float, stalled_seconds: float) -> None:
        for holder in self._registry.silent(now, stalled_seconds):
            if holder.tickets or holder.offers:
                log.info(
                    "a client of tenant %r went silent; ending its %d tickets and %d offers",
                    holder.caller.tenant,
                    len(holder.tickets),
                    len(holder.offers),
                )
            self._remove(holder, now)

    def _remove_revoked(self) -> None:
        for holder in self._registry.revoked():
            self._remove(holder, time.monotonic())

    async def _wait_for_updates(self, holder: TicketHolder, call: Call) -> None:
        holder.has_updates.clear()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(call.deadline.within(_FOLLOW_SECONDS).at):
                    await holder.has_updates.wait()
        except asyncio.CancelledError:
            holder.expires_at = min(holder.expires_at, time.monotonic() + _CUT_OFF_SECONDS)
            raise

    async def _exists(self, wanted: SlotRequest, call: Call) -> bool:
        """Workers that can't name a tenant save under their own, so the caller's counts too."""
        sync = self._sync
        if self._admission.recent.has(wanted.tenant, wanted.session, time.monotonic()):
            return True
        for tenant in dict.fromkeys((wanted.tenant, call.tenant)):
            try:
                # Only the gate's verdict is worth a wait for S3.
                if self._admission.is_gate_closed(wanted.model):
                    find = sync.session(tenant, wanted.session, Need.IF_ANY, call.deadline)
                else:
                    find = sync.sessions.load(tenant, wanted.session)
                if (await find).history.version:
                    return True
            except (Damaged, Error):
                return True
        return False

    def _end(self, ticket: IssuedTicket, now: float, *, is_done: bool) -> None:
        self._registry.remove(ticket)
        self._admission.release(ticket.claim, now, is_done=is_done)

    def _remove(self, holder: TicketHolder, now: float) -> None:
        # Its capacity and its waiters go first, so that its slots pass to neither.
        for name in holder.offers:
            self._admission.offer(name, holder, None, now)
        for ticket in sorted(
            holder.tickets.values(), key=lambda it: it.claim.state is ClaimState.HELD
        ):
            self._end(ticket, now, is_done=False)
        self._registry.forget(holder)


def _slot_request(request: pb.AdmitRequest, call: Call) -> SlotRequest:
    if request.priority_class and request.priority_class not in _RANKS:
        raise InvalidArgument(
            f"priority_class {request.priority_class[:64]!r} is not one of {', '.join(_RANKS)}"
        )
    return SlotRequest(
        call.tenant_for(request.tenant),
        check_name("session id", request.session),
        check_name("the model's name", request.model),
        check_count("tokens", request.tokens, 0, MAX_TOKENS),
        check_count("output_tokens", request.output_tokens, 0, MAX_TOKENS),
        _RANKS.get(request.priority_class),
        request.has_images,
        token_bytes=check_number("token_bytes", request.token_bytes, high=2.0**40),
        state_bytes=check_number("state_bytes", request.state_bytes, high=2.0**53),
    )


def _as_admitted(wanted: SlotRequest, last: pb.Ticket) -> tuple[SlotRequest, Advice]:
    check_count("the bytes of the ticket", last.ByteSize(), 0, _MAX_TICKET_BYTES)
    advice = Advice(
        last.step,
        last.max_output_tokens or None,
        last.max_context_tokens or None,
        tuple(last.features_off),
    )
    tokens = check_count("the ticket's tokens", last.tokens, 0, 4 * MAX_TOKENS)
    output = min(wanted.output_tokens, last.max_output_tokens or tokens, tokens)
    model = check_name("the ticket's model", last.model)
    return wanted._replace(model=model, tokens=tokens - output, output_tokens=output), advice
