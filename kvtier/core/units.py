"""Sizes and durations as people write them."""

import math
import re
from fractions import Fraction

_QUANTITY = re.compile(r"(\d+(?:\.\d+)?|\.\d+)\s*([a-z]*)", re.ASCII)
_SIZES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix, base in (("b", 1000), ("", 1000), ("ib", 1024), ("i", 1024))
}
_DURATIONS = {"": 1.0, "ms": 0.001, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0, "d": 86400.0}


def parse_size(text: str) -> int:
    """Bytes from text such as `512MiB`, `8GB` or `0`."""
    match = _QUANTITY.fullmatch(text.strip().lower())
    if not match or match[2] not in _SIZES:
        raise ValueError(f"{text!r} is not a size; write it like 512MiB, 8GB or 0")
    return round(Fraction(match[1]) * _SIZES[match[2]])


def parse_budget(text: str) -> float:
    """Bytes from a size, or infinity from `unlimited`."""
    if text.strip().lower() == "unlimited":
        return math.inf
    try:
        return float(min(parse_size(text), 2**60))
    except ValueError:
        raise ValueError(f"{text!r} is not a size; write it like 10TB, or unlimited") from None


def parse_duration(text: str) -> float:
    """Seconds from text such as `250ms`, `90s`, `15m`, `2h` or `30d`."""
    match = _QUANTITY.fullmatch(text.strip().lower())
    if not match or match[2] not in _DURATIONS:
        raise ValueError(f"{text!r} is not a duration; write it like 90s, 15m, 2h or 30d")
    return float(match[1]) * _DURATIONS[match[2]]


def format_size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size_bytes < 1024:
            return f"{size_bytes:.4g} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:.4g} TiB"


def format_duration(seconds: float) -> str:
    for unit in ("d", "h", "min", "s"):
        if seconds >= _DURATIONS[unit]:
            return f"{seconds / _DURATIONS[unit]:.3g} {unit}"
    return f"{seconds * 1000:.3g} ms"
