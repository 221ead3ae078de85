"""Other programs, each for the length of a `with` block."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from kvtier.wire.deadline import Deadline
from kvtier_bench.daemon import TIMEOUT_SECONDS
from kvtier_bench.errors import BenchError

_DRIVERS = "kvtier_peer_drivers"
_EXIT_SECONDS = 10.0
_LOG_TAIL_CHARACTERS = 3000
# With the last, every start would compile torch anew.
_USERS_OWN = (
    "KVTIER_",
    "LMCACHE_",
    "MC_",
    "MOONCAKE_",
    "VLLM_",
    "OTEL_",
    "PYTHONDONTWRITEBYTECODE",
)
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "VLLM_NO_USAGE_STATS": "1",
}


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        probes = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def driver(python: Path, module: str, *arguments: object) -> list[object]:
    """The command that runs a module of `drivers` under `spawn`."""
    return [python, "-m", f"{_DRIVERS}.{module}", *map(json.dumps, arguments)]


class Process:
    """Made by `spawn`. Its errors end with its log."""

    def __init__(self, name: str, process: subprocess.Popen[bytes], log: Path) -> None:
        self.name, self.pid, self._process, self._log = name, process.pid, process, log

    def fail(self, what: str) -> NoReturn:
        tail = self._log.read_text(errors="replace")[-_LOG_TAIL_CHARACTERS:].rstrip()
        raise BenchError(f"{self.name}: {what}" + (f"\nIts log ends:\n{tail}" if tail else ""))

    def kill(self) -> None:
        """With all that it has started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)

    def waiting(self) -> Iterator[None]:
        """Yields a turn to poll for as long as the process lives, and the deadline allows."""
        deadline = Deadline.after(TIMEOUT_SECONDS)
        while deadline.left_seconds:
            if self._process.poll() is not None:
                self.fail(f"it exited with the status {self._process.returncode}")
            yield
            time.sleep(0.1)
        self.fail(f"it was not ready within {TIMEOUT_SECONDS:.0f} s")

    def wait_for_port(self, port: int) -> None:
        for _ in self.waiting():
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
                return

    def ask(self, question: object = None) -> dict[str, Any]:
        """A driver's next answer. Its first needs no question."""
        questions, answers = self._process.stdin, self._process.stdout
        assert questions is not None and answers is not None
        with contextlib.suppress(BrokenPipeError):
            questions.write(b"" if question is None else f"{question}\n".encode())
        if not select.select([answers], [], [], TIMEOUT_SECONDS)[0]:
            self.fail(f"it did not answer within {TIMEOUT_SECONDS:.0f} s")
        if not (line := answers.readline()):
            self.fail("it exited")
        answer: dict[str, Any] = json.loads(line)
        if "error" in answer:
            self.fail(answer["error"])
        return answer


@contextlib.contextmanager
def spawn(
    name: str, command: Sequence[object], env: Mapping[str, str] | None = None
) -> Iterator[Process]:
    """Runs it with none of the user's settings. Leaving ends it, and all that it has started."""
    is_driver = any(str(word).startswith(f"{_DRIVERS}.") for word in command)
    inherited = {key: text for key, text in os.environ.items() if not key.startswith(_USERS_OWN)}
    with tempfile.TemporaryDirectory(prefix="kvtier-bench-") as folder:
        Path(folder, _DRIVERS).symlink_to(Path(__file__).with_name("drivers"))
        log = Path(folder, "log")
        with log.open("w") as file:
            process = subprocess.Popen(
                list(map(str, command)),
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if is_driver else file,
                stderr=file,
                cwd=folder,
                env={**inherited, **_NO_TELEMETRY, "TMPDIR": folder, **(env or {})},
                process_group=0,
            )
        with process:
            try:
                yield Process(name, process, log)
            finally:
                _end(process, is_driver)


def _end(process: subprocess.Popen[bytes], is_driver: bool) -> None:
    """Gently at first, so that it deletes what it keeps in /dev/shm."""
    try:
        assert process.stdin is not None
        process.stdin.close()
        if not is_driver:
            process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
