"""Shares the time among the stages, and keeps the report up to date."""

import sys
import tarfile
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from gpu_check import report
from gpu_check.stages import Result, Stage, StageRun


def limit_seconds(stages: Sequence[Stage], left_seconds: float) -> float:
    """For the first stage: up to twice its share, while the others keep most of theirs."""
    share = stages[0].expected_seconds / sum(stage.expected_seconds for stage in stages)
    return left_seconds * min(2 * share, share + (1 - share) / 3)


def check(stages: Sequence[Stage], out: Path, seconds: float, *, is_rehearsal: bool) -> bool:
    """The report is whole after each stage, in case the check itself is killed."""
    deadline = time.monotonic() + seconds
    results = [Result(stage.name) for stage in stages]
    out.mkdir(parents=True, exist_ok=True)
    report.write(out, results, is_rehearsal=is_rehearsal)
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        for at, stage in enumerate(stages):
            limit = limit_seconds(stages[at:], deadline - time.monotonic())
            result = results[at] = StageRun(stage, folder, limit).run()
            report.write(out, results, is_rehearsal=is_rehearsal)
            _archive(folder, out / "gpu-check-logs.tar.gz")
            print(f"gpu-check: {stage.name}: {result.outcome} ({result.seconds:.0f} s)", flush=True)
            if stage.is_needed and result.outcome != "passed":
                print(result.log_tail, file=sys.stderr)
                break
    print(f"\n{report.summary(results, is_rehearsal=is_rehearsal)}\n\nSee {out / 'gpu-check.md'}")
    return report.has_passed(results)


def _archive(folder: Path, archive: Path) -> None:
    with tarfile.open(archive, "w:gz", compresslevel=3) as opened:
        for file in sorted([*folder.glob("*.log"), *folder.glob("*.trace.json")]):
            opened.add(file, file.name)
