"""The workers as the soak sees them: processes that take orders, and may be stopped or killed."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Literal, NamedTuple

from kvtier_bench.soak.orders import CALL_SECONDS, SPECS, Answer, Order
from kvtier_bench.soak.record import Record, Violation

THREADS = 2
HANG_SECONDS = 4 * CALL_SECONDS
"""For one call. A save by layers may use its time-out twice; the rest is for a busy machine."""
_START_SECONDS = 60.0
_TICK_SECONDS = 0.25


class Route(NamedTuple):
    name: Literal["local", "bulk", "streams"]
    address: str
    has_gpu: bool = False


class Process:
    """One life of a worker. Each of its threads has a line, which takes one order at a time."""

    def __init__(self, route: Route, log: Path) -> None:
        self.is_killed = False
        self.is_stopped = False
        self.calls: set[Connection] = set()
        """The lines whose threads are inside kvtier. After a kill, those that were."""
        self.calling = threading.Event()
        ours, theirs = zip(*(Pipe() for _ in range(THREADS)), strict=True)
        self._lines: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        for line in ours:
            self._lines.put(line)
        descriptors = [line.fileno() for line in theirs]
        transport = "streams" if route.name == "streams" else "auto"
        command = [sys.executable, "-P", "-m", "kvtier_bench.soak.engine", route.address, transport]
        command += ["cupy" if route.has_gpu else "numpy", *map(str, descriptors)]
        env = {key: text for key, text in os.environ.items() if not key.startswith("KVTIER_")}
        # Otherwise glibc keeps freed buffers, some MiB in each arena, which would drown out a leak.
        env["MALLOC_MMAP_THRESHOLD_"] = "65536"
        with log.open("a") as file:
            self._popen = subprocess.Popen(
                command, env=env, stdout=file, stderr=file, pass_fds=descriptors
            )
        self.pid = self._popen.pid
        for line in theirs:
            line.close()

    def ask(self, order: Order) -> Answer:
        line = self._lines.get()
        try:
            line.send_bytes(json.dumps(vars(order)).encode())
            self._receive(line, _START_SECONDS)
            self.calls.add(line)
            self.calling.set()
            answer = Answer(**json.loads(self._receive(line, HANG_SECONDS)))
            self.calls.remove(line)
        except (EOFError, OSError):
            if self.is_killed:
                return Answer(error="Killed")
            raise Violation("crash", f"it exited with {self._popen.wait()}") from None
        finally:
            self._lines.put(line)
        return answer

    def _receive(self, line: Connection, seconds: float) -> bytes:
        """Only the time counts in which the process was allowed to run."""
        left_seconds = seconds
        while not line.poll(_TICK_SECONDS):
            left_seconds -= 0 if self.is_stopped else _TICK_SECONDS
            if left_seconds <= 0:
                self.is_killed = True
                self._popen.send_signal(signal.SIGABRT)  # Its stacks go to its log.
                with suppress(subprocess.TimeoutExpired):
                    self._popen.wait(CALL_SECONDS)
                raise Violation("hang", f"no answer came in {seconds:g} s")
        return line.recv_bytes()

    def stop(self) -> None:
        self.is_stopped = True
        self._popen.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._popen.send_signal(signal.SIGCONT)
        self.is_stopped = False

    def kill(self) -> None:
        """Returns once all that it had answered has been read."""
        self.is_killed = True
        self._popen.kill()
        self._popen.wait()
        for line in [self._lines.get() for _ in range(THREADS)]:
            line.close()
            self._lines.put(line)


class Worker:
    def __init__(self, number: int, route: Route, folder: Path, record: Record) -> None:
        self.name = f"worker-{number}-{route.name}"
        self.route = route
        self._log = folder / f"{self.name}.log"
        self._record = record
        self.process = Process(route, self._log)

    def ask(self, order: Order) -> Answer:
        """Both the order and its answer go on record, in this process, which no fault hits."""
        record, began_at = self._record, round(time.time(), 3)
        what = {"worker": self.name, "began": began_at, "order": _brief(order)}
        try:
            answer = self.process.ask(order)
        except Violation as violation:
            raise Violation(violation.kind, f"{self.name}: {violation}, on {what}") from None
        record.note("call", **what, answer=_brief(answer))
        record.count(f"calls.{order.call}")
        if answer.error:
            record.count(f"errors.{answer.error}")
        for tier, tokens in answer.by_tier.items():
            record.count(f"hit_tokens.{tier}", tokens)
            record.count(f"transport_tokens.{self.route.name}", tokens)
        if SPECS[order.model].state:
            record.count("snapshots_loaded", bool(answer.by_tier))
        record.count("recomputed_tokens", answer.recomputed)
        return answer

    def restart(self) -> None:
        self.close()
        self.process = Process(self.route, self._log)

    def close(self) -> None:
        self.process.kill()


def wait_for_a_call(workers: Sequence[Worker], record: Record) -> None:
    """Return as one of them enters kvtier, so that a fault can be aimed there. Or give up."""
    for worker in workers:
        worker.process.calling.clear()
    give_up_at = time.monotonic() + CALL_SECONDS
    while time.monotonic() < give_up_at and not any(w.process.calling.is_set() for w in workers):
        record.sleep(0.001)


def _brief(message: Order | Answer) -> dict[str, object]:
    """Its fields that are set, with lengths in place of long values."""
    fields = vars(message) | vars(message).get("options", {})
    return {
        key: len(value) if key in ("tokens", "metadata") else value
        for key, value in fields.items()
        if (value or key == "if_version") and key != "options"
    }
