"""Filled stores, and daemons on them whose loops are timed."""

import contextlib
import os
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from signal import SIGTERM

from kvtier.memory.pages import PAGE_BYTES
from kvtier_bench import files, stopwatch
from kvtier_bench.daemon import Daemon, launch, private_folder
from kvtier_bench.errors import require
from kvtier_bench.report import Progress, milliseconds
from kvtier_bench.scale import population
from kvtier_bench.scale.population import SESSION_CHUNKS
from kvtier_bench.stats import timed, watching
from kvtier_bench.stopwatch import Gap
from kvtier_bench.targets import Row

_STALL_SECONDS = 0.1
_PROBE_SECONDS = 0.02


@dataclass(frozen=True)
class Sizes:
    """The defaults are the sizes for which the targets are set."""

    sessions: int = 100_000
    host_bytes: int = 2 * 2**30
    pressed_host_bytes: int = 128 * 2**20
    limit_bytes: int = 512 * 2**20
    samples: int = 500
    clients: int = 64
    rounds: int = 3
    round_seconds: float = 4.0


SMOKE = Sizes(
    sessions=200,
    host_bytes=256 * PAGE_BYTES,
    pressed_host_bytes=256 * PAGE_BYTES,
    limit_bytes=4 * 2**20,
    samples=2,
    clients=3,
    rounds=1,
    round_seconds=0.2,
)


@dataclass
class Timed:
    """A daemon, and what its stopwatch has written."""

    daemon: Daemon
    http: str
    gaps_file: Path

    def end(self, signal: int) -> None:
        os.kill(self.daemon.pid, signal)
        os.waitid(os.P_PID, self.daemon.pid, os.WEXITED | os.WNOWAIT)

    def stall(self, what: str, work: Callable[[], str | None], *, probed: bool = True) -> Row:
        """The loop's longest stall during the work, which may give a note on what it did.

        Unless the daemon is to end, a client makes lookups meanwhile, and the slowest is noted.
        """
        with contextlib.ExitStack() as cleanup:
            lookups = cleanup.enter_context(self._probing()) if probed else []
            began_at = time.monotonic()
            said = work()
            ended_at = time.monotonic()
        # The tick that ends the last gap may come after the work's answer.
        time.sleep(stopwatch.LEAST_SECONDS)
        gaps = [
            gap
            for gap in stopwatch.read_gaps(self.gaps_file)
            if gap.ended_at > began_at and gap.ended_at - gap.seconds < ended_at
        ] or [Gap(ended_at, stopwatch.LEAST_SECONDS, 0.0, 0.0)]
        longest = max(gaps, key=lambda gap: gap.seconds)
        most_cpu_seconds = max(gap.cpu_seconds for gap in gaps)
        notes = [
            f"ran {milliseconds(longest.cpu_seconds)}, "
            f"queued {milliseconds(longest.queued_seconds)}, "
            f"most run in any {milliseconds(most_cpu_seconds)} ms",
            f"slowest lookup {milliseconds(max(lookups))} ms" if lookups else None,
            f"took {ended_at - began_at:.1f} s",
            said,
        ]
        detail = {
            "seconds": ended_at - began_at,
            "longest": longest._asdict(),
            "most_cpu_seconds": most_cpu_seconds,
            "gaps_over_target": [gap._asdict() for gap in gaps if gap.seconds > _STALL_SECONDS],
            "slowest_lookup_seconds": max(lookups, default=None),
        }
        note = "; ".join(filter(None, notes))
        return Row(
            f"stall, {what}", longest.seconds, "at most", _STALL_SECONDS, "seconds", note, detail
        )

    @contextlib.contextmanager
    def _probing(self) -> Iterator[list[float]]:
        tokens = population.context(0).tokens
        with self.daemon.client() as client:
            cache = client.cache(population.SPEC)
            cache.lookup(tokens)

            def probe() -> float:
                time.sleep(_PROBE_SECONDS)
                return timed(lambda: cache.lookup(tokens))[1].seconds

            with watching(probe) as lookups:
                yield lookups


@dataclass
class Rig:
    sizes: Sizes
    kept: Path
    """Holds the filled stores. They are only copied from, once they are full."""
    scratch: Path
    progress: Progress

    @contextlib.contextmanager
    def serve(self, data_dir: Path, **settings: object) -> Iterator[Timed]:
        with socket.create_server(("127.0.0.1", 0)) as spare:
            http = f"127.0.0.1:{spare.getsockname()[1]}"
        usual = {"policy": "learned", "host_memory": self.sizes.host_bytes, "http": http}
        with private_folder(self.scratch) as folder:
            module = [stopwatch.__name__, str(folder / "gaps")]
            with launch(folder, module, data_dir=data_dir, **usual | settings) as daemon:
                yield Timed(daemon, http, folder / "gaps")

    def filled(self, sessions: int) -> Path:
        data_dir, mark = self.kept / str(sessions), self.kept / f"{sessions}.filled"
        if not mark.exists():
            self.progress(f"filling {data_dir}")
            with self.serve(data_dir) as one, one.daemon.client() as client:
                worker = population.worker(client)
                worker.save(population.context(0))
                one.end(SIGTERM)
            population.fill(data_dir, sessions, worker, self.progress)
            mark.touch()
        return data_dir

    def copy(self, name: str, sessions: int | None = None) -> Path:
        """A data folder with so many sessions, or else with all, as its last user left it."""
        if not (data_dir := self.scratch / name).exists():
            source = self.filled(sessions or self.sizes.sessions)
            self.progress(f"copying {source}")
            shutil.copytree(source, data_dir)
            files.drop_cached(data_dir)
        return data_dir


def require_full(daemon: Daemon, sessions: int) -> None:
    status = daemon.status()
    found = status.history.sessions, status.tiers["disk"].chunks
    wanted = sessions, sessions * SESSION_CHUNKS
    require(found == wanted, f"the store has {found} sessions and chunks on disk, not {wanted}")
