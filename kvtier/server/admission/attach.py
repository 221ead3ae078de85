"""Puts admission, tenants and the ladder into the daemon."""

import asyncio
import contextlib
import logging
import signal
import time
from functools import partial

from kvtier.core.errors import Error
from kvtier.eventloop.periodic import REST_SECONDS, every, pause_seconds
from kvtier.policy.admission.admission import Admission
from kvtier.policy.admission.claim import Claim
from kvtier.policy.admission.rules import Rank, Rung
from kvtier.server.admission.admission_service import REJOIN_SECONDS, AdmissionService
from kvtier.server.admission.capacity_service import CapacityService
from kvtier.server.admission.holders import Holders
from kvtier.server.admission.metrics import AdmissionCollector, queue_seconds
from kvtier.server.admission.state import StateFile
from kvtier.server.admission.tenants import Tenants
from kvtier.server.parts import Parts

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_STALL_SECONDS = 0.5


async def attach(parts: Parts) -> None:
    holders, state = Holders(parts.settings.ticket_timeout), StateFile(parts.settings.data_dir)
    admission = Admission(parts.settings.rules, _Listener(holders, parts), time.time)
    admission.gate = state.state.gate
    if admission.gate != "auto":
        log.warning("the gate is still set to %s; see kvtier-admin gate", admission.gate)
    for name in state.state.models:
        admission.expect_workers(name, float("inf"), time.monotonic())
    tenants = Tenants(admission, parts.store)
    service = AdmissionService(admission, holders, parts.store)
    capacity = CapacityService(parts, admission, holders, tenants, state)
    parts.services |= {"Admission": service, "Capacity": capacity}
    parts.security.on_revoked.append(service.dismiss_revoked)
    parts.metrics.register(AdmissionCollector(admission))
    hung_up = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hung_up.set)
    parts.jobs += [
        partial(_tick, admission, service, state.state.models),
        partial(every, _TICK_SECONDS, tenants.tend, tenants.is_busy),
        partial(every, REST_SECONDS, partial(state.keep, admission)),
        partial(_reload_on, hung_up, capacity),
    ]


class _Listener:
    def __init__(self, holders: Holders, parts: Parts) -> None:
        self._holders = holders
        self._waits = queue_seconds(parts.metrics)

    def changed(self, claim: Claim) -> None:
        self._holders.changed(claim)

    def waited(self, rank: Rank, seconds: float) -> None:
        self._waits[rank].observe(seconds)

    def stepped(self, model: str, rung: Rung, is_on: bool, load: float) -> None:
        level, word = (logging.WARNING, "on") if is_on else (logging.INFO, "off")
        log.log(
            level, "ladder step %s is %s for %r, at a load of %.2f", rung.label, word, model, load
        )


async def _tick(admission: Admission, service: AdmissionService, expected: list[str]) -> None:
    now = time.monotonic()
    for name in expected:
        admission.expect_workers(name, now + REJOIN_SECONDS, now)
    while True:
        due_at = time.monotonic()
        if admission.is_at_rest:
            due_at += pause_seconds(REST_SECONDS, due_at)
            service.has_arrival.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(due_at):
                    await service.has_arrival.wait()
        else:
            due_at += _TICK_SECONDS
            await asyncio.sleep(_TICK_SECONDS)
        before, now = now, time.monotonic()
        service.dismiss_the_silent(now, now - before if now - due_at > _STALL_SECONDS else 0.0)
        admission.tick(now)


async def _reload_on(hung_up: asyncio.Event, capacity: CapacityService) -> None:
    while True:
        await hung_up.wait()
        hung_up.clear()
        try:
            await capacity.read_again()
        except Error as error:
            log.error("%s", error)
