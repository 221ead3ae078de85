"""Whether a process's memory, descriptors and threads stay flat."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kvtier_bench.soak.record import Violation

_SHARED_MAPPING = re.compile(r"^(\w+)-(\w+) ...s .* /(?:memfd:|dev/zero|dev/shm/|SYSV)", re.M)


class Use(NamedTuple):
    memory_bytes: float
    """RssAnon, and all shared memory that is mapped, such as the arena of a dead daemon.

    RssShmem would not do: a worker's grows with each page of the arena that it first touches.
    """
    descriptors: float
    threads: float


ALLOWED_GROWTH = Use(memory_bytes=8 * 2**20, descriptors=8, threads=8)
LEAST_SECONDS = 600.0
"""Of one daemon's life. In less, a leak can't be told from caches and pools that are filling."""


def sample(pid: int) -> Use:
    status = dict(re.findall(r"^(\w+):\s+(\d+)", Path(f"/proc/{pid}/status").read_text(), re.M))
    shared = _SHARED_MAPPING.findall(Path(f"/proc/{pid}/maps").read_text(errors="replace"))
    shared_bytes = sum(int(end, 16) - int(start, 16) for start, end in shared)
    memory_bytes = int(status.get("RssAnon", 0)) * 1024 + shared_bytes
    return Use(memory_bytes, len(os.listdir(f"/proc/{pid}/fd")), int(status["Threads"]))


def quarters(samples: Sequence[Use]) -> list[Use]:
    """The floor of each quarter of the samples. A leak raises it, and calls in flight do not."""
    count = len(samples)
    parts = [samples[number * count // 4 : (number + 1) * count // 4] for number in range(4)]
    return [Use(*map(_floor, zip(*part, strict=True))) for part in parts if part]


def _floor(values: Sequence[float]) -> float:
    """The lowest decile, since a worker that has yet to reconnect holds less than usual."""
    return sorted(values)[len(values) // 10]


def check(name: str, samples: Sequence[Use]) -> None:
    """The first quarter is for warming up. The last is held against the second."""
    _, early, _, late = quarters(samples)
    for field, before, after, allowed in zip(Use._fields, early, late, ALLOWED_GROWTH, strict=True):
        if after - before > allowed:
            raise Violation("leak", f"{name} grew in {field} from {before:,.0f} to {after:,.0f}")
