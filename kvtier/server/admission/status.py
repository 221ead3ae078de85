"""Admission as an operator sees it."""

import math
from collections import Counter

from kvtier.policy.admission.admission import Admission
from kvtier.policy.admission.capacity import Capacity
from kvtier.policy.admission.rules import Rank
from kvtier.wire.v1 import capacity_pb2 as pb


def capacity_status(admission: Admission) -> pb.CapacityStatus:
    models = [_model(admission, name) for name in sorted(admission.models)]
    return pb.CapacityStatus(
        gate=admission.gate,
        is_open=admission.gate != "closed" and all(model.is_open for model in models),
        step=max((model.step for model in models), default=0),
        models=models,
        refused=admission.refused,
        routed=admission.routed,
    )


def _model(admission: Admission, name: str) -> pb.ModelCapacity:
    model = admission.models[name]
    scheduler, ladder = model.scheduler, model.ladder
    capacity = Capacity.of(model.offers.values()) if model.is_limited else Capacity()
    has_only_state = model.state_bytes and not model.token_bytes
    waiting = Counter(claim.rank for claim in scheduler.by_age)
    return pb.ModelCapacity(
        model=name,
        workers=len(model.offers),
        workers_needed=model.workers_needed,
        held_slots=len(scheduler.holders),
        capacity_slots=_limit(capacity.slots, 1),
        held_bytes=min(model.held_bytes, 2**63),
        capacity_bytes=_limit(capacity.slots, model.state_bytes)
        if has_only_state
        else _limit(capacity.tokens, model.token_bytes),
        waiting={rank.label: waiting[rank] for rank in Rank},
        load=model.load,
        step=ladder.step,
        steps_on=[kind.label for kind in sorted(ladder.on)],
        is_open=not admission.is_gate_closed(name),
        steps_up=ladder.ups,
        steps_down=ladder.downs,
        requests_per_second=model.demand.per_second,
        service_seconds=scheduler.service.mean_seconds if scheduler.service.count else None,
        turns_per_session=model.demand.turns,
    )


def _limit(count: float, size: float) -> int | None:
    return None if count == math.inf else min(round(count * size), 2**63)
