"""Chooses a request's node, gets it a ticket there, and then chooses its engine."""

import contextlib
import functools
import hashlib
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple, TypeVar

import kvtier
from kvtier.core.errors import OverPlan
from kvtier.core.salts import RESPONSES_PREFIX
from kvtier.gateway.backends import Backends, Engine, Node
from kvtier.gateway.errors import Refusal
from kvtier.gateway.sessions import Session

log = logging.getLogger(__name__)

_T = TypeVar("_T")
OnWait = Callable[[int, float], Awaitable[None]]

_LOCATE_SECONDS = 0.5
# A session leaves its usual engine of a node once that has so much more than the least busy one.
_BUSIER_SHARE = 1.25
# Without a fleet, it leaves its usual node only to wait so much less. No other node can load its
# KV, so a move computes the prompt anew just when the engines are busiest.
_STAY_SECONDS = 5.0
# A tenant that is over its rate is not asked about for so long. Its plan may change meanwhile.
_REFUSED_SECONDS = 1.0


class Wish(NamedTuple):
    model: str
    session: Session
    tokens: int
    output_tokens: int
    has_media: bool
    locations: list[kvtier.Location]


class Place(NamedTuple):
    node: Node
    ticket: kvtier.AsyncTicket | None
    """None where the node's daemon has not admitted the request."""
    permit: kvtier.AsyncTicket | None = None
    """Another daemon's then, which holds the tenant to its plan."""


def in_order_for(key: str, items: Iterable[_T], name: Callable[[_T], str]) -> list[_T]:
    """All gateways agree on it, and an item that goes away moves only its own keys."""
    return sorted(items, key=lambda it: hashlib.sha256(ascii((key, name(it))).encode()).digest())


def no_engine(model: str) -> Refusal:
    return Refusal(503, "no_engine", f"no engine of {model!r} is up", retry_after=5)


@functools.cache
def _warn_once(advice: str) -> None:
    log.warning("the fleet names none of the backends, so sessions are spread by hash; %s", advice)


