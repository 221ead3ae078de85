"""The keys of counters, rates and gauges: a name, and after a dot a label's value."""

from collections.abc import Mapping

TIERS = ("gpu", "host", "disk", "peer", "s3")
"""Fastest first."""


def labelled(values: Mapping[str, float], name: str) -> dict[str, float]:
    """The values under `name`, by label."""
    head = f"{name}."
    return {key.removeprefix(head): values[key] for key in sorted(values) if key.startswith(head)}


def by_speed(label: str) -> tuple[int, str]:
    """Sorts tiers from the fastest, and then all else by name."""
    return TIERS.index(label) if label in TIERS else len(TIERS), label
