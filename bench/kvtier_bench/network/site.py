"""The soak's fleet: a host for each node, one for SeaweedFS and one for Valkey."""

import contextlib
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import kvtier
from kvtier.wire.deadline import Deadline
from kvtier_bench.daemon import Daemon, spawn
from kvtier_bench.network import skewed
from kvtier_bench.network.switch import Host, Network
from kvtier_bench.s3_server import BUCKET, find_program, seaweedfs_process, use_dummy_keys
from kvtier_bench.soak.record import Record, Violation

SPEC = kvtier.ModelSpec("soak/model", layers=2, kv_heads=2, head_dim=16, dtype="float16")
CALL_SECONDS = 5.0
POLL_SECONDS, GRACE_SECONDS = 1.0, 15.0
S3_BYTES = 16 * 2**20
S3_URL = f"s3://{BUCKET}/soak"
_PATIENCE_SECONDS = 120.0
_SETTINGS = {
    "host_memory": "4MiB",
    "disk_size": "8MiB",
    "write_delay": "0.2s",
    "policy": "lru",
    "s3": S3_URL,
    "s3_size": S3_BYTES,
    "s3_poll": POLL_SECONDS,
    "s3_grace": GRACE_SECONDS,
    "s3_compression": "off",
    "node_timeout": "5s",
    "allow_unauthenticated": True,
}


def insist(record: Record, what: str, is_done: Callable[[], object]) -> None:
    deadline = Deadline.after(_PATIENCE_SECONDS)
    while deadline.left_seconds:
        with contextlib.suppress(kvtier.Unavailable):
            if is_done():
                return
        record.sleep(0.25)
    raise Violation("hang", f"waited {_PATIENCE_SECONDS:.0f} s for {what}")


class Node:
    """Its workers reach it by a Unix socket, and all else by its host's link."""

    def __init__(self, name: str, host: Host, folder: Path, settings: dict[str, object]) -> None:
        self.name, self.host = name, host
        self._clock, self._log = folder / f"{name}.clock", folder / f"{name}.log"
        self._settings = {"data_dir": folder / name, **_SETTINGS, **settings}
        address = str(settings["listen"]).split(",")[0]
        self.admin = Daemon(0, address, folder / name)
        self.client = kvtier.Client(address, timeout=CALL_SECONDS)
        self.cache = self.client.cache(SPEC)
        self.starts = 0
        self._process: subprocess.Popen[bytes] | None = None

    def set_clock(self, ahead_seconds: float) -> None:
        skewed.set_skew(self._clock, ahead_seconds)

    def start(self) -> None:
        if self._process is None:
            self.starts += 1
            module = (skewed.__name__, str(self._clock))
            self._process = spawn(self._settings, self._log, module, self.host.enter)

    def check_alive(self) -> None:
        if (process := self._process) is not None and process.poll() is not None:
            raise Violation("crash", f"{self.name} has exited with {process.returncode}")

    def kill(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.wait()

    def close(self) -> None:
        self.kill()
        self.client.close()
        self.admin.channel.close()


class Site(NamedTuple):
    network: Network
    nodes: list[Node]
    s3: Host
    directory: Host
    endpoint: str


@contextlib.contextmanager
def open_site(count: int, seed: int, folder: Path) -> Iterator[Site]:
    """The nodes are not started yet."""
    keys = use_dummy_keys()
    with contextlib.ExitStack() as cleanup:
        network = cleanup.enter_context(Network(seed))
        s3, directory = network.add_host(), network.add_host()
        endpoint = cleanup.enter_context(seaweedfs_process(BUCKET, keys, None, *s3))
        command = [*directory.enter, find_program("valkey-server"), "--bind", directory.address]
        command += ["--protected-mode", "no", "--save", ""]
        valkey = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        cleanup.enter_context(valkey)
        cleanup.callback(valkey.kill)
        sockets = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="kvtier-bench-"))
        nodes = []
        for name in (f"node-{number}" for number in range(count)):
            settings: dict[str, object] = {"listen": f"unix://{sockets}/{name},0.0.0.0:7000"}
            settings |= {"s3_endpoint": endpoint, "directory": f"redis://{directory.address}"}
            node = Node(name, network.add_host(), folder, settings)
            nodes.append(cleanup.enter_context(contextlib.closing(node)))
        yield Site(network, nodes, s3, directory, endpoint)