class Router:
    def __init__(self, backends: Backends, patience_seconds: float) -> None:
        self._backends = backends
        self._patience_seconds = patience_seconds
        self._over_rate: dict[str | None, tuple[float, kvtier.Overloaded]] = {}
        """By tenant: until when its last refusal stands."""

    def check_rate(self, tenant: str | None) -> None:
        """Refuses before a body has cost the gateway a parse, or an engine a count."""
        until, error = self._over_rate.get(tenant, (0.0, None))
        if error and time.monotonic() < until:
            raise Refusal.of(error)

    async def permit(self, tenant: str | None) -> kvtier.AsyncTicket | None:
        """A ticket that counts against the tenant's plan and takes no slot, if a daemon is up."""
        for daemon in in_order_for(
            tenant or "", self._backends.daemons.values(), lambda it: it.name
        ):
            try:
                if daemon.is_up:
                    async with daemon.alarm.listening():
                        # No caller can name that session, so none passes a gate as its next turn.
                        return await daemon.own_cache.admit(
                            RESPONSES_PREFIX, 0, tenant=tenant, returning=True
                        )
            except kvtier.Overloaded as error:
                self._check_plan(tenant, error)
                raise
            except kvtier.Unavailable as error:
                daemon.failed(error)
            except TimeoutError:
                continue
        return None

    async def locate(self, model: str, session: Session) -> list[kvtier.Location]:
        """Empty where there is no choice, or no answer in time."""
        nodes = self._by_hash(model, session)
        asked = next((node.daemon for node in nodes if node.daemon.is_up), None)
        if asked is not None and sum(bool(node.live_engines) for node in nodes) > 1:
            with contextlib.suppress(kvtier.Error):
                return await asked.client.locate(
                    session.id, tenant=session.tenant, timeout=_LOCATE_SECONDS
                )
        return []

    async def admit(self, wish: Wish, on_wait: OnWait, *, was_admitted: bool) -> Place:
        """One that `was_admitted`, and has lost its engine, may queue but is not refused."""
        end, refusal = time.monotonic() + self._patience_seconds, None
        nodes, tenant = self._ranked(wish), wish.session.tenant
        for node in nodes:
            if not (node.daemon.is_up and node.live_engines):
                continue
            if node.waiters.total and (spare := _spare(nodes, node.running_per_engine)):
                return Place(spare, None, None if was_admitted else await self.permit(tenant))
            try:
                return Place(node, await self._ticket(node, wish, on_wait, end, was_admitted))
            except kvtier.Overloaded as error:
                if not was_admitted:
                    self._check_plan(tenant, error)
                refusal = refusal or error
            except kvtier.Unavailable as error:
                node.daemon.failed(error)
            except TimeoutError:
                log.debug("a waiter leaves the node at %s, which has failed", node.daemon.name)
        if refusal and not was_admitted:
            raise refusal
        # The engines work without their cache, so an outage of it is none of the service.
        if live := [node for node in nodes if node.live_engines]:
            node = min(live, key=lambda node: node.running_per_engine)
            return Place(node, None, None if was_admitted else await self.permit(tenant))
        raise no_engine(wish.model)

    def engine(self, place: Place, model: str, session: Session) -> Engine | None:
        """A fallback model's is on the node of the ticket, if that has one."""
        nodes = self._backends.nodes.get(model, ())
        here = [
            it for node in nodes if node.daemon is place.node.daemon for it in node.live_engines
        ]
        engines = here or [engine for node in nodes for engine in node.live_engines]
        most = _BUSIER_SHARE * min((engine.running for engine in engines), default=0) + 1
        in_order = in_order_for(session.id, engines, lambda engine: engine.url)
        return next((engine for engine in in_order if engine.running <= most), None)

    def _check_plan(self, tenant: str | None, error: kvtier.Overloaded) -> None:
        """Raises it if it is the tenant's own doing, or each node would allow as much again."""
        if isinstance(error, OverPlan):
            if error.is_rate:
                until = time.monotonic() + min(error.retry_after, _REFUSED_SECONDS)
                # A copy, since the traceback would keep the request's body.
                self._over_rate[tenant] = until, kvtier.Overloaded(str(error), error.retry_after)
            raise error

    async def _ticket(
        self, node: Node, wish: Wish, on_wait: OnWait, end: float, was_admitted: bool
    ) -> kvtier.AsyncTicket:
        async def waiting(place: int, seconds: float) -> None:
            node.note_wait(waiting, seconds)
            await on_wait(place, seconds)

        try:
            async with node.alarm.listening(), node.daemon.alarm.listening():
                return await node.cache.admit(
                    wish.session.id,
                    wish.tokens,
                    output_tokens=wish.output_tokens,
                    images=wish.has_media,
                    tenant=wish.session.tenant,
                    returning=was_admitted or wish.session.is_returning,
                    on_wait=waiting,
                    timeout=max(0.0, end - time.monotonic()),
                )
        finally:
            node.note_wait(waiting, None)

    def _by_hash(self, model: str, session: Session) -> list[Node]:
        return in_order_for(session.id, self._backends.nodes[model], lambda it: it.daemon.name)

    def _ranked(self, wish: Wish) -> list[Node]:
        """By how soon each should have let the request in, and restored its session."""
        nodes, found = self._by_hash(wish.model, wish.session), wish.locations
        places: dict[str | None, tuple[float, int]] = {
            one.address: (one.seconds, at) for at, one in enumerate(found)
        }
        if found and not any(node.daemon.address in places for node in nodes):
            _warn_once(f"set each backend's daemon to one of {sorted(map(str, places))}")
        # A node that a fleet leaves out is draining. A daemon without a fleet names itself alone.
        if not any(node.daemon.address in places for node in nodes) and len(found) < 2:
            places[nodes[0].daemon.address] = 0.0, 0
        unnamed = math.inf if len(found) > 1 else max(places.values())[0] + _STAY_SECONDS

        def soonest(node: Node) -> tuple[float, int]:
            seconds, at = places.get(node.daemon.address, (unnamed, len(found)))
            return seconds + node.wait_seconds, at

        return sorted(nodes, key=soonest)


def _spare(nodes: list[Node], running_per_engine: float) -> Node | None:
    """A node without its daemon takes what would queue, until it is as busy as a full one."""
    orphans = (node for node in nodes if node.live_engines and not node.daemon.is_up)
    return next((node for node in orphans if node.running_per_engine < running_per_engine), None)
