"""Runs the loads, and asks the planner through its commands, as an operator would."""

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from kvtier.planning.calibration.fit import HISTORY_SHARE
from kvtier.server.monitoring.split import Split
from kvtier_bench.chat.conversations import Conversation, Passage, Turn
from kvtier_bench.chat.endpoint import Endpoint, Reply
from kvtier_bench.chat.load import Load, drive
from kvtier_bench.daemon import TIMEOUT_SECONDS, family, private_folder
from kvtier_bench.errors import BenchError, require
from kvtier_bench.report import Progress
from kvtier_bench.service.models import make_tiny
from kvtier_bench.service.rig import Service, ServiceOptions, open_service
from kvtier_bench.sizing import traffic
from kvtier_bench.sizing.figures import Measured, Row, measured

_LAYERS, _WIDTH = 4, 256
_TOKEN_BYTES = 4 * _LAYERS * _WIDTH
_NODES, _SLOTS, _KV_TOKENS, _HOST_TOKENS = 2, 16, 8192, 16_384
_REQUESTS_PER_GAP = 9
"""To each engine at the first load. So the tiers are as full on a fast machine as on a slow one."""
_REQUESTS_PER_PREFILL = 0.38
"""The same, in the time of a first turn's prefill."""
_GOAL = 2.5
_SHARES = (0.75, 0.9, 1.1)
_EXTRA_SHARES = (1.3, 1.6, 2.0)
_SETTLE_SECONDS = 3.0
"""After a load's end, for its last requests to reach the log."""
_TRIALS = 16


class Result(NamedTuple):
    calibration: dict[str, Any]
    goal_seconds: float
    limit: float
    rows: list[Row]


def run(
    vllm: Path, seconds: float, seed: int, folder: Path, out: Path | None, progress: Progress
) -> Result:
    """The gateway's log is kept in `out`."""
    with private_folder(folder) as home:
        options = ServiceOptions(
            str(make_tiny(home / "model", _LAYERS, _WIDTH).absolute()),
            vllm,
            _NODES,
            _SLOTS,
            context_tokens=3072,
            kv_tokens=_KV_TOKENS,
            daemon_settings={"host_memory": _HOST_TOKENS * _TOKEN_BYTES, "disk_size": 0},
            tenants=(),
            is_fleet=False,
            has_prometheus=False,
        )
        with open_service(options, home, progress) as service:
            _pin_engines(service)
            try:
                return _Run(service, home, seed, progress).check(seconds)
            finally:
                if out is not None:
                    shutil.copyfile(service.request_log, out / "sizing-requests.jsonl")


def _pin_engines(service: Service) -> None:
    """To cores of their own, so that one slows the other no more than it would on a GPU."""
    cores = sorted(os.sched_getaffinity(0))
    require(len(cores) >= _NODES, f"it takes {_NODES} cores, one for each engine")
    for number, node in enumerate(service.nodes):
        for pid in family(node.engine.pid):
            for thread in Path(f"/proc/{pid}/task").iterdir():
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread.name), cores[number::_NODES])


