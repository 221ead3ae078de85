"""A daemon of the benchmark's own, in another process and a private folder."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from google.protobuf.message import Message

import kvtier
from kvtier.wire.address import parse_address
from kvtier.wire.deadline import Deadline
from kvtier.wire.rpc.channel import Channel, Response
from kvtier.wire.security.credentials import Credentials
from kvtier.wire.v1 import admin_pb2 as pb
from kvtier_bench.errors import BenchError, require

TIMEOUT_SECONDS = 600.0
_START_SECONDS = 120.0
_LOG_TAIL_CHARACTERS = 2000


@contextlib.contextmanager
def private_folder(parent: Path) -> Iterator[Path]:
    """A new folder on the disk of `parent`, which is deleted on leaving."""
    try:
        folder = tempfile.TemporaryDirectory(prefix="kvtier-bench-", dir=parent)
    except OSError as error:
        raise BenchError(
            f"can't make a folder in {parent}: {error.strerror}; choose another with --folder"
        ) from None
    with folder as name:
        yield Path(name).absolute()


class Daemon:
    """Made by `launch`."""

    def __init__(self, pid: int, address: str, data_dir: Path, admin_token: str = "") -> None:
        self.pid = pid
        self.address = address
        self.data_dir = data_dir
        self.disk_dir = data_dir / "kv"
        """The files that `disk_size` bounds. Histories have a quota of their own."""
        self.channel = Channel(parse_address(address), Credentials(admin_token))

    def client(self) -> kvtier.Client:
        return kvtier.Client(self.address, timeout=TIMEOUT_SECONDS)

    def call(self, request: Message, response: type[Response]) -> Response:
        return self.channel.call(request, response, Deadline.after(TIMEOUT_SECONDS))

    def status(self) -> pb.Status:
        return self.call(pb.GetStatusRequest(), pb.Status)

    def counters(self) -> Counter[str]:
        return Counter(dict(self.status().counters))

    def flush(self) -> None:
        self.call(pb.FlushRequest(), pb.FlushResponse)

    def move(self, session_id: str, tier: str) -> None:
        self.call(pb.MoveSessionRequest(session=session_id, tier=tier), pb.SessionDetail)

    def drive_read_bytes(self) -> int:
        """What the kernel has fetched from block devices for it and for its drives' indexes."""
        return sum(_proc_field(pid, "io", "read_bytes") for pid in family(self.pid))

    def anonymous_bytes(self) -> int:
        """RssAnon, with its drives' indexes. The host tier is shared memory, and no part of it."""
        return sum(_proc_field(pid, "status", "RssAnon") for pid in family(self.pid)) * 1024


def family(pid: int) -> list[int]:
    """A daemon, and then its children, each of which has one drive's index open."""
    pids = [pid]
    for file in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # The thread has ended.
            pids += map(int, file.read_text().split())
    return list(dict.fromkeys(pids))


def _proc_field(pid: int, file: str, name: str) -> int:
    fields = Path(f"/proc/{pid}/{file}").read_text().split()
    require(f"{name}:" in fields, f"the daemon has exited, or this kernel does not report {name}")
    return int(fields[fields.index(f"{name}:") + 1])


def spawn(
    settings: Mapping[str, object],
    log: Path,
    module: Sequence[str] = ("kvtier",),
    enter: Sequence[str] = (),
) -> subprocess.Popen[bytes]:
    """Start a daemon with these settings, by key, and none of the user's. It appends to `log`."""
    env = {key: text for key, text in os.environ.items() if not key.startswith("KVTIER_")}
    # A benchmark writes in minutes what a small drive's budget allows in hours.
    env["KVTIER_DISK_WRITES_PER_DAY"] = "unlimited"
    env |= {f"KVTIER_{key.upper()}": str(value) for key, value in settings.items()}
    # With faulthandler, a crash or a SIGABRT leaves every thread's stack in the log.
    command = [*enter, sys.executable, "-P", "-X", "faulthandler", "-m", *module, "serve"]
    with log.open("a") as file:
        return subprocess.Popen(command, env=env, stdout=file, stderr=subprocess.STDOUT)


@contextlib.contextmanager
def launch(
    parent: Path, module: Sequence[str] = ("kvtier",), admin_token: str = "", /, **settings: object
) -> Iterator[Daemon]:
    """`spawn` in a private folder, and wait until it serves. Leaving ends the daemon."""
    with contextlib.ExitStack() as cleanup:
        folder = cleanup.enter_context(private_folder(parent))
        # Apart from the data, whose path may be too long for a socket.
        sockets = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="kvtier-bench-"))
        places = {"data_dir": folder / "data", "listen": f"unix://{sockets}/sock"}
        # The learned policy may decline a write, and a measurement needs every byte moved.
        settings = {**places, "policy": "lru", **settings}
        log = folder / "log"
        process = spawn(settings, log, module)
        cleanup.callback(process.wait)
        # SIGTERM would have it write out KV that is about to be deleted.
        cleanup.callback(process.kill)
        address = str(settings["listen"]).split(",")[0]
        daemon = Daemon(process.pid, address, Path(str(settings["data_dir"])), admin_token)
        cleanup.callback(daemon.channel.close)
        try:
            _wait_to_serve(daemon, process)
            yield daemon
        except (BenchError, kvtier.Error) as error:
            tail = log.read_text(errors="replace")[-_LOG_TAIL_CHARACTERS:].rstrip()
            raise BenchError(f"{error}\nThe daemon's log ends:\n{tail}") from error


def _wait_to_serve(daemon: Daemon, process: subprocess.Popen[bytes]) -> None:
    deadline = Deadline.after(_START_SECONDS)
    while deadline.left_seconds:
        require(process.poll() is None, "the daemon did not start")
        with contextlib.suppress(kvtier.Unavailable):
            status = daemon.status()
            require(status.pid == process.pid, f"{daemon.address} is another daemon's")
            # A large host tier gets its memory in the background, which would slow a measurement.
            if not status.tiers["host"].memory.unready_bytes:
                return
        time.sleep(0.02)
    raise BenchError(f"the daemon was not ready within {_START_SECONDS:.0f} s")
