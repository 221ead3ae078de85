"""A soak from start to end: a stretch of many daemons, a stretch of one, and the last checks."""

import contextlib
import random
import resource
import shutil
import tempfile
import threading
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import kvtier
from kvtier_bench.report import Progress
from kvtier_bench.soak import checks, leaks
from kvtier_bench.soak.faults import FAULTS, Hand, lose_disk
from kvtier_bench.soak.record import Over, Record, Violation
from kvtier_bench.soak.rig import Rig, open_rig
from kvtier_bench.soak.workers import THREADS

_FULL_SECONDS = 300.0
"""A run that is shorter has shorter faults, and shorter gaps between them."""
_GAP_SECONDS = {"stops": 6.0, "daemon": 20.0, "s3": 16.0, "storage": 10.0}
_AIM_SECONDS = 1.5
_STARTS_PER_LIFE = 3
"""A daemon serves for this many times as long as its start took, before a fault may end it."""
_MOST_TRIES = 15
_RETRY_SECONDS = 0.5
"""After a fault's first miss, and more after each. Another fault may be in its way."""
_REPORT_SECONDS = 30.0


@dataclass(frozen=True)
class Plan:
    seconds: float
    kills: int
    workers: int
    seed: int
    faults: Sequence[str]
    disk: Path | None = None

    @property
    def judges_leaks(self) -> bool:
        return self.seconds / 2 >= leaks.LEAST_SECONDS


