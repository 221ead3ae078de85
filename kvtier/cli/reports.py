"""The daemon's answers as tables."""

import time
from collections.abc import Iterable, Mapping

from kvtier.cli.host_memory import show_host_memory
from kvtier.cli.output import print_table, printable
from kvtier.core.units import format_duration, format_size
from kvtier.policy.budget import BURST_SECONDS, DAY_SECONDS
from kvtier.server.monitoring.split import Split
from kvtier.wire.v1 import admin_pb2 as pb

_TIER_ORDER = ("gpu", "host", "disk", "s3")
_WHY_LEFT = {
    "deleted": "it was deleted after the backup",
    "metadata": "it has other metadata, and may be newer than the backup",
    "shorter": "its history is shorter, and may be newer than the backup",
    "diverges": "its history diverges from the backup's",
    "damaged": "its history is damaged",
    "changed": "it was saved during the import",
}


def _by_speed(name: str) -> int:
    return _TIER_ORDER.index(name) if name in _TIER_ORDER else len(_TIER_ORDER)


def _tiers(tokens: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {tokens[name]}" for name in sorted(tokens, key=_by_speed))


def _ago(unix_time: float) -> str:
    return format_duration(max(0.0, time.time() - unix_time))


def _fill(used_bytes: int, capacity_bytes: int) -> list[str]:
    share = f"{used_bytes / capacity_bytes:.0%}" if capacity_bytes else "-"
    return [format_size(used_bytes), format_size(capacity_bytes), share]


def _write_budget(status: pb.Status, budget: pb.WriteBudgetStatus) -> str:
    text = (
        f"The disk's write budget is {format_size(budget.bytes_per_day)} a day, with "
        f"{format_size(max(budget.left_bytes, 0))} of {format_size(budget.burst_bytes)} left."
    )
    declined_bytes = status.counters.get("over_budget_bytes.disk", 0)
    if not declined_bytes or budget.left_bytes > budget.burst_bytes / 2:
        return text
    asked_bytes = declined_bytes + status.counters.get("written_bytes.disk", 0)
    text += f"\nIt has declined {declined_bytes / asked_bytes:.0%} of the KV since the start."
    # A budget pays for the time that has passed, and for half of its burst, with no decline.
    days = (status.uptime_seconds + BURST_SECONDS / 2) / DAY_SECONDS
    # A mean that is within the budget says nothing of the busy hours that spent it.
    if (needed_bytes := asked_bytes / days) <= budget.bytes_per_day:
        return text
    return f"{text} Writing all takes a disk_writes_per_day of {format_size(needed_bytes)} or more."


def _tier_note(tier: pb.TierStatus) -> str:
    snapshots = f"{format_size(tier.snapshot_bytes)} of snapshots" if tier.snapshot_bytes else ""
    return "; ".join(filter(None, (tier.note, snapshots)))


def show_status(status: pb.Status) -> None:
    print(
        f"kvtier {status.version}, pid {status.pid}, up {format_duration(status.uptime_seconds)}: "
        f"{status.history.sessions} sessions, {status.connections} connections, "
        f"{status.leases} leases; policy {status.policy}\n"
    )
    rows: list[list[object]] = [
        [
            name,
            *_fill(tier.used_bytes, tier.capacity_bytes),
            tier.chunks,
            tier.pending_writes,
            _tier_note(tier),
        ]
        for name, tier in sorted(status.tiers.items(), key=lambda item: _by_speed(item[0]))
    ]
    history = status.history
    lag = f"S3 is {format_duration(history.s3_lag_seconds)} behind" if history.s3_pending else ""
    fill = _fill(history.used_bytes, history.capacity_bytes)
    replaced = f"{format_size(history.replaced_bytes)} replaced" if history.replaced_bytes else ""
    note = "; ".join(filter(None, (history.note, lag, replaced)))
    rows.append(["history", *fill, "", history.s3_pending, note])
    print_table(["tier", "used", "capacity", "full", "chunks", "to write", "note"], rows)
    if (host := status.tiers.get("host")) and host.HasField("memory"):
        show_host_memory(host)
    disk = status.tiers.get("disk") or pb.TierStatus()
    if len(disk.drives) > 1 or any(drive.note for drive in disk.drives):
        print()
        _show_drives(disk.drives)
    if disk.HasField("write_budget"):
        print(f"\n{_write_budget(status, disk.write_budget)}")
    if (split := Split.of(status.counters)).total:
        print(f"\n{split.sentence()}")
    for reason in status.fallbacks:
        print(f"\nA worker reports: {printable(reason)}")
    counters = [
        (name, format_size(value) if "_bytes" in name else f"{value:,}")
        for name, value in sorted(status.counters.items())
        if value and not name.startswith("prefill_saved")
    ]
    if counters:
        print()
        print_table(["counter", "since start"], counters)


def _show_drives(drives: Iterable[pb.DriveStatus]) -> None:
    print_table(
        ["drive", "used", "capacity", "full", "chunks", "state", "note"],
        [
            [it.path, *_fill(it.used_bytes, it.capacity_bytes), it.chunks, it.state, it.note]
            for it in drives
        ],
    )


def show_sessions(page: pb.ListSessionsResponse) -> None:
    has_state = any(one.snapshots for one in page.sessions)
    print_table(
        ["session", "version", "tokens", *["snapshots"] * has_state, "idle", "models"],
        (
            [
                it.id,
                it.version,
                it.tokens,
                *[it.snapshots] * has_state,
                _ago(it.used_at),
                ", ".join(it.models),
            ]
            for it in page.sessions
        ),
    )
    if page.next_page_token:
        print(f"\nThere are more: add --page-token {page.next_page_token}")


def show_session(detail: pb.SessionDetail) -> None:
    session = detail.session
    print_table(
        None,
        [
            ("session", session.id),
            ("tenant", session.tenant),
            ("version", session.version),
            ("tokens", session.tokens),
            ("tokenizer", session.tokenizer),
            ("media", detail.media),
            ("metadata", format_size(detail.metadata_bytes)),
            ("branches", detail.branches),
            (
                "replaced",
                f"{detail.replaced}{'; `replaced ID` lists them' * bool(detail.replaced)}",
            ),
            ("age", _ago(session.created_at)),
            ("idle", _ago(session.used_at)),
        ],
    )
    print()
    if not detail.kv:
        print("No KV is stored; it will be rebuilt from the history.")
        return
    print_table(
        ["model", "rank", "tokens", "size", "tokens by tier"],
        (
            [
                _model(kv),
                kv.rank,
                kv.tokens,
                format_size(kv.size_bytes),
                _tiers(kv.tiers),
            ]
            for kv in detail.kv
        ),
    )
    for kv in detail.kv:
        if kv.snapshots:
            print(f"\n{printable(kv.model)}, rank {kv.rank}: {_reach(kv.tokens, session.tokens)}\n")
            rows = ([*_snapshot(one), _lack(one)] for one in kv.snapshots)
            print_table(["snapshot at", "size", "tiers", "note"], rows)


def _model(kv: pb.SessionKv | pb.Explanation) -> str:
    return f"{kv.model} (state)" if kv.snapshots else kv.model


def _reach(position: int, tokens: int) -> str:
    if not position:
        return "no snapshot can be used, so a restore computes all of the history."
    rest = "the last token" if (left := tokens - position) == 1 else f"{left} tokens"
    return f"a restore loads to the snapshot at {position}, and computes {rest}."


def _snapshot(one: pb.Snapshot) -> list[object]:
    return [one.position, format_size(one.size_bytes), ", ".join(one.tiers) or "-"]


def _lack(one: pb.Snapshot) -> str:
    if not one.tiers:
        return "it has been evicted or lost"
    return "of no use, since the attention KV ends before it" if one.lacks_attention else ""


def show_replaced(listing: pb.ListReplacedResponse) -> None:
    session = listing.session
    print(f"Session {session.id!r} is at version {session.version}, with {session.tokens} tokens.")
    if not listing.histories:
        print("This daemon keeps no replaced history of it.")
        return
    print()
    print_table(
        ["version", "tokens", "lost", "replaced", "kept for"],
        (
            [
                one.version,
                one.tokens,
                one.lost_tokens,
                f"{_ago(one.replaced_at)} ago",
                format_duration(max(0.0, one.expires_at - time.time())),
            ]
            for one in listing.histories
        ),
    )
    print("\n`recover ID VERSION` puts one back.")


def show_recovered(done: pb.RecoverReplacedResponse) -> None:
    session, before = done.session, done.previous_version
    if session.version == before:
        print(f"Session {session.id!r} already has that history.")
        return
    print(f"Recovered {session.tokens} tokens of {session.id!r}, as version {session.version}.")
    if done.is_previous_kept:
        print(f"To undo that, recover version {before}.")


def show_explanation(response: pb.ExplainSessionResponse) -> None:
    session = response.session
    print(
        f"Session {session.id!r}: {session.tokens} tokens, idle for {_ago(session.used_at)}, "
        f"under the {response.policy} policy."
    )
    if not response.kv:
        print("No KV is stored; it will be rebuilt from the history.")
    for kv in response.kv:
        print(f"\n{printable(_model(kv))}, rank {kv.rank}: {_tiers(kv.tiers) or 'no KV is stored'}")
        if kv.returns:
            chances = (
                f"{one.chance:.0%} in {format_duration(one.within_seconds)}" for one in kv.returns
            )
            print(f"Chance of returning: {', '.join(chances)}")
        if kv.restore_seconds:
            _show_restore_times(kv)
        if kv.snapshots:
            print(f"\n{_reach(kv.tokens, session.tokens).capitalize()}\n")
            rows = (
                [*_snapshot(one), format_duration(one.spared_seconds), _lack(one) or one.reason]
                for one in kv.snapshots
            )
            print_table(["snapshot at", "size", "tiers", "spares", "kept because"], rows)
        if kv.steps:
            print()
            print_table(["tier", "next", "in", "because"], map(_step, kv.steps))


def _show_restore_times(kv: pb.Explanation) -> None:
    print(f"Prefill times are {kv.prefill_source}.\n")
    ways = sorted(kv.restore_seconds.items(), key=lambda way: (way[0] in _TIER_ORDER, way[1]))
    print_table(
        ["restore by", "predicted"],
        (
            [f"load, if all were in {way}" if way in _TIER_ORDER else way, format_duration(seconds)]
            for way, seconds in ways
        ),
    )


def _step(step: pb.Step) -> list[str]:
    when = format_duration(step.in_seconds) if step.HasField("in_seconds") else "-"
    return [step.tier, step.action, when, step.reason]


def show_findings(findings: pb.VerifyResponse) -> None:
    if findings.problems:
        print_table(["problem"], ([problem] for problem in findings.problems))
        print()
    print(
        f"Read {findings.sessions} histories and {findings.chunks} chunks: "
        f"{findings.problem_count or 'no'} problems."
    )
    for check in findings.skipped:
        print(f"Not checked: {check}.")


def show_import(total: pb.ImportHistoriesResponse) -> None:
    if total.left:
        print_table(
            ["left as it is", "tenant", "because"],
            sorted(
                [one.id, one.tenant, _WHY_LEFT.get(one.reason, one.reason)] for one in total.left
            ),
        )
        print("\nTo take the backup's all the same, add --replace, and --session ID for each one.")
    left = f"; {len(total.left)} were left" if total.left else ""
    print(f"Imported {total.imported} histories; {total.unchanged} were there already{left}.")
