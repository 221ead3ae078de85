"""The soak's daemon, through its many lives on one folder and one pair of addresses."""

import contextlib
import random
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from google.protobuf.message import Message

import kvtier
from kvtier.wire.address import parse_address
from kvtier.wire.deadline import Deadline
from kvtier.wire.rpc.channel import Channel, Response
from kvtier.wire.v1 import admin_pb2 as pb
from kvtier_bench.daemon import spawn
from kvtier_bench.s3_faults import FaultyProxy
from kvtier_bench.soak.record import Record, Violation

PATIENCE_SECONDS = 90.0
"""For a start, a stop, or anything else that must come about once the faults allow it."""

# The sessions have about twice as much KV as fits the drives, so every tier turns over.
_SETTINGS = {
    "host_memory": "16MiB",
    "disk_size": "16MiB",
    "s3_size": "128MiB",
    "lease_timeout": "2s",
    "shutdown_timeout": "5s",
}
_VARIED = {
    "policy": ["learned", "lru"],
    "write_delay": ["0s", "0.5s"],
    "disk_compression": ["on", "auto"],
    "s3_compression": ["on", "auto"],
    "disk_size": ["16MiB"] * 5 + ["10MiB"],
}


class Node:
    def __init__(
        self, places: Mapping[str, object], log: Path, proxy: FaultyProxy, record: Record
    ) -> None:
        self.data_dir = Path(str(places["data_dir"]))
        self.drives = [Path(path) for path in str(places["disk_dirs"]).split(",")]
        self.log = log
        self.turn = threading.RLock()
        """Held by whoever stops, ends or starts the daemon."""
        self.start_seconds = 0.0
        self.serves_since = 0.0
        self._settings = {**_SETTINGS, **places}
        self._proxy = proxy
        self._record = record
        self._channel = Channel(parse_address(str(places["listen"]).split(",")[0]))
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int:
        return self._process.pid if self._process else 0

    def call(self, request: Message, response: type[Response], seconds: float = 30.0) -> Response:
        return self._channel.call(request, response, Deadline.after(seconds))

    def status(self) -> pb.Status:
        return self.call(pb.GetStatusRequest(), pb.Status)

    def insist(self, what: str, attempt: Callable[[], object]) -> None:
        """Repeat the attempt until it gives something true, and raises nothing that may pass."""
        deadline, reason = Deadline.after(PATIENCE_SECONDS), ""
        while deadline.left_seconds:
            try:
                if attempt():
                    return
            except (kvtier.Unavailable, kvtier.Overloaded) as error:
                reason = f": {error}"
            self._record.sleep(0.1)
        raise Violation("hang", f"waited {PATIENCE_SECONDS:g} s in vain for {what}{reason}")

    def flush(self) -> None:
        self.insist("a flush", lambda: self.call(pb.FlushRequest(), pb.FlushResponse))

    def spawn(self, rng: random.Random | None = None) -> None:
        """With `rng`, some settings are drawn. Otherwise those are the defaults."""
        varied = {key: rng.choice(values) for key, values in _VARIED.items()} if rng else {}
        self._process = spawn(self._settings | varied, self.log)
        self._record.note("daemon spawned", pid=self.pid, **varied)

    def start(self, rng: random.Random | None = None) -> None:
        began_at, refusals = time.monotonic(), self._proxy.spoiled["403"]

        def is_serving() -> bool:
            nonlocal refusals
            # It rightly refuses to start on a bucket that refuses its keys.
            if (
                self._process
                and self._process.poll() == 1
                and self._proxy.spoiled["403"] > refusals
            ):
                refusals = self._proxy.spoiled["403"]
                self.spawn(rng)
            self.check_alive()
            return self.status().pid == self.pid

        self.spawn(rng)
        self.insist("the daemon to start", is_serving)
        self.serves_since = time.monotonic()
        self.start_seconds = self.serves_since - began_at
        self._record.note("daemon serves", seconds=round(self.start_seconds, 3))
        self._record.count("daemon_starts")

    def check_alive(self) -> None:
        if self._process and (code := self._process.poll()) is not None:
            raise Violation("crash", f"the daemon exited by itself, with {code}")

    def kill(self) -> None:
        self._record.note("daemon killed", pid=self.pid)
        self._end(signal.SIGKILL)
        self._record.count("kills.daemon")

    def terminate(self) -> None:
        self._record.note("daemon terminated", pid=self.pid)
        if code := self._end(signal.SIGTERM):
            raise Violation("crash", f"on SIGTERM the daemon exited with {code}")

    def abort(self) -> None:
        """End it, with its stacks in its log."""
        with contextlib.suppress(Violation):
            self._end(signal.SIGABRT)

    def _end(self, number: signal.Signals) -> int:
        if (process := self._process) is None:
            return 0
        process.send_signal(number)
        try:
            process.wait(PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            raise Violation("hang", f"the daemon did not end on {number.name}") from None
        self._process = None
        return process.returncode

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        assert self._process is not None
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def close(self) -> None:
        self._end(signal.SIGKILL)
        self._channel.close()
