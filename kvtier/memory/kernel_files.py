"""Reads the kernel's files under /proc and /sys. One that is hidden or absent reads as empty."""

from pathlib import Path
from typing import NamedTuple


class KernelFiles(NamedTuple):
    proc: Path = Path("/proc")
    sys: Path = Path("/sys")


MACHINE = KernelFiles()


def read_text(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""


def read_number(path: Path) -> int | None:
    """None also for `max` and `-1`."""
    text = read_text(path).strip()
    return int(text) if text.isdecimal() else None


def read_fields(path: Path, name_column: int = 0) -> dict[str, int]:
    """The lines that have a name and then a number."""
    rows = (line.split()[name_column:] for line in read_text(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def parse_list(text: str) -> frozenset[int]:
    """The numbers of a list such as `0-3,8`."""
    ranges = (item.split("-") for item in text.strip().split(",") if item)
    return frozenset(n for ends in ranges for n in range(int(ends[0]), int(ends[-1]) + 1))
