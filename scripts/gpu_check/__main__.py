"""The stages of `make gpu-check`. scripts/gpu-check.sh starts this in the repository's root."""

import argparse
import os
import resource
import signal
import sys
from pathlib import Path

from gpu_check.check import check
from gpu_check.stages import Stage

_BUILT_PYTHON = "build/gpu-check/bin/python"
_TEST_SECONDS = 45.0


def _stages(*, builds: bool, is_rehearsal: bool) -> list[Stage]:
    """The plainest come first, since their failures explain those of the others."""
    python = str(Path(_BUILT_PYTHON).absolute()) if builds else sys.executable
    bench = "tests.device.rehearsal" if is_rehearsal else "kvtier_bench.gpu"

    def tests(name: str, seconds: float, *paths: str) -> Stage:
        options = "-q", "--tb=short", "--continue-on-collection-errors", "-p", "gpu_check.plugin"
        command = [python, "-m", "pytest", *options, *paths]
        return Stage(name, seconds, command, test_seconds=_TEST_SECONDS)

    def part(name: str, seconds: float) -> Stage:
        return Stage(name, seconds, [python, "-m", bench, name, "{events}"])

    # With no GPU, all of tests/gpu is skipped.
    stand_in_tests = ["tests/memory/test_pinning.py"] if is_rehearsal else []
    machine = [sys.executable, "-m", "gpu_check.machine", "{events}"]
    install = [Stage("install", 60, ["scripts/gpu-check.sh", "install"], is_needed=True)]
    return [
        Stage("machine", 30, machine, is_needed=True),
        *(install if builds else []),
        tests("copy-tests", 60, "tests/gpu", *stand_in_tests),
        part("host-tier", 35),
        part("gpu-tier", 30),
        part("overlap", 45),
        part("conversation", 70),
        part("start", 50),
        tests("daemon-tests", 140, "tests/device"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser("scripts/gpu-check.sh")
    parser.add_argument("stages", nargs="*", help="run only these, after machine and install")
    parser.add_argument("--rehearse", action="store_true", help="use the stand-in device")
    parser.add_argument("--seconds", type=float, default=540, help="the time for all stages")
    arguments = parser.parse_args()
    builds = Path(sys.prefix) != Path(".venv").absolute()
    stages = _stages(builds=builds, is_rehearsal=arguments.rehearse)
    names = [stage.name for stage in stages]
    if unknown := set(arguments.stages) - set(names):
        parser.error(f"{min(unknown)!r} is not one of the stages: {', '.join(names)}")
    if not arguments.seconds > 0:
        parser.error(f"--seconds is {arguments.seconds}; expected more than 0")
    chosen = [one for one in stages if one.is_needed or one.name in (arguments.stages or names)]
    out = Path(os.environ.get("OUT") or os.environ.get("RESULTS") or "results")
    os.environ["TEST_DEVICE"] = "late" if arguments.rehearse else "cuda"
    os.environ["HF_HUB_OFFLINE"] = "1"
    # The core of a process that maps an arena would fill the disk.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("gpu-check: terminated"))
    sys.exit(not check(chosen, out, arguments.seconds, is_rehearsal=arguments.rehearse))


if __name__ == "__main__":
    main()
