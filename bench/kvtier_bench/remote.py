"""Saves and restores over loopback, each timed beside a bare TCP transfer of as many bytes."""

import contextlib
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import kvtier
from kvtier_bench.daemon import TIMEOUT_SECONDS, launch, private_folder
from kvtier_bench.errors import require
from kvtier_bench.report import Progress, Table, milliseconds
from kvtier_bench.stats import Series, timed
from kvtier_bench.swap import Case
from kvtier_bench.worker import Worker

BULK, STREAMS, BULK_TLS, STREAMS_TLS = "bulk", "streams", "bulk with TLS", "streams with TLS"
TRANSPORTS = (BULK, STREAMS, BULK_TLS, STREAMS_TLS)
RESTORE, SAVE = "restore", "save"
LIMIT = "TCP recv_into"

_SENDER = """
import socket, sys
data = bytearray(b"x") * int(sys.argv[2])
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as peer:
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while peer.recv(1):
        peer.sendall(data)
"""


@contextlib.contextmanager
def tcp_limit(size_bytes: int) -> Iterator[Callable[[], float]]:
    """Seconds for another process's one `sendall` to arrive in a touched, contiguous buffer."""
    target = np.full(size_bytes, 1, np.uint8).data
    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.settimeout(TIMEOUT_SECONDS)
        arguments = map(str, (listener.getsockname()[1], size_bytes))
        sender = cleanup.enter_context(
            subprocess.Popen([sys.executable, "-c", _SENDER, *arguments])
        )
        cleanup.callback(sender.kill)
        peer = cleanup.enter_context(listener.accept()[0])

        def transfer() -> None:
            peer.sendall(b"?")
            rest = target
            while rest:
                received_bytes = peer.recv_into(rest)
                require(received_bytes > 0, "the sender of the bare TCP transfer has died")
                rest = rest[received_bytes:]

        transfer()
        yield lambda: timed(transfer)[1].seconds


def run(
    case: Case,
    repeats: int,
    folder: Path,
    progress: Progress,
    transports: Collection[str] = TRANSPORTS,
) -> list[dict[str, Any]]:
    """A row for each transport and path, from and to the host tier."""
    rows = []
    with tcp_limit(case.size_bytes) as limit, private_folder(folder) as secrets:
        for transport in transports:
            if transport in (BULK_TLS, STREAMS_TLS) and not shutil.which("openssl"):
                progress(f"{transport}: skipped, since a certificate takes the openssl command")
                continue
            progress(f"{transport}: {repeats} rounds")
            for path, series in _measure(case, transport, repeats, secrets, limit).items():
                row = {"transport": transport, "path": path, "limit": LIMIT}
                rows.append(row | series.throughput(case.size_bytes))
    return rows


def table(rows: Sequence[dict[str, Any]]) -> Table:
    return Table(
        ("transport", "path", "samples", "p50 ms", "GB/s", f"{LIMIT} GB/s", "ratio"),
        [
            (
                row["transport"],
                row["path"],
                row["samples"],
                milliseconds(row["p50_seconds"]),
                *(f"{row[key]:.2f}" for key in ("gb_per_second", "limit_gb_per_second", "ratio")),
            )
            for row in rows
        ],
        "On loopback. The limit is never encrypted. The ratio is the median of each sample's own.",
    )


def _measure(
    case: Case, transport: str, repeats: int, folder: Path, limit: Callable[[], float]
) -> dict[str, Series]:
    is_bulk = transport in (BULK, BULK_TLS)
    tls = _self_signed(folder) if transport in (BULK_TLS, STREAMS_TLS) else {}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    series = {RESTORE: Series(), SAVE: Series()}
    with (
        tempfile.TemporaryDirectory(prefix="kvtier-bench-") as sockets,
        launch(
            folder,
            listen=f"unix://{sockets}/sock,{address}",
            host_memory=case.tier_bytes,
            disk_size=0,
            **tls,
        ) as daemon,
        kvtier.Client(
            address,
            timeout=TIMEOUT_SECONDS,
            token="",
            tls_ca=tls.get("tls_cert", ""),
            tls_client_cert="",
            tls_client_key="",
            transport="auto" if is_bulk else "streams",
        ) as client,
    ):
        worker = Worker(client.cache(case.spec, timeout=TIMEOUT_SECONDS), case.tokens)
        context = worker.fresh()
        worker.save(context)
        worker.restore(context, "host")
        for _ in range(repeats):
            context = worker.fresh()
            kv, into = worker.kv(context), worker.poisoned(context)
            series[SAVE].add(worker.save(context, kv).seconds, limit())
            limit_seconds = limit()
            series[RESTORE].add(worker.restore(context, "host", into).seconds, limit_seconds)
        counter = "bulk_bytes" if is_bulk else "stream_bytes"
        due_bytes = 2 * (repeats + 1) * case.size_bytes
        # The worker can have a restore's bytes before the daemon has counted them.
        until = time.monotonic() + 5
        while (moved_bytes := daemon.counters()[counter]) < due_bytes and time.monotonic() < until:
            time.sleep(0.01)
        require(moved_bytes == due_bytes, f"{transport} moved {moved_bytes} of {due_bytes} bytes")
    return series


def _self_signed(folder: Path) -> dict[str, str]:
    files = {"tls_cert": str(folder / "daemon.crt"), "tls_key": str(folder / "daemon.key")}
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 "
        "-subj /CN=kvtier-bench -addext subjectAltName=IP:127.0.0.1"
    )
    done = subprocess.run(
        [*command.split(), "-out", files["tls_cert"], "-keyout", files["tls_key"]],
        capture_output=True,
        text=True,
    )
    require(done.returncode == 0, f"openssl made no certificate: {done.stderr}")
    return files
