"""`kvtier serve`, in a process whose drives' speed and wall clock a benchmark sets."""

import contextlib
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kvtier.cli.serve import main
from kvtier.tiers.disk.extents import ExtentFiles
from kvtier.tiers.disk.record import Rows
from kvtier_bench.daemon import Daemon, launch, private_folder

_DIALS = np.dtype(
    [("read_bytes_per_second", "f8"), ("write_bytes_per_second", "f8"), ("now", "f8")]
)


class Dials:
    """In a file that both processes map. A dial at 0 leaves the real thing alone."""

    def __init__(self, file: Path) -> None:
        self._values = np.memmap(file, _DIALS, "r+" if file.exists() else "w+", shape=1)

    def __getitem__(self, name: str) -> float:
        return float(self._values[name][0])

    def __setitem__(self, name: str, value: float) -> None:
        self._values[name][0] = value


@contextlib.contextmanager
def launch_rigged(parent: Path, **settings: object) -> Iterator[tuple[Daemon, Dials]]:
    with private_folder(parent) as folder:
        dials = Dials(folder / "dials")
        with launch(parent, [__name__, str(folder / "dials")], **settings) as daemon:
            yield daemon, dials


def _throttled(transfer: Callable[..., Any], dials: Dials, dial: str) -> Callable[..., Any]:
    """Each drive has a bandwidth of its own, which its transfers share in order of arrival."""
    lock, free_at = threading.Lock(), defaultdict[Path, float](float)

    def throttled(drive: ExtentFiles, chunks: Rows, *arguments: object) -> Any:
        seconds = int(chunks["stored_bytes"].sum()) / rate if (rate := dials[dial]) else 0.0
        with lock:
            done_at = free_at[drive.folder] = max(free_at[drive.folder], time.monotonic()) + seconds
        result = transfer(drive, chunks, *arguments)
        time.sleep(max(0.0, done_at - time.monotonic()))
        return result

    return throttled


def _rig(dials: Dials) -> None:
    for name in ("read", "write"):
        transfer = getattr(ExtentFiles, name)
        setattr(ExtentFiles, name, _throttled(transfer, dials, f"{name}_bytes_per_second"))
    real_time = time.time
    time.time = lambda: dials["now"] or real_time()


if __name__ == "__main__":
    _rig(Dials(Path(sys.argv.pop(1))))
    main()
