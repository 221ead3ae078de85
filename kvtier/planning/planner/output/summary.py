"""A plan as tables of text, for the terminal and the report alike."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from kvtier.core.units import format_duration, format_size
from kvtier.planning.planner.results import (
    Alternative,
    CapacityPlan,
    Concurrency,
    Fleet,
    LoadCheck,
    Served,
    Stored,
    WorkerSize,
)


class Section(NamedTuple):
    title: str
    lead: str
    rows: list[list[str]]
    """The first is the header."""


def basis(plan: CapacityPlan) -> str:
    if plan.is_calibrated:
        return "KV sizes follow from the model. The rest is calculated from a measured service."
    return "KV sizes follow from the model. The rest is calculated from assumptions, not measured."


def headline(plan: CapacityPlan) -> str:
    tiered, plain, fleet = plan.with_tiering, plan.without_tiering, plan.fleet
    if not (fleet and tiered and plain):
        return "This worker can't serve this workload."
    no_tier = "No tier pays for itself on this workload, at these prices."
    if plan.check is None:
        without = f"Without tiering, it serves {number(plain.users_per_gpu)}."
        return (
            f"Each {fleet.gpu} serves {number(tiered.users_per_gpu)} users. "
            f"{without if fleet.settings else no_tier} --rate or --users gives the GPUs needed."
        )
    without = "Without tiering, no number is enough."
    if plain.dollars_per_month:
        without = f"Without tiering: {plain.gpus_needed:,}, for {dollars(plain.dollars_per_month)}."
    return (
        f"{number(plan.check.requests_per_second)} requests a second "
        f"({number(plan.check.users)} users) need {plan.gpus_needed:,} x {fleet.gpu} at a "
        f"redundancy of {plan.redundancy:g}, for {dollars(tiered.dollars_per_month or 0)} a month. "
        f"{without if fleet.settings else no_tier}"
    )


def sections(plan: CapacityPlan) -> Iterator[Section]:
    if plan.fleet:
        yield _fleet(plan.fleet)
    if len(plan.alternatives) > 1:
        yield _alternatives(plan.alternatives)
    if plan.worker and plan.concurrency and plan.with_tiering and plan.without_tiering:
        if plan.check:
            yield _check(plan.check, plan.with_tiering.limited_by)
        yield _served(plan.worker, plan.with_tiering, plan.without_tiering)
        if any(tier.size_bytes for tier in plan.tiers.values()):
            yield _tiers(plan)
        yield _concurrency(plan.worker, plan.concurrency)
    yield _sessions(plan)
    if len(plan.layers) > 1:
        yield _layers(plan)
    if plan.stored:
        yield _stored(plan.stored, plan.sessions["p50"].tokens)
    if plan.replayed:
        rows = [
            [row.tier, *(f"{share:.1%}" for share in (row.estimate, row.lru, row.learned))]
            for row in plan.replayed
        ]
        lead = "Input tokens found in one tier of each size, simulated from a cold start."
        yield Section("Replay", lead, [["size of", "this plan", "lru", "learned"], *rows])


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def dollars(value: float) -> str:
    return (
        f"${value:,.0f}" if value >= 100 else f"${value:.2f}" if value >= 0.1 else f"${value:.2g}"
    )


def _fleet(fleet: Fleet) -> Section:
    prices = {name: f"${price:g}" for name, price in fleet.prices.items()}
    parts = {
        "gpus": (
            fleet.gpu,
            f"{fleet.gpus:,}",
            f"{-(-fleet.gpus // fleet.servers):,}",
            f"{prices['gpu']} an hour",
        ),
        "host": (
            "memory for the host tier",
            _or_dash(fleet.host_bytes or None, format_size),
            format_size(fleet.host_bytes_per_server),
            f"{prices['host']} a GB",
        ),
        "disk": (
            f"drives of {fleet.drive_bytes / 1e12:g} TB",
            _or_dash(fleet.drives or None, number),
            f"{fleet.drives_per_server:,}",
            f"{prices['disk']} a GB",
        ),
        "s3": (
            "S3, with its requests",
            _or_dash(fleet.s3_bytes or None, format_size),
            "",
            f"{prices['s3']} a GB",
        ),
    }
    rows = [[*row, dollars(fleet.dollars[part])] for part, row in parts.items() if row[1] != "-"]
    lead = (
        f"{fleet.servers:,} server{'s' * (fleet.servers > 1)}, with workers of "
        f"{fleet.gpus_per_worker} GPU{'s' * (fleet.gpus_per_worker > 1)}."
    )
    if fleet.drives:
        lead += f" Each drive is written at most {number(fleet.drive_writes_per_day)} times a day."
    if fleet.settings:
        settings = ", ".join(f'{name} = "{value}"' for name, value in fleet.settings.items())
        lead += f" Give each server's daemon {settings}"
        lead += ", and a folder on each drive in disk_dirs." if fleet.drives else "."
    elif fleet.prices["host"]:
        lead += " If their memory and drives come with them, give --host-price 0 --disk-price 0."
    header = ["", "in all", "a server", "price", "a month"]
    total = ["total", "", "", "", dollars(fleet.dollars_per_month)]
    return Section("Buy", lead, [header, *rows, total])


def _alternatives(alternatives: list[Alternative]) -> Section:
    rows = [
        [
            f"{one.gpus_per_worker} x {one.gpu}",
            _or_dash(one.gpus_needed, number),
            _or_dash(one.dollars_per_month, dollars),
            dollars(one.dollars_per_user_month),
            _or_dash(one.dollars_per_user_month_without_tiering, dollars),
        ]
        for one in alternatives
    ]
    lead = (
        "The cheapest fleet of each, with its own tiers. --gpu and --gpus-per-worker show one in "
        "full. Differences of a few percent are within the plan's error."
    )
    header = ["worker", "GPUs", "a month", "for each user", "without tiering"]
    return Section("Alternatives", lead, [header, *rows])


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
        f"session the median, whose prefill takes {format_duration(stored.recompute_seconds)}."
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
        f"On {check.gpus:,} GPU{'s' * (check.gpus > 1)} it {verdict}: the rate is {check.load:.0%} "
        f"of the {number(check.most_requests_per_second)} a second at which a goal breaks (limited "
        f"by {limited_by})."
    )
    at_least = "" if check.fits else "at least "
    row = [
        f"{number(check.requests_per_second)} /s",
        f"{check.hit_ratio:.1%}",
        _or_dash(check.ttft_p90_seconds, format_duration),
        _or_dash(check.tpot_seconds, format_duration),
        f"{at_least}{number(check.in_flight)} of {check.slots:,}",
    ]
    header = ["arrival rate", "hit ratio", "first token, p90", "each later token", "at once"]
    return Section("At the peak", lead, [header, row])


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
        ("GPUs in a worker", "gpus_per_worker", number),
        ("GPUs needed", "gpus_needed", number),
        ("a month", "dollars_per_month", dollars),
        ("users on the same GPUs", "users", number),
    ]
    rows = [
        [label, *(_or_dash(getattr(one, name), show) for one in (tiered, plain))]
        for label, name, show in measures
        if getattr(tiered, name) is not None
    ]
    return Section("Users served", lead, [["", "with tiering", "without"], *rows])


def _tiers(plan: CapacityPlan) -> Section:
    rows = [
        [
            name + " (given)" * tier.is_given,
            format_size(tier.size_bytes),
            f"{tier.hit_ratio:.1%}",
            format_duration(tier.load_seconds),
            f"{tier.stored_share:.0%}",
            format_duration(tier.holds_seconds),
        ]
        for name, tier in plan.tiers.items()
        if tier.size_bytes
    ]
    lead = (
        "At the most load that meets the goals. A load is that of the median session. A tier takes "
        "as much of the new KV as its speed and its drives' rating allow."
    )
    header = ["tier", "per worker", "hit ratio", "a load", "takes", "holds idle KV for"]
    return Section("Tiers", lead, [header, *rows])


def _or_dash(value: float | None, show: Callable[[float], str]) -> str:
    return "-" if value is None else show(value)
