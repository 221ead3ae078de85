"""A plan as tables of text, for the terminal and the report alike."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from kvtier.core.units import format_duration, format_size
from kvtier.planning.planner.results import (
    CapacityPlan,
    Concurrency,
    LoadCheck,
    Served,
    Stored,
    WorkerSize,
)
from kvtier.planning.simulator.hardware import DRIVE_BYTES

BASIS = "KV sizes follow from the model. The rest is calculated from assumptions, not measured."


class Section(NamedTuple):
    title: str
    lead: str
    rows: list[list[str]]
    """The first is the header."""


def headline(plan: CapacityPlan) -> str:
    tiered, plain = plan.with_tiering, plan.without_tiering
    if not (plan.worker and tiered and plain):
        return "This worker can't serve this workload."
    if plan.check is None:
        return (
            f"Each {plan.worker.gpu} serves {number(tiered.users_per_gpu)} users with tiering, and "
            f"{number(plain.users_per_gpu)} without. --rate or --users gives the GPUs needed."
        )
    without = f"{plain.gpus_needed:,}" if plain.gpus_needed else "no number is enough"
    return (
        f"{number(plan.check.requests_per_second)} requests a second "
        f"({number(plan.check.users)} users) need {plan.gpus_needed:,} x {plan.worker.gpu} with "
        f"tiering, and {without} without, at a redundancy of {plan.redundancy:g}."
    )


def sections(plan: CapacityPlan) -> Iterator[Section]:
    yield _sessions(plan)
    if len(plan.layers) > 1:
        yield _layers(plan)
    if plan.worker and plan.concurrency and plan.with_tiering and plan.without_tiering:
        yield _concurrency(plan.worker, plan.concurrency)
        if plan.check:
            yield _check(plan.check, plan.with_tiering.limited_by)
        yield _served(plan.worker, plan.with_tiering, plan.without_tiering)
    if plan.stored:
        yield _stored(plan.stored, plan.sessions["p50"].tokens)
        yield _tiers(plan)
    if plan.replayed:
        rows = [
            [row.tier, *(f"{share:.1%}" for share in (row.estimate, row.lru, row.learned))]
            for row in plan.replayed
        ]
        lead = "Input tokens found in one tier of each size, simulated from a cold start."
        yield Section("Replay", lead, [["size of", "this plan", "lru", "learned"], *rows])


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _sessions(plan: CapacityPlan) -> Section:
    rows = [
        [name, f"{one.tokens:,}", format_size(one.kv_bytes), _or_dash(one.per_worker, number)]
        for name, one in plan.sessions.items()
    ]
    size_bytes = plan.kv_bytes_per_token
    lead, held = f"{size_bytes:,} bytes ({format_size(size_bytes)}) a token", "KV"
    growing = round(sum(one.bytes_per_token for one in plan.layers if not one.window))
    if any(one.window for one in plan.layers):
        kept = format_size(growing) if growing else "none"
        lead += f", of which a GPU keeps {kept} past the windows"
    if state_bytes := plan.state_bytes_per_session:
        state = f"{state_bytes:,} bytes ({format_size(state_bytes)}) of state for each session"
        held = "KV and state" if size_bytes else "state"
        alike = f", as much as {state_bytes // growing:,} tokens" if growing else ""
        lead = f"{lead}, and {state}{alike}" if size_bytes else f"No KV for a token, and {state}"
    lead += f": {plan.geometry}." if len(plan.layers) == 1 else f". The KV is in {plan.dtype}."
    return Section("KV", lead, [["session", "tokens", held, "fit in a worker"], *rows])


def _layers(plan: CapacityPlan) -> Section:
    rows = [
        [
            f"{one.count} x {one.keeps}",
            _or_dash(round(one.bytes_per_token) or None, format_size),
            _or_dash(one.window, number),
            _or_dash(one.state_bytes or None, format_size),
        ]
        for one in plan.layers
    ]
    lead = "What each kind of layer keeps, in all layers of that kind."
    return Section("Layers", lead, [["", "a token", "window", "a session"], *rows])


def _stored(stored: Stored, session_tokens: int) -> Section:
    snapshot_bytes = stored.bytes_per_snapshot

    def row(label: str, tokens: float, snapshots: float, size_bytes: int) -> list[str]:
        state_bytes = int(snapshots * snapshot_bytes)
        parts = [
            format_size(max(size_bytes - state_bytes, 0)) if stored.bytes_per_token else "-",
            f"{snapshots:.2g} x {format_size(snapshot_bytes)}",
        ]
        return [label, f"{tokens:,.0f}", *parts * bool(snapshot_bytes), format_size(size_bytes)]

    rows = [
        ["", "tokens", *["KV", "snapshots"] * bool(snapshot_bytes), "in all"],
        row(
            "a turn writes",
            stored.tokens_per_turn,
            stored.snapshots_per_turn,
            stored.bytes_per_turn,
        ),
        row(
            "a session keeps",
            session_tokens,
            stored.snapshots_per_session,
            stored.bytes_per_session,
        ),
        row("its return loads", session_tokens, 1, stored.load_bytes_per_session),
    ]
    each = [
        f"{format_size(size_bytes)} for a {unit}"
        for size_bytes, unit in ((stored.bytes_per_token, "token"), (snapshot_bytes, "snapshot"))
        if size_bytes
    ]
    lead = (
        f"A tier takes {' and '.join(each)} from a worker. The turn is the mean one, and the "
        f"session the median, whose prefill takes {format_duration(stored.recompute_seconds)}. "
        f"At full load, a worker saves {format_size(stored.bytes_per_day)} a day, which is "
        f"{number(stored.bytes_per_day / DRIVE_BYTES)} times a drive of {DRIVE_BYTES / 1e12:g} TB."
    )
    return Section("Stored", lead, rows)


def _concurrency(worker: WorkerSize, concurrency: Concurrency) -> Section:
    reasons = {
        "memory": f"{format_size(worker.kv_memory_bytes)} for live KV, "
        f"{format_size(worker.request_bytes)} a request",
        "batch": "--max-batch",
        "bandwidth": f"a step within {format_duration(worker.tpot_goal_seconds)}",
    }
    lead = (
        f"{number(concurrency.per_gpu)} requests at once per GPU, bound by {concurrency.bound_by}. "
        f"A worker is {worker.gpus} x {worker.gpu}, with {format_size(worker.weight_bytes)} of "
        "weights."
    )
    rows = [[name, f"{limit:,}", reasons[name]] for name, limit in concurrency.limits.items()]
    return Section("Concurrency", lead, [["limit", "per worker", "from"], *rows])


def _check(check: LoadCheck, limited_by: str) -> Section:
    verdict = "fits" if check.fits else "does not fit"
    lead = (
        f"On {check.gpus:,} GPU{'s' * (check.gpus > 1)} it {verdict}: the rate is "
        f"{check.load:.0%} of the most that meets the goals (limited by {limited_by})."
    )
    at_least = "" if check.fits else "at least "
    row = [
        f"{number(check.requests_per_second)} /s",
        at_least + format_duration(check.service_seconds),
        at_least + number(check.in_flight),
        f"{check.slots:,}",
    ]
    return Section("Check", lead, [["arrival rate", "x service time", "= at once", "room"], row])


def _served(worker: WorkerSize, tiered: Served, plain: Served) -> Section:
    lead = (
        f"The most with a first token within {format_duration(worker.ttft_goal_seconds)} "
        f"at p90, and {format_duration(worker.tpot_goal_seconds)} a token after it."
    )
    measures: list[tuple[str, str, Callable[[float], str]]] = [
        ("requests a second per GPU", "requests_per_second_per_gpu", number),
        ("users per GPU", "users_per_gpu", number),
        ("limited by", "limited_by", str),
        ("hit ratio, with the engine's", "hit_ratio", "{:.1%}".format),
        ("first token, p90", "ttft_p90_seconds", format_duration),
        ("each later token", "tpot_seconds", format_duration),
        ("GPUs needed", "gpus_needed", number),
        ("users on the same GPUs", "users", number),
    ]
    rows = [
        [label, *(_or_dash(getattr(one, name), show) for one in (tiered, plain))]
        for label, name, show in measures
        if getattr(tiered, name) is not None
    ]
    return Section("Users served", lead, [["", "with tiering", "without"], *rows])


def _tiers(plan: CapacityPlan) -> Section:
    header = ["tier", "per worker", "in all", "hit ratio", "load", "holds"]
    header += ["worth keeping", "break-even"]
    rows = [
        [
            name + " (given)" * tier.is_given,
            format_size(tier.size_bytes) if tier.size_bytes else "off",
            _or_dash(tier.total_bytes or None, format_size),
            f"{tier.hit_ratio:.1%}",
            format_duration(tier.load_seconds),
            _or_dash(tier.holds_seconds or None, format_duration),
            format_duration(tier.keep_seconds) if tier.keep_seconds else "no",
            format_duration(tier.break_even_seconds) if tier.break_even_seconds else "never",
        ]
        for name, tier in plan.tiers.items()
    ]
    lead = (
        "Load is for the median session. Worth keeping is the idle time that pays best for this "
        "workload. Break-even is where rent equals recomputing, if that session is sure to return."
    )
    return Section("Tiers", lead, [header, *rows])


def _or_dash(value: float | None, show: Callable[[float], str]) -> str:
    return "-" if value is None else show(value)
