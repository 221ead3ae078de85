"""The figures of a run."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from kvtier_bench.chat.endpoint import Reply, RequestError
from kvtier_bench.chat.load import Outcome
from kvtier_bench.report import Table, milliseconds
from kvtier_bench.stats import percentile

_KINDS = ("new", "returning", "all")
_NOTABLE_DELAY_SECONDS = 0.05


def summarise(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """A figure that the run or the server gives no data for is None, never 0."""
    seconds = max((outcome.ended_seconds for outcome in outcomes), default=0.0)
    everything = _figures(outcomes)
    errors: dict[str, dict[str, Any]] = {}
    for error in (o.result for o in outcomes if isinstance(o.result, RequestError)):
        errors.setdefault(error.kind, {"count": 0, "first": error.detail})["count"] += 1
    counts = {name: everything[name] for name in ("prompt_tokens", "output_tokens")}
    counts["requests"] = everything["requests"] - everything["errors"]
    return {
        "seconds": seconds,
        "new": _figures([outcome for outcome in outcomes if not outcome.is_returning]),
        "returning": _figures([outcome for outcome in outcomes if outcome.is_returning]),
        "all": everything,
        "throughput": {
            f"{name}_per_second": count / seconds if seconds and count is not None else None
            for name, count in counts.items()
        },
        "send_delay": _spread(o.sent_seconds - o.due_seconds for o in outcomes),
        "errors": errors,
        "requests": list(map(_record, sorted(outcomes, key=lambda o: o.sent_seconds))),
    }


def table(summary: dict[str, Any], split_notes: Sequence[str] = ()) -> Table:
    header = "turns, sent, errors, first token p50 ms, p99 ms, per token p50 ms, prompt, cached"
    rows = []
    for kind in _KINDS:
        figures = summary[kind]
        first, later = figures["first_token"], figures["per_output_token"]
        times = first["p50_seconds"], first["p99_seconds"], later["p50_seconds"]
        counts = figures["prompt_tokens"], figures["cached_tokens"]
        rows.append(
            (
                *(kind, figures["requests"], figures["errors"]),
                *("-" if seconds is None else milliseconds(seconds) for seconds in times),
                *("-" if count is None else count for count in counts),
            )
        )
    rates = [
        f"{rate:,.{1 if rate >= 10 else 3}f} {name.replace('_', ' ')}"
        for name, rate in summary["throughput"].items()
        if rate is not None
    ]
    notes = [
        f"In {summary['seconds']:.1f} s: {', '.join(rates) or 'no request ended'}.",
        *split_notes,
    ]
    if (delay := summary["send_delay"]["p99_seconds"] or 0) > _NOTABLE_DELAY_SECONDS:
        notes.append(
            f"Requests left up to {milliseconds(delay)} ms late (p99), which the times above leave "
            "out: --concurrency or this client held them back."
        )
    notes += [f"{e['count']} x {kind}: {e['first']}" for kind, e in summary["errors"].items()]
    return Table(header.split(", "), rows, "\n".join(notes))


def _figures(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    replies = [outcome.result for outcome in outcomes if isinstance(outcome.result, Reply)]
    cached = [reply.cached_tokens for reply in replies if reply.cached_tokens is not None]
    return {
        "requests": len(outcomes),
        "errors": len(outcomes) - len(replies),
        "first_token": _spread(reply.first_token_seconds for reply in replies),
        "per_output_token": _spread(map(_seconds_per_token, replies)),
        "whole_reply": _spread(reply.seconds for reply in replies),
        "prompt_tokens": _total([reply.prompt_tokens for reply in replies]),
        "output_tokens": _total([reply.output_tokens for reply in replies]),
        # Servers leave this count out where it is 0.
        "cached_tokens": sum(cached) if cached else None,
    }


def _total(counts: Sequence[int | None]) -> int | None:
    return sum(filter(None, counts)) if counts and None not in counts else None


def _seconds_per_token(reply: Reply) -> float | None:
    if reply.first_token_seconds is None or not reply.output_tokens or reply.output_tokens < 2:
        return None
    return (reply.seconds - reply.first_token_seconds) / (reply.output_tokens - 1)


def _spread(samples: Iterable[float | None]) -> dict[str, Any]:
    seconds = [sample for sample in samples if sample is not None]
    return {
        "samples": len(seconds),
        "p50_seconds": statistics.median(seconds) if seconds else None,
        "p99_seconds": percentile(seconds, 99) if seconds else None,
    }


def _record(outcome: Outcome) -> dict[str, Any]:
    record = outcome._asdict()
    result = record.pop("result")
    if isinstance(result, RequestError):
        return record | {"error": result.kind}
    return record | {name: value for name, value in vars(result).items() if name != "text"}
