"""What `kvtier-admin plan --live` reads from a daemon."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import typer

from kvtier.cli.calls import QUICK_SECONDS, SLOW_SECONDS, call
from kvtier.core.errors import InvalidArgument, SessionNotFound
from kvtier.core.units import format_duration
from kvtier.planning.models.architecture import Architecture
from kvtier.planning.planner.output.summary import number
from kvtier.planning.planner.recorded import SessionRecord, from_sessions
from kvtier.planning.planner.workload import Workload
from kvtier.server.monitoring.split import Split
from kvtier.wire.v1 import admin_pb2 as pb
from kvtier.wire.v1.capacity_pb2 import CapacityStatus, GetCapacityRequest

_RECENT_SECONDS = 86400
_CANDIDATES = 100
_PROBES = 5


class Measured(NamedTuple):
    workload: Workload
    ranks: int
    prefill: tuple[int, float] | None
    """A prompt's tokens and an idle worker's seconds, if workers have reported timings."""


class _Probed(NamedTuple):
    """What one session shows. The bytes are those of all ranks."""

    ranks: int
    token_bytes: float
    snapshot_bytes: float
    prefill: tuple[int, float] | None


def measure(
    context: typer.Context,
    served_name: str | None,
    model: Architecture,
    output: int | None,
    new_tokens: int,
) -> Measured:
    by_model: dict[str, list[tuple[SessionRecord, str]]] = {}
    for session in _sessions(context):
        record = SessionRecord(session.tokens, session.version, session.created_at, session.used_at)
        # A session whose KV is gone, or was never saved, names no model.
        for name in session.models or [session.tokenizer]:
            by_model.setdefault(name, []).append((record, session.id))
    name = _choose(list(by_model), served_name, model.name)
    sessions = sorted(by_model[name], key=lambda pair: -pair[0].last_at)
    since = sessions[0][0].last_at - _RECENT_SECONDS
    records = [record for record, _ in sessions if record.last_at >= since]
    workload = from_sessions(f"the daemon's sessions of {name}", records, output, new_tokens)
    workload = _with_admission(context, name, workload)
    ranks, prefill, notes = 1, None, _hit_note(context)
    # A recent session still has its KV, and one of a usual length has a telling prefill.
    usual = workload.session_at(90)
    probes = sorted(sessions[:_CANDIDATES], key=lambda pair: abs(pair[0].tokens - usual))
    for _, session_id in probes[:_PROBES]:
        if probed := _probe(context, session_id, name):
            ranks, prefill = probed.ranks, probed.prefill
            workload = replace(workload, warnings=tuple(_differences(probed, model)))
            break
    return Measured(replace(workload, notes=workload.notes + notes), ranks, prefill)


def _differences(probed: _Probed, model: Architecture) -> Iterator[str]:
    expected = model.token_bytes(probed.ranks)
    if abs(probed.token_bytes - expected) > 0.02 * expected:
        yield (
            f"The daemon stores {probed.token_bytes:,.0f} bytes a token, but this model has "
            f"{expected:,}. Check --model and --dtype."
        )
    # vLLM pads a state to whole blocks, whose size depends on its attention kernel.
    expected = model.snapshot_bytes(probed.ranks)
    if abs(probed.snapshot_bytes - expected) > 0.15 * expected:
        yield (
            f"The daemon stores {probed.snapshot_bytes:,.0f} bytes a snapshot, but this model has "
            f"{expected:,} in vLLM. Check --model and --state-dtype."
        )


def _sessions(context: typer.Context) -> Iterator[pb.SessionSummary]:
    request = pb.ListSessionsRequest(tenant=context.obj.tenant, page_size=10_000)
    while True:
        page = call(context, request, pb.ListSessionsResponse, SLOW_SECONDS)
        yield from (session for session in page.sessions if session.tokens)
        if not page.next_page_token:
            return
        request.page_token = page.next_page_token


def _choose(names: list[str], served_name: str | None, model_name: str) -> str:
    if not names:
        raise InvalidArgument(
            "the daemon has no sessions to plan from; try --tenant, or give --context or --trace"
        )
    wanted = served_name or (names[0] if len(names) == 1 else model_name)
    if wanted not in names:
        listed = ", ".join(sorted(names)[:20])
        raise InvalidArgument(f"give one of the daemon's models as --served-name: {listed}")
    return wanted


def _probe(context: typer.Context, session_id: str, name: str) -> _Probed | None:
    """None if the session has no KV."""
    tenant = context.obj.tenant
    try:
        show = pb.ShowSessionRequest(tenant=tenant, session=session_id)
        detail = call(context, show, pb.SessionDetail, QUICK_SECONDS)
        explain = pb.ExplainSessionRequest(tenant=tenant, session=session_id)
        explained = call(context, explain, pb.ExplainSessionResponse, QUICK_SECONDS)
    except SessionNotFound:
        return None
    if not (shards := [kv for kv in detail.kv if kv.model == name and kv.tokens]):
        return None
    namespaces = max(kv.rank for kv in detail.kv if kv.model == name) + 1
    ranks = max(namespaces, shards[0].stripes)
    snapshots = [kv.snapshots[-1].size_bytes for kv in shards if kv.snapshots]
    # A hybrid's attention KV may reach past its last snapshot, which is what `tokens` tells.
    tokens = [
        kv.size_bytes / max([kv.tokens * (not snapshots), *kv.tiers.values(), 1])
        for kv in shards
        if not kv.snapshots
    ]
    timings = (
        (explained.session.tokens, kv.measured_prefill_seconds)
        for kv in explained.kv
        if kv.model == name and kv.measured_prefill_seconds
    )
    token_bytes, snapshot_bytes = (namespaces * sum(sizes[:1]) for sizes in (tokens, snapshots))
    return _Probed(ranks, token_bytes, snapshot_bytes, next(timings, None))


def _with_admission(context: typer.Context, name: str, workload: Workload) -> Workload:
    """Admission sees the requests that were refused, which leave no session."""
    status = call(context, GetCapacityRequest(), CapacityStatus, QUICK_SECONDS)
    found = next((model for model in status.models if model.model == name), None)
    if found is None or not found.HasField("service_seconds"):
        return workload
    rate, seconds = found.requests_per_second, found.service_seconds
    slots = f"{found.capacity_slots:,}" if found.HasField("capacity_slots") else "no limit of"
    note = (
        f"Admission now measures {number(rate)} requests a second from all tenants x "
        f"{format_duration(seconds)} = {number(rate * seconds)} at once, against {slots} slots. "
        "The higher of the two rates counts."
    )
    peak = max(workload.rate or 0.0, rate) or None
    return replace(workload, rate=peak, notes=(*workload.notes, note))


def _hit_note(context: typer.Context) -> tuple[str, ...]:
    split = Split.of(call(context, pb.GetStatusRequest(), pb.Status, QUICK_SECONDS).counters)
    return (f"For comparison, since the daemon's start: {split.sentence()}",) * bool(split.total)
