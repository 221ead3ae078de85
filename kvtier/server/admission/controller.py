"""Runs the admission policy in the daemon: its start, its clock, and what it reports."""

import asyncio
import contextlib
import logging
import time

from prometheus_client import CollectorRegistry

from kvtier.eventloop.periodic import REST_SECONDS, pause_seconds
from kvtier.policy.admission.admission import Admission
from kvtier.policy.admission.claim import Claim
from kvtier.policy.admission.rules import Rank, Rules, StepKind
from kvtier.server.admission.admission_service import REJOIN_SECONDS, AdmissionService
from kvtier.server.admission.metrics import AdmissionCollector, queue_seconds
from kvtier.server.admission.state import StateFile
from kvtier.server.admission.tickets import TicketRegistry

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1
_STALL_SECONDS = 0.5


def resume_admission(
    rules: Rules, registry: TicketRegistry, file: StateFile, metrics: CollectorRegistry
) -> Admission:
    admission = Admission(rules, _Reporter(registry, metrics), time.time)
    admission.gate = file.state.gate
    if admission.gate != "auto":
        log.warning("the gate is still set to %s; see kvtier-admin gate", admission.gate)
    for name in file.state.models:
        admission.expect_workers(name, float("inf"), time.monotonic())
    metrics.register(AdmissionCollector(admission))
    return admission


class _Reporter:
    def __init__(self, registry: TicketRegistry, metrics: CollectorRegistry) -> None:
        self._registry = registry
        self._waits = queue_seconds(metrics)

    def changed(self, claim: Claim) -> None:
        self._registry.changed(claim)

    def waited(self, rank: Rank, seconds: float) -> None:
        self._waits[rank].observe(seconds)

    def stepped(self, model: str, kind: StepKind, is_on: bool, load: float) -> None:
        level, word = (logging.WARNING, "on") if is_on else (logging.INFO, "off")
        log.log(
            level, "ladder step %s is %s for %r, at a load of %.2f", kind.label, word, model, load
        )


async def keep_ticking(
    admission: Admission, service: AdmissionService, expected: list[str]
) -> None:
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
            due_at += TICK_SECONDS
            await asyncio.sleep(TICK_SECONDS)
        before, now = now, time.monotonic()
        service.expire_silent(now, now - before if now - due_at > _STALL_SECONDS else 0.0)
        admission.tick(now)
