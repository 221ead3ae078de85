"""Runs a stage to its end or its deadline, and leaves none of its processes behind."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpu_check.events import Event, emit, read

_POLL_SECONDS = 0.2
_DEATH_SECONDS = 3.0
_TAIL_CHARACTERS = 6000
# pytest ends with these when all passed, some failed, it was told to stop, and nothing was left.
_PYTEST_CODES = ("passed", "exit status 1", "exit status 2", "exit status 5")


@dataclass(frozen=True)
class Stage:
    name: str
    expected_seconds: float
    command: Sequence[str]
    """`{events}` stands for its file of events."""
    is_needed: bool = False
    """Whether the later stages can't run if it fails."""
    test_seconds: float | None = None
    """For a pytest command: the longest that a test may take."""


@dataclass
class Result:
    name: str
    outcome: str = "not run"
    seconds: float = 0.0
    log_tail: str = ""
    facts: list[Event] = field(default_factory=list)
    figures: list[Event] = field(default_factory=list)
    tests: list[Event] = field(default_factory=list)
    profiles: list[Event] = field(default_factory=list)


class StageRun:
    def __init__(self, stage: Stage, folder: Path, limit_seconds: float) -> None:
        self._stage = stage
        self._log, self._events = folder / f"{stage.name}.log", folder / f"{stage.name}.jsonl"
        self._events.touch()
        self._began = time.monotonic()
        self._deadline = self._began + limit_seconds

    def run(self) -> Result:
        outcome = self._process() if self._stage.test_seconds is None else self._pytest()
        facts, figures, profiles = (read(self._events, k) for k in ("fact", "figure", "profile"))
        if outcome == "passed" and not all(figure["met"] for figure in figures):
            outcome = "missed a target"
        seconds, tests = time.monotonic() - self._began, self._tests()
        tail = "" if outcome in ("passed", "missed a target", "tests failed") else self._tail()
        return Result(self._stage.name, outcome, seconds, tail, facts, figures, tests, profiles)

    def _tests(self, *outcomes: str) -> list[Event]:
        latest = {test["id"]: test for test in read(self._events, "test")}
        return [test for test in latest.values() if not outcomes or test["outcome"] in outcomes]

    def _tail(self) -> str:
        """Python ends its dump of a crash with a line of some kilobytes that tells nothing."""
        lines = self._log.read_text(errors="replace").splitlines()
        kept = (line for line in lines if not line.startswith("Extension modules:"))
        return "\n".join(kept)[-_TAIL_CHARACTERS:]

    def _pytest(self) -> str:
        """Starts pytest again after each test that ends it, for as long as that gets further."""
        while True:
            done_before = len(self._tests()) - len(self._tests("not run"))
            outcome = self._process()
            lost = self._tests("running")
            for test in lost:
                found = {"outcome": outcome, "text": self._tail(), "ended_run": True}
                if outcome.startswith(("passed", "exit")):
                    found["outcome"] = "crashed (it ended pytest)"
                emit(self._events, kind="test", id=test["id"], **found)
            left = self._tests("not run")
            has_advanced = len(self._tests()) - len(left) > done_before
            if outcome == "out of time" or not (left and has_advanced):
                break
        if outcome == "out of time" or not (lost or outcome in _PYTEST_CODES):
            return outcome
        if len(self._tests("passed", "skipped")) < len(self._tests()):
            return "tests failed"
        return "passed" if self._tests("passed") else "no test ran"

    def _process(self) -> str:
        command = [part.replace("{events}", str(self._events)) for part in self._stage.command]
        env = os.environ | {"GPU_CHECK_EVENTS": str(self._events), "PYTHONFAULTHANDLER": "1"}
        with self._log.open("a") as log:
            try:
                process = subprocess.Popen(
                    command,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                print(error, file=log)
                return "did not start"
        try:
            return self._watch(process)
        finally:
            # Its daemons would keep their memory, on the GPU too.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            _wait(process, _DEATH_SECONDS)

    def _watch(self, process: subprocess.Popen[bytes]) -> str:
        size_bytes, changed_at = -1, time.monotonic()
        while (code := _wait(process, _POLL_SECONDS)) is None:
            now = time.monotonic()
            if size_bytes != (size_bytes := self._events.stat().st_size):
                changed_at = now
            has_hung = now - changed_at > (self._stage.test_seconds or float("inf"))
            if has_hung or now > self._deadline:
                # Python then logs the stack of every thread.
                process.send_signal(signal.SIGABRT)
                _wait(process, _DEATH_SECONDS)
                return "hung" if has_hung else "out of time"
        if code < 0:
            return f"crashed ({signal.strsignal(-code)})"
        return f"exit status {code}" if code else "passed"


def _wait(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    """Bounded even after a kill, which a process that is stuck in a driver ignores."""
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
