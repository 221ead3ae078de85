"""`kvtier serve`, with a timer on its loop that writes down each time it was kept waiting."""

import asyncio
import os
import struct
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

TICK_SECONDS = 0.005
LEAST_SECONDS = 2 * TICK_SECONDS
"""Shorter gaps are not written down."""
_GAP = struct.Struct("4d")


class Gap(NamedTuple):
    """From one tick to the next. No stall is longer than the gap that it falls in."""

    ended_at: float
    """On the monotonic clock, which all processes share."""
    seconds: float
    cpu_seconds: float
    """How much of it the loop's thread ran."""
    queued_seconds: float
    """How much of it that thread was ready to run, and had no core."""


def read_gaps(file: Path) -> list[Gap]:
    return [Gap(*fields) for fields in _GAP.iter_unpack(file.read_bytes())]


def start(file: Path) -> None:
    """Tick on the running loop for as long as it runs."""
    loop = asyncio.get_running_loop()
    out = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    schedule = os.open("/proc/thread-self/schedstat", os.O_RDONLY)

    def read_clocks() -> tuple[float, float, float]:
        queued_seconds = int(os.pread(schedule, 100, 0).split()[1]) / 1e9
        return time.monotonic(), time.thread_time(), queued_seconds

    def tick(before: tuple[float, float, float]) -> None:
        now = read_clocks()
        if now[0] - before[0] > LEAST_SECONDS:
            os.write(out, _GAP.pack(now[0], *(a - b for a, b in zip(now, before, strict=True))))
        loop.call_later(TICK_SECONDS, tick, now)

    tick(read_clocks())


def _main(file: Path) -> None:
    from kvtier.cli.serve import main
    from kvtier.server import app

    serve = app.serve

    async def timed_serve(*arguments: Any) -> None:
        start(file)
        await serve(*arguments)

    app.serve = timed_serve  # type: ignore[assignment]
    main()


if __name__ == "__main__":
    _main(Path(sys.argv.pop(1)))
