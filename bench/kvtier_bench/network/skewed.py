"""`python -m kvtier_bench.network.skewed FILE serve` is a daemon whose clock is wrong.

kvtier reads the time of day through `time.time` alone. A time namespace can't move that clock,
and Debian 12's libfaketime makes Python's `time.sleep` fail.
"""

import mmap
import runpy
import struct
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from grpc._cython import cygrpc  # type: ignore[attr-defined]

_SECONDS = struct.Struct("d")


def set_skew(file: Path, ahead_seconds: float) -> None:
    """A daemon that is running sees it at once."""
    file.touch()
    with file.open("r+b") as opened:
        opened.write(_SECONDS.pack(ahead_seconds))


def skew(file: Path) -> None:
    with file.open("rb") as opened:
        shared, true_time = mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ), time.time
    # gRPC holds this against a deadline from the kernel's clock, which a real skew moves too.
    cygrpc.time = SimpleNamespace(**vars(time))
    time.time = lambda: true_time() + _SECONDS.unpack(shared)[0]


if __name__ == "__main__":
    skew(Path(sys.argv.pop(1)))
    runpy.run_module("kvtier", run_name="__main__")