class _Soak:
    def __init__(self, plan: Plan, rig: Rig, progress: Progress) -> None:
        self.samples: defaultdict[str, list[leaks.Use]] = defaultdict(list)
        self.counters: dict[int, Counter[str]] = {}
        """Those of each daemon, as last seen."""
        self._plan, self._rig, self._record, self._progress = plan, rig, rig.record, progress
        self._scale = min(1.0, plan.seconds / _FULL_SECONDS)
        self._is_steady = False

    def run(self) -> None:
        rig, node, calm = self._rig, self._rig.node, threading.Event()
        node.start(self._rng("start"))
        traffic = [
            partial(rig.caller(self._rng(worker.name, thread), worker).converse, calm.is_set)
            for worker in rig.workers
            for thread in range(THREADS)
        ]
        with self._beside([*traffic, partial(self._watch, calm)]):
            self._progress("first stretch: every fault")
            self._stretch(self._plan.faults, self._plan.kills // 2)
            with node.turn:
                node.terminate()
                node.start()
            self._progress("second stretch: one daemon, and the faults that leave it alive")
            self._is_steady = True
            sparing = [name for name in self._plan.faults if FAULTS[name].spares_daemon]
            self._stretch(sparing, self._plan.kills)
            self._wait_for_hits()
            calm.set()
        self._progress("the last checks")
        self._conclude()

    def _rng(self, *name: object) -> random.Random:
        return random.Random(f"{self._plan.seed} {name}")

    @contextlib.contextmanager
    def _beside(self, jobs: Sequence[Callable[[], None]]) -> Iterator[None]:
        """Run each on a thread, and wait for them all on leaving."""
        threads = [threading.Thread(target=self.guard, args=(job,), daemon=True) for job in jobs]
        for thread in threads:
            thread.start()
        try:
            yield
        except Violation as violation:
            self._record.violate(violation)
        except BaseException:
            self._record.over.set()
            raise
        finally:
            for thread in threads:
                thread.join()
        self._record.sleep(0)

    def guard(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Over:
            pass
        except Violation as violation:
            self._record.violate(violation)
        except Exception:  # noqa: BLE001  A thread that died unseen would pass for a clean run.
            self._record.violate(Violation("crash", traceback.format_exc()))

    def _stretch(self, names: Sequence[str], kills: int) -> None:
        """It goes on past its time until each fault has bitten, and the kills are made."""
        end = time.monotonic() + self._plan.seconds / 2
        threads = {FAULTS[name].thread for name in names}
        jobs = [
            partial(self._deal, [n for n in names if FAULTS[n].thread == thread], end, kills)
            for thread in threads
        ]
        with self._beside(jobs):
            self._record.sleep(self._plan.seconds / 2)

    def _deal(self, names: Sequence[str], end: float, kills: int) -> None:
        record, thread = self._record, FAULTS[names[0]].thread
        hand = Hand(self._rig, self._rng(thread, self._is_steady), self._scale)
        if thread == "kills":
            gap_seconds = max(0.1, self._plan.seconds / max(1, self._plan.kills) - _AIM_SECONDS)
        else:
            gap_seconds = _GAP_SECONDS[thread] * self._scale

        def is_due(name: str) -> bool:
            is_short = name == "kill-worker" and record["kills.workers"] < kills
            return time.monotonic() < end or is_short or not record[f"bit.{name}"]

        while deck := [name for name in names if is_due(name) for _ in range(FAULTS[name].weight)]:
            for name in filter(is_due, hand.rng.sample(deck, len(deck))):
                record.sleep(gap_seconds * hand.rng.uniform(0.2, 1.8))
                if not FAULTS[name].spares_daemon:
                    self._let_daemon_serve()
                record.note("fault begins", name=name)
                has_bitten = FAULTS[name].deal(hand)
                record.note("fault ends", name=name, bit=has_bitten)
                record.count(f"dealt.{name}")
                record.count(f"bit.{name}", has_bitten)
                if not record[f"bit.{name}"]:
                    if (tries := record[f"dealt.{name}"]) >= _MOST_TRIES:
                        raise Violation("untested", f"{name} did not bite in {tries} tries")
                    record.sleep(tries * _RETRY_SECONDS)

    def _let_daemon_serve(self) -> None:
        """On a slow machine it would mostly be starting, and most calls would test nothing."""
        node = self._rig.node
        while True:
            with node.turn:
                due_at = node.serves_since + _STARTS_PER_LIFE * self._scale * node.start_seconds
            if time.monotonic() >= due_at:
                return
            self._record.sleep(due_at - time.monotonic())

    def _wait_for_hits(self) -> None:
        rig = self._rig
        transports = [worker.route.name for worker in rig.workers]
        missing = partial(checks.hits, self._record, rig.tiers, transports)
        try:
            rig.node.insist("hits", lambda: not missing())
        except Violation:
            raise Violation("untested", f"no hit came by {', '.join(missing())}") from None

    def _watch(self, calm: threading.Event) -> None:
        rig, record, reported_at = self._rig, self._record, time.monotonic()
        while not calm.is_set():
            record.sleep(1.0)
            rig.proxy.requests.clear()
            if rig.node.turn.acquire(blocking=False):
                try:
                    rig.node.insist("the daemon's status", self._read_counters)
                    self._sample()
                finally:
                    rig.node.turn.release()
            if time.monotonic() - reported_at > _REPORT_SECONDS:
                reported_at = time.monotonic()
                calls, kills = (sum(record.group(name).values()) for name in ("calls", "kills"))
                self._progress(f"{calls} calls, {kills} kills")

    def _sample(self) -> None:
        """Only while a daemon serves. Without one, a worker holds no arena and few sockets."""
        rig = self._rig
        pids = {worker.name: worker.process.pid for worker in rig.veterans}
        pids |= {"daemon": rig.node.pid} if self._is_steady else {}
        for name, pid in pids.items():
            with contextlib.suppress(OSError):  # Whoever calls it next reports its death.
                self.samples[name].append(leaks.sample(pid))
        self._record.note("use", **{name: samples[-1] for name, samples in self.samples.items()})

    def _read_counters(self) -> bool:
        self._rig.node.check_alive()
        status = self._rig.node.status()
        self.counters[status.pid] = Counter(dict(status.counters))
        return True

    def _conclude(self) -> None:
        rig, node, rng = self._rig, self._rig.node, self._rng("last")
        everything = [*rig.ledger.talks, *rig.ledger.retired]
        checks.histories(rig, everything)
        checks.tiers(rig, rng)
        node.flush()
        checks.leases(node)
        checks.soundness(node, any("flip-disk" in name for name in self._plan.faults))
        self._read_counters()
        if "lose-disk" in self._plan.faults:
            lose_disk(Hand(rig, rng, self._scale))
            checks.histories(rig, rig.ledger.retired)
        node.terminate()
        checks.logs(node.log.parent)
        if self._plan.judges_leaks:
            for name, samples in self.samples.items():
                leaks.check(name, samples)


def run(plan: Plan, folder: Path, progress: Progress) -> dict[str, Any]:
    """The figures. After a violation, `evidence` names a new folder in `folder` that is kept."""
    evidence = Path(tempfile.mkdtemp(prefix="kvtier-soak-", dir=folder)).absolute()
    record, began_at, cpu_before = Record(evidence / "events.jsonl"), time.monotonic(), _cpu()
    try:
        with open_rig(evidence, plan.disk, plan.workers, record) as rig:
            soak = _Soak(plan, rig, progress)
            soak.guard(soak.run)
            if record.violations:
                _keep_data(rig, evidence)
    finally:
        record.close()
        if not record.violations:
            shutil.rmtree(evidence)
    seconds, counters = time.monotonic() - began_at, sum(soak.counters.values(), Counter[str]())
    groups = ("kills", "calls", "errors", "histories", "hit_tokens", "transport_tokens")
    return {
        "seed": plan.seed,
        "seconds": round(seconds),
        "cores": (_cpu() - cpu_before) / seconds,
        "daemon_starts": record["daemon_starts"],
        **{name: record.group(name) for name in groups},
        "recomputed_tokens": record["recomputed_tokens"],
        "snapshots_loaded": record["snapshots_loaded"],
        "faults": {
            name: {"dealt": record[f"dealt.{name}"], "bit": record[f"bit.{name}"]}
            for name in plan.faults
        },
        "daemon_counters": dict(sorted(counters.items())),
        "use": {
            name: {
                "judged": plan.judges_leaks and len(samples) >= 4,
                "quarters": [quarter._asdict() for quarter in leaks.quarters(samples)],
            }
            for name, samples in soak.samples.items()
        },
        "violations": [{"kind": one.kind, "message": str(one)} for one in record.violations],
        "evidence": str(evidence) if record.violations else None,
    }


def _keep_data(rig: Rig, evidence: Path) -> None:
    with contextlib.suppress(kvtier.Error):
        (evidence / "status.txt").write_text(str(rig.node.status()))
    rig.node.abort()
    with contextlib.suppress(OSError):
        for folder in (rig.node.data_dir, *rig.node.drives):
            shutil.copytree(folder, evidence / folder.name)


def _cpu() -> float:
    """Of this process, and of its children that have ended."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)
