"""What the metrics and the log of recent requests cost: `python -m kvtier_bench.watching`.

With the argument `serve`, it is the daemon to compare with, which keeps none.
"""

import contextlib
import statistics
import sys
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import kvtier
from kvtier_bench.daemon import launch
from kvtier_bench.errors import require

_SPEC = kvtier.ModelSpec("bench/tiny", layers=1, kv_heads=1, head_dim=8, dtype="float16")
_TOKENS = list(range(600))
_STORED_TOKENS = 512
_ROUNDS = 4000


def _nothing(*arguments: object) -> None:
    pass


def _serve_unwatched() -> None:
    from kvtier.cli.serve import main
    from kvtier.server.monitoring.timings import Calls
    from kvtier.server.requests.writer import LogWriter
    from kvtier.transfer import restore
    from kvtier.transfer.outcomes import RestoreStats

    stats: dict[str, Any] = dict.fromkeys(
        ("__init__", "loaded", "unread", "progressed", "close"), _nothing
    )
    with (
        patch.multiple(RestoreStats, **stats),
        patch.object(Calls, "ended", _nothing),
        patch.object(restore, "misses", _nothing),
        patch.multiple(LogWriter, reading=_nothing, matched=_nothing, restoring=_nothing),
    ):
        main()


def _cpu_seconds(pid: int) -> float:
    """Of its main thread, which serves the calls."""
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


def _measure() -> None:
    kv = [(np.ones((1, len(_TOKENS), 8), np.float16), np.ones((1, len(_TOKENS), 8), np.float16))]
    with contextlib.ExitStack() as stack:
        caches, pids = [], []
        for module in ("kvtier", "kvtier_bench.watching"):
            daemon = stack.enter_context(launch(Path(), (module,), host_memory="8MiB", disk_size=0))
            caches.append(stack.enter_context(daemon.client()).cache(_SPEC))
            pids.append(daemon.pid)
            stored = [(k[:, :_STORED_TOKENS], v[:, :_STORED_TOKENS]) for k, v in kv]
            caches[-1].save("chat", _TOKENS, stored)
        stack.enter_context(patch.object(caches[1]._binding.outcomes, "restored", _nothing))
        began = list(map(_cpu_seconds, pids))
        seconds: list[list[float]] = [[], []]
        for number in range(_ROUNDS):
            for side in (number % 2, 1 - number % 2):
                began_at = time.perf_counter()
                got = caches[side].restore("chat", into=kv)
                seconds[side].append(time.perf_counter() - began_at)
                require(got.loaded == _STORED_TOKENS, "a restore missed")
        used = [(_cpu_seconds(pid) - at) / _ROUNDS for pid, at in zip(pids, began, strict=True)]
    watched, bare = map(statistics.median, seconds)
    print(
        f"A restore of 16 KiB takes {watched * 1e6:.0f} us with metrics, and {bare * 1e6:.0f} us "
        f"without: {watched / bare:.3f}x, by the medians of {_ROUNDS} each, taken in turns.\n"
        f"It takes {used[0] * 1e6:.0f} us of the daemon's CPU, and {used[1] * 1e6:.0f} us without."
    )


if __name__ == "__main__":
    _serve_unwatched() if sys.argv[1:] == ["serve"] else _measure()
