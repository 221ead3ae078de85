"""All that a soak runs on: a disk, a bucket behind a proxy, the daemon and the workers."""

import contextlib
import random
import socket
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import boto3

from kvtier.memory.gpu.device import DeviceError
from kvtier.memory.gpu.devices import device_uuids
from kvtier_bench.s3_faults import FaultyProxy
from kvtier_bench.s3_server import moto_server
from kvtier_bench.soak.disk import small_disk
from kvtier_bench.soak.ledger import Ledger
from kvtier_bench.soak.node import Node
from kvtier_bench.soak.record import Record
from kvtier_bench.soak.traffic import MODELS, Caller
from kvtier_bench.soak.workers import Route, Worker

BUCKET = "kvtier-bench"
PREFIX = "soak/"
_DRIVES = 3


@dataclass
class Rig:
    record: Record
    disk: Path
    s3: Any
    """A boto3 client that goes around the proxy."""
    proxy: FaultyProxy
    node: Node
    workers: list[Worker]
    ledger: Ledger
    tiers: list[str]

    @property
    def mortals(self) -> list[Worker]:
        return self.workers[::2]

    @property
    def veterans(self) -> list[Worker]:
        """Never killed, so that a leak in them shows."""
        return self.workers[1::2][:3]

    def caller(self, rng: random.Random, worker: Worker | None = None) -> Caller:
        return Caller(worker or self.veterans[0], self.node, self.ledger, rng, self.record)


def _has_gpu() -> bool:
    try:
        return bool(device_uuids())
    except DeviceError:
        return False


@contextlib.contextmanager
def open_rig(folder: Path, disk: Path | None, workers: int, record: Record) -> Iterator[Rig]:
    """The daemon is not started yet. Logs go into `folder`."""
    with contextlib.ExitStack() as cleanup:
        # Apart from `folder`, whose path may be too long for a socket.
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="kvtier-bench-")))
        disk = cleanup.enter_context(small_disk(disk, scratch))
        endpoint = cleanup.enter_context(moto_server())
        s3 = boto3.session.Session().client("s3", endpoint_url=endpoint)
        cleanup.callback(s3.close)
        proxy = cleanup.enter_context(FaultyProxy(endpoint))
        # Bound but not listening: the daemon can have the port, and no stranger gets it meanwhile.
        kept = cleanup.enter_context(socket.socket())
        kept.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        kept.bind(("127.0.0.1", 0))
        unix, tcp = f"unix://{scratch}/sock", f"127.0.0.1:{kept.getsockname()[1]}"
        has_gpu = _has_gpu()
        places = {
            "data_dir": disk / "data",
            "disk_dirs": ",".join(str(disk / f"drive-{number}") for number in range(_DRIVES)),
            "listen": f"{unix},{tcp}",
            "gpu_memory": "16MiB" if has_gpu else 0,
            "s3": f"s3://{BUCKET}/{PREFIX}",
            "s3_endpoint": proxy.endpoint,
        }
        node = Node(places, folder / "daemon.log", proxy, record)
        cleanup.callback(node.close)
        routes = [Route("local", unix, has_gpu), Route("bulk", tcp), Route("streams", tcp)]
        tiers = ["gpu"] * has_gpu + ["host", "disk", "s3"]
        rig = Rig(record, disk, s3, proxy, node, [], Ledger(MODELS), tiers)
        for number in range(workers):
            worker = Worker(number, routes[number % len(routes)], folder, record)
            cleanup.callback(worker.close)
            rig.workers.append(worker)
        yield rig
