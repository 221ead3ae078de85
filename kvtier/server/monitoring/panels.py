"""An overview as the words and figures that both the status page and `top` show."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from kvtier.core.text import printable
from kvtier.core.units import format_duration, format_size
from kvtier.server.monitoring.keys import TIERS, by_speed, labelled
from kvtier.server.monitoring.split import Split, share, source_name
from kvtier.wire.v1.requests_pb2 import RequestSummary
from kvtier.wire.v1.watch_pb2 import Overview

REQUEST_COLUMNS = ["prompt", "engine", "kvtier", "from", "computed", "why", "ago"]
_LEAST_LOAD = 0.01
_UNREPORTED_RESTORES = 50
_REMEDIES = {
    "new": "nothing to do",
    "partial": "nothing to do",
    "diverged": "keep earlier turns unchanged",
    "evicted": "raise the tiers' sizes or kv_ttl",
    "unsaved": "save after each turn",
    "other_key": "run engines with equal settings",
    "invalidated": "it passes",
    "declined": "use a faster tier",
    "failed": "see the logs",
    "outage": "see the engine's log",
    "uncached": "`explain` says why",
    "unknown": "raise recent_memory",
}
_LATENCIES = {
    "restore_seconds": "restore",
    "rebuild_seconds": "prefill",
    "admission_queue_seconds": "queue",
}


@dataclass(frozen=True)
class Bar:
    fill: float
    text: str


@dataclass(frozen=True)
class Panel:
    title: str
    columns: list[str]
    aligns: str
    """For each column: < for words, > for figures."""
    rows: list[list[str | Bar]] = field(default_factory=list)


@dataclass(frozen=True)
class Board:
    """All its text is printable."""

    summary: str
    problems: list[str]
    figures: dict[str, str]
    panels: list[Panel]


def board(overview: Overview) -> Board:
    status = overview.status
    summary = (
        f"{status.version}, up {format_duration(int(status.uptime_seconds) or 1)}, "
        f"{status.policy} policy; rates over {overview.window_seconds:.0f} s"
    )
    makers = (_sources, _reasons, _tiers, _latency, _admission, _requests)
    panels = [panel for make in makers if (panel := make(overview))]
    for row in (row for panel in panels for row in panel.rows):
        row[:] = [printable(cell) if isinstance(cell, str) else cell for cell in row]
    problems = list(map(printable, _problems(overview)))
    return Board(printable(summary), problems, _figures(overview), panels)


def _count(value: float) -> str:
    for unit in ("", "k", "M"):
        if value < 999.5:
            return f"{value:.2f}" if 0 < value < 1 else f"{value:.3g}{unit}"
        value /= 1000
    return f"{value:.3g}G"


def _bar(part: float, whole: float) -> Bar:
    return Bar(min(1.0, part / whole) if whole else 0.0, share(part, whole))


def _problems(overview: Overview) -> Iterator[str]:
    status, gauges = overview.status, overview.gauges
    for name in overview.degraded_tiers:
        yield f"The {name} tier: {status.tiers[name].note}"
    if note := status.history.note:
        yield f"{note[0].upper()}{note[1:]}."
    if gauges.get("gate_open") == 0:
        yield "The gate is closed to new sessions."
    if gauges.get("directory_up") == 0:
        yield "The fleet's directory is out of reach."
    counters = status.counters
    if not counters.get("requests") and counters.get("restores", 0) >= _UNREPORTED_RESTORES:
        yield "Workers restore KV but report no requests, so no hit is shown. Upgrade their kvtier."
    for reason in status.fallbacks[-3:]:
        yield f"A worker reports: {reason}"


def _figures(overview: Overview) -> dict[str, str]:
    status, rates, gauges = overview.status, overview.rates, overview.gauges
    lately, ever = Split.of(rates), Split.of(status.counters)
    figures = {
        "engine's own hits": share(lately.engine, lately.total),
        "kvtier's hits": share(lately.kvtier, lately.total),
    }
    if lately.connector:
        figures["other connector"] = share(lately.connector, lately.total)
    figures |= {
        "computed": share(lately.computed, lately.total),
        "prefill saved in all": ever.saved_text if ever.saved_seconds else "0 s",
        "requests/s": _count(lately.requests),
        "sessions": f"{status.history.sessions:,}",
        "connections": f"{status.connections:,}",
    }
    for key, name in (
        ("ladder_step", "ladder step"),
        ("workers_needed", "workers needed"),
        ("fleet_nodes", "nodes"),
    ):
        if gauges.get(key):
            figures[name] = _count(gauges[key])
    return figures


def _tiers(overview: Overview) -> Panel:
    status = overview.status
    columns = ["tier", "full", "used", "capacity", "to write"]
    panel = Panel("Tiers", columns, "<<>>>")

    def add(name: str, used_bytes: int, capacity_bytes: int, to_write: str) -> None:
        sizes = map(format_size, (used_bytes, capacity_bytes))
        panel.rows.append([name, _bar(used_bytes, capacity_bytes), *sizes, to_write])

    for name in sorted(status.tiers, key=by_speed):
        if (tier := status.tiers[name]).capacity_bytes:
            add(name, tier.used_bytes, tier.capacity_bytes, f"{tier.pending_writes:,}")
            if tier.snapshot_bytes:
                add(f"{name} state", tier.snapshot_bytes, tier.capacity_bytes, "")
    history = status.history
    add("history", history.used_bytes, history.capacity_bytes, f"{history.s3_pending:,}")
    return panel


def _sources(overview: Overview) -> Panel:
    lately, ever = Split.of(overview.rates), Split.of(overview.status.counters)
    columns = ["prompt tokens", "now", "a second", "since start", "tokens"]
    panel = Panel("Where prompts come from", columns, "<<>>>")
    for source, tokens in ever.sources.items():
        rate = lately.sources.get(source, 0)
        totals = share(tokens, ever.total), _count(tokens)
        panel.rows.append([source_name(source), _bar(rate, lately.total), _count(rate), *totals])
    return panel


def _reasons(overview: Overview) -> Panel:
    """As shares of all prompt tokens, so that each says what its remedy would gain."""
    lately, ever = Split.of(overview.rates), Split.of(overview.status.counters)
    columns = ["computed as", "now", "since start", "to have fewer"]
    panel = Panel("Why tokens are computed", columns, "<>><")
    for reason in {**lately.reasons, **ever.reasons}:
        shares = (share(one.reasons.get(reason, 0), one.total) for one in (lately, ever))
        panel.rows.append([reason, *shares, _REMEDIES.get(reason, "")])
    return panel


def _latency(overview: Overview) -> Panel:
    panel = Panel("Latency", ["latency", "count", "p50", "p99"], "<>>>")
    for name, word in _LATENCIES.items():
        labels = {key.partition(".")[2]: key for key in overview.latencies if key.startswith(name)}
        for label in sorted(labels, key=by_speed):
            one = overview.latencies[labels[label]]
            times = map(format_duration, (one.p50_seconds, one.p99_seconds))
            panel.rows.append([f"{word} {label}".strip(), f"{one.count:,}", *times])
    return panel


def _admission(overview: Overview) -> Panel | None:
    gauges = overview.gauges
    panel = Panel("Admission", ["admission", "full", "now"], "<<>")
    for name, unit, show in (("slots", "slots", _count), ("KV memory", "bytes", format_size)):
        held, capacity = (gauges.get(f"admission_{k}_{unit}", 0) for k in ("held", "capacity"))
        if capacity:
            panel.rows.append([name, _bar(held, capacity), f"{show(held)} of {show(capacity)}"])
    # The rows above are sums, in which an idle model hides a full one.
    if (load := gauges.get("admission_load", 0)) >= _LEAST_LOAD:
        panel.rows.append(["load", _bar(load, 1), "busiest model"])

    def add(word: str, values: Mapping[str, float], unit: str) -> None:
        for label, value in values.items():
            if value:
                panel.rows.append([f"{word} {label}", "", _count(value) + unit])

    add("waiting", labelled(gauges, "admission_waiting"), "")
    add("refused", labelled(overview.rates, "admission_refused"), "/s")
    add("routed", labelled(overview.rates, "admission_routed"), "/s")
    return panel if panel.rows else None


def _requests(overview: Overview) -> Panel:
    panel = Panel(
        "Latest requests", ["session or request", "tenant", *REQUEST_COLUMNS], "<<>>><><>"
    )
    for one in overview.requests:
        panel.rows.append([one.session or one.id, one.tenant, *request_cells(one)])
    return panel


def request_cells(request: RequestSummary) -> list[str]:
    """Under `REQUEST_COLUMNS`."""
    sources, reasons = request.sources, request.reasons
    tiers = [tier for tier in TIERS if tier in sources]
    loaded = sum(sources[tier] for tier in tiers)
    counts = request.prompt_tokens, sources.get("engine", 0), loaded
    return [
        *(f"{count:,}" for count in counts),
        "+".join(tiers + ["(connector)"] * ("connector" in sources)) or "-",
        f"{sources.get('computed', 0):,}",
        max(sorted(reasons), key=reasons.__getitem__, default="-"),
        format_duration(int(request.age_seconds) or 1),
    ]