class _Run:
    def __init__(self, service: Service, home: Path, seed: int, progress: Progress) -> None:
        self._service, self._seed, self._progress = service, seed, progress
        self._file = home / "calibration.json"
        self._endpoint = Endpoint(f"{service.url}/v1", TIMEOUT_SECONDS)
        self._load = Load(service.model, 256, True, {"ignore_eos": True})
        self._first_rate = _NODES * _REQUESTS_PER_PREFILL / self._prefill_seconds()

    def check(self, seconds: float) -> Result:
        # It is the slowest load, and every prediction rests on it.
        (first,) = self._measure("first", [self._first_rate], 1.5 * seconds)
        worker = "--kv-memory", _KV_TOKENS * _TOKEN_BYTES, "--max-batch", _SLOTS
        calibration = self._admin(
            "calibrate", self._service.request_log, *worker, "--out", self._file
        )
        goal = _GOAL * first.ttft_p90_seconds
        plan = self._plan(first.requests_per_second, goal)
        rows = [Row("calibration", self._first_rate, plan, first)]
        limit = plan["most_requests_per_second"]
        rates = [share * limit for share in _SHARES + _EXTRA_SHARES]
        plans = [self._plan(rate, goal) for rate in rates]
        said = ", ".join(
            f"{it['hit_ratio']:.1%} at {rate:.2f}" for rate, it in zip(rates, plans, strict=True)
        )
        self._progress(f"predicted: {goal:.3g} s breaks at {limit:.2f} a second; hits of {said}")
        for step, one in enumerate(self._measure("later", rates, seconds)):
            kind = "prediction" if step < len(_SHARES) else "extra"
            rows.append(Row(kind, rates[step], plans[step], one))
            if step + 1 >= len(_SHARES) and one.ttft_p90_seconds > goal:
                break
        return Result(calibration, goal, limit, rows)

    def _prefill_seconds(self) -> float:
        """Of first turns, one at a time. The earlier half warms the engines up."""
        names = [f"trial-{self._seed}-{number}" for number in range(_TRIALS)]
        turns = ([Turn([Passage(name, traffic.FIRST_TOKENS)], 2)] for name in names)
        trials = [Conversation(*pair, traffic.SYSTEM) for pair in zip(names, turns, strict=True)]
        times = []
        for outcome in drive(self._endpoint, trials, replace(self._load, concurrency=1)):
            if not isinstance(outcome.result, Reply):
                raise BenchError(f"a trial request failed: {outcome.result}")
            times.append(outcome.result.first_token_seconds or 0.0)
        return statistics.median(times[_TRIALS // 2 :])

    def _measure(self, name: str, rates: Sequence[float], seconds: float) -> Iterator[Measured]:
        """One load after the other, with no pause."""
        gap = _NODES * _REQUESTS_PER_GAP / self._first_rate
        planned = traffic.stepped(f"{name}-{self._seed}", rates, gap, seconds)
        began, outcomes = time.time(), drive(self._endpoint, planned, self._load)

        def play(until: float) -> None:
            """Until a request that was sent after that time has ended."""
            next((it for it in outcomes if began + it.sent_seconds >= until), None)

        for step, rate in enumerate(rates):
            self._progress(f"{rate:.2f} requests a second for {seconds:g} s")
            since, until = (began + (step + share) * seconds for share in (HISTORY_SHARE, 1))
            play(since)
            before = self._counters()
            play(until)
            split = Split.of(self._counters() - before)
            play(until + _SETTLE_SECONDS)
            one = measured(
                self._service.requests(), since, until, split.engine / max(split.total, 1)
            )
            self._progress(f"hit ratio {one.hit_ratio:.1%}, p90 {one.ttft_p90_seconds:.3g} s")
            yield one

    def _counters(self) -> Counter[str]:
        return sum((node.daemon.counters() for node in self._service.nodes), Counter())

    def _plan(self, rate: float, goal_seconds: float) -> dict[str, Any]:
        goals = "--ttft", f"{goal_seconds:.6f}s", "--tpot", "10s"
        fleet = "--calibration", self._file, "--gpus", _NODES, "--rate", rate
        check: dict[str, Any] = self._admin("plan", *fleet, *goals)["check"]
        return check

    def _admin(self, *words: object) -> dict[str, Any]:
        model = "--model", self._service.model, "--dtype", "fp32"
        tiers = "--host-memory", _HOST_TOKENS * _TOKEN_BYTES, "--disk-size", 0, "--s3-size", 0
        command = [Path(sys.executable).with_name("kvtier-admin"), *words, *model, *tiers, "--json"]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
        require(not done.returncode, f"kvtier-admin {words[0]} failed: {done.stderr.strip()}")
        answer: dict[str, Any] = json.loads(done.stdout)
        return answer
