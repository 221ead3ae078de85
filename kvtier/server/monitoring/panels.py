"""An overview as the words and figures that both the status page and `top` show."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from kvtier.core.text import printable
from kvtier.core.units import format_duration, format_size
from kvtier.server.monitoring.keys import by_speed, labelled
from kvtier.wire.v1.watch_pb2 import Overview

_LEAST_LOAD = 0.01
_LATENCIES = {
    "restore_seconds": "restore",
    "rebuild_seconds": "rebuild",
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
    makers = (_tiers, _tokens, _latency, _admission, _restores)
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


def _share(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else "-"


def _bar(part: float, whole: float) -> Bar:
    return Bar(min(1.0, part / whole) if whole else 0.0, _share(part, whole))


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
    for reason in status.fallbacks[-3:]:
        yield f"A worker reports: {reason}"


def _figures(overview: Overview) -> dict[str, str]:
    status, rates, gauges = overview.status, overview.rates, overview.gauges
    hits, misses = (sum(labelled(rates, name).values()) for name in ("hit_tokens", "miss_tokens"))
    figures = {
        "hit ratio": _share(hits, hits + misses),
        "restores/s": _count(rates.get("restores", 0)),
        "saves/s": _count(rates.get("saves", 0)),
        "sessions": f"{status.history.sessions:,}",
        "connections": f"{status.connections:,}",
        "leases": f"{status.leases:,}",
    }
    # An engine that looks up first hits in nearly all its restores, which would flatter.
    if lookups := labelled(rates, "lookup_tokens"):
        found = _share(lookups.get("stored", 0), sum(lookups.values()))
        figures = {"lookup hit ratio": found} | figures
        if lacking := rates.get("no_snapshot_tokens"):
            figures["lost for want of a snapshot"] = _share(lacking, sum(lookups.values()))
    for key, name in (
        ("ladder_step", "ladder step"),
        ("workers_needed", "workers needed"),
        ("fleet_nodes", "nodes"),
    ):
        if gauges.get(key):
            figures[name] = _count(gauges[key])
    return figures


def _tiers(overview: Overview) -> Panel:
    status, rates = overview.status, overview.rates
    columns = ["tier", "full", "used", "capacity", "hit tok/s", "evicted/s", "to write"]
    panel = Panel("Tiers", columns, "<<>>>>>")

    def add(name: str, used_bytes: int, capacity_bytes: int, *rest: str) -> None:
        sizes = map(format_size, (used_bytes, capacity_bytes))
        panel.rows.append([name, _bar(used_bytes, capacity_bytes), *sizes, *rest])

    for name in sorted(status.tiers, key=by_speed):
        if (tier := status.tiers[name]).capacity_bytes:
            flows = (_count(rates.get(f"{k}.{name}", 0)) for k in ("hit_tokens", "evicted_chunks"))
            add(name, tier.used_bytes, tier.capacity_bytes, *flows, f"{tier.pending_writes:,}")
            if tier.snapshot_bytes:
                add(f"{name} state", tier.snapshot_bytes, tier.capacity_bytes, "", "", "")
    if from_peers := rates.get("hit_tokens.peer"):
        panel.rows.append(["peer", "", "", "", _count(from_peers), "", ""])
    history = status.history
    add("history", history.used_bytes, history.capacity_bytes, "", "", f"{history.s3_pending:,}")
    return panel


def _tokens(overview: Overview) -> Panel:
    hits, misses, lookups = (
        labelled(overview.rates, name) for name in ("hit_tokens", "miss_tokens", "lookup_tokens")
    )
    restores = {"hit": sum(hits.values())} | misses
    lookups["hit"] = lookups.pop("stored", 0.0)
    panel = Panel("Hits and misses", ["tokens", "of restores", "of lookups"], "<<>")
    weights = {name: restores.get(name, 0) + lookups.get(name, 0) for name in restores | lookups}
    for name in sorted(filter(weights.get, weights), key=lambda n: (n != "hit", -weights[n])):
        of_restores = _bar(restores.get(name, 0), sum(restores.values()))
        panel.rows.append([name, of_restores, _share(lookups.get(name, 0), sum(lookups.values()))])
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


def _restores(overview: Overview) -> Panel:
    columns = ["session", "tenant", "tokens", "hit", "from", "took", "ago"]
    panel = Panel("Latest restores", columns, "<<>><>>")
    for one in overview.restores:
        panel.rows.append(
            [
                one.session if one.HasField("session") else "(no history)",
                one.tenant,
                "state" if one.is_snapshot else f"{one.requested_tokens:,}",
                _share(sum(one.tiers.values()), one.requested_tokens),
                "+".join(sorted(one.tiers, key=by_speed)),
                format_duration(one.seconds),
                format_duration(int(one.age_seconds) or 1),
            ]
        )
    return panel
