"""Saves and restores over loopback, each timed beside a bare transfer of as many bytes."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import kvtier
from kvtier.wire.nixl.agent import INSTALL, find_build
from kvtier.wire.rpc.call_frames import MAX_KV_BYTES
from kvtier_bench.bare import Limit, tcp_limit, tls_limit
from kvtier_bench.daemon import TIMEOUT_SECONDS, launch, private_folder
from kvtier_bench.errors import require
from kvtier_bench.limits import MEMCPY, memcpy_limit
from kvtier_bench.report import Progress, Table, milliseconds
from kvtier_bench.stats import Series, timed
from kvtier_bench.swap import Case
from kvtier_bench.worker import Worker

BULK, STREAMS, BULK_TLS, STREAMS_TLS = "bulk", "streams", "bulk with TLS", "streams with TLS"
BUSY_TLS = "bulk with TLS, GIL busy"
RINGS = "local, with a tenant's token"
NIXL, NIXL_SHARED = "NIXL", "NIXL over shared memory"
WITHOUT_TLS = (BULK, NIXL, NIXL_SHARED, STREAMS, RINGS)
WITH_TLS = (BULK_TLS, BUSY_TLS, STREAMS_TLS)
TRANSPORTS = WITHOUT_TLS + WITH_TLS
RESTORE, SAVE = "restore", "save"
TCP_LIMIT, TLS_LIMIT = "TCP recv_into", "one native TLS stream"
_UCX = {
    NIXL: {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"},
    NIXL_SHARED: {"UCX_TLS": "sm", "UCX_NET_DEVICES": "lo", "UCX_MM_ERROR_HANDLING": "y"},
}


def run(
    case: Case,
    repeats: int,
    folder: Path,
    progress: Progress,
    transports: Collection[str] = TRANSPORTS,
) -> list[dict[str, Any]]:
    """A row for each transport and path, from and to the host tier."""
    rows = []
    for transport in transports:
        if transport in WITH_TLS and not shutil.which("openssl"):
            progress(f"{transport}: skipped, since a certificate takes the openssl command")
            continue
        if transport in _UCX and find_build() is None:
            progress(f"{transport}: skipped, since {INSTALL}")
            continue
        progress(f"{transport}: {repeats} rounds")
        with private_folder(folder) as secrets, mock.patch.dict(os.environ, _ucx(transport)):
            tls = _self_signed(secrets) if transport in WITH_TLS else {}
            with _limit(transport, case.size_bytes, tls) as (name, limit):
                measured = _measure(case, transport, repeats, secrets, tls, limit)
        for path, series in measured.items():
            row = {"transport": transport, "path": path, "limit": name}
            rows.append(row | series.throughput(case.size_bytes))
    return rows


def _ucx(transport: str) -> dict[str, str]:
    """With UCX_TLS set, as to `rc`, the first row of NIXL is the user's own set-up."""
    return {} if transport == NIXL and "UCX_TLS" in os.environ else _UCX.get(transport, {})


def table(rows: Sequence[dict[str, Any]]) -> Table:
    return Table(
        ("transport", "path", "samples", "p50 ms", "GB/s", "limit GB/s", "ratio", "limit"),
        [
            (
                row["transport"],
                row["path"],
                row["samples"],
                milliseconds(row["p50_seconds"]),
                *(f"{row[key]:.2f}" for key in ("gb_per_second", "limit_gb_per_second", "ratio")),
                row["limit"],
            )
            for row in rows
        ],
        "The ratio is the median of each sample's own. With the GIL busy, a thread runs Python "
        "without a pause during the transfer and during its limit. TCP is on loopback, and NIXL "
        "runs on it too unless UCX_TLS is set.",
    )


@contextlib.contextmanager
def _limit(transport: str, size_bytes: int, tls: dict[str, str]) -> Iterator[tuple[str, Limit]]:
    if transport == RINGS:
        memcpy = memcpy_limit(size_bytes)
        yield MEMCPY, lambda: memcpy()[MEMCPY] * size_bytes
    elif tls:
        with tls_limit(size_bytes, tls["tls_cert"], tls["tls_key"]) as limit:
            yield TLS_LIMIT, limit
    else:
        with tcp_limit(size_bytes) as limit:
            yield TCP_LIMIT, limit


def _measure(
    case: Case, transport: str, repeats: int, folder: Path, tls: dict[str, str], limit: Limit
) -> dict[str, Series]:
    is_bulk = transport not in (STREAMS, STREAMS_TLS)
    load = _busy_gil if transport == BUSY_TLS else contextlib.nullcontext
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    admin_token, token, settings = "", "", dict(tls)
    if transport == RINGS:
        admin_token, token = uuid.uuid4().hex, uuid.uuid4().hex
        (folder / "tokens").write_text(f"default admin {admin_token}\nacme worker {token}\n")
        settings["tokens_file"] = str(folder / "tokens")
    if is_nixl := transport in _UCX:
        settings["nixl"] = "true"
    series = {RESTORE: Series(), SAVE: Series()}
    with (
        tempfile.TemporaryDirectory(prefix="kvtier-bench-") as sockets,
        launch(
            folder,
            ("kvtier",),
            admin_token,
            listen=f"unix://{sockets}/sock,{address}",
            host_memory=case.tier_bytes,
            disk_size=0,
            **settings,
        ) as daemon,
        kvtier.Client(
            daemon.address if transport == RINGS else address,
            timeout=TIMEOUT_SECONDS,
            token=token,
            tls_ca=tls.get("tls_cert", ""),
            tls_client_cert="",
            tls_client_key="",
            transport="nixl" if is_nixl else "auto" if is_bulk else "streams",
        ) as client,
    ):
        worker = Worker(client.cache(case.spec, timeout=TIMEOUT_SECONDS), case.tokens)
        context = worker.fresh()
        worker.save(context)
        worker.restore(context, "host")
        for _ in range(repeats):
            context = worker.fresh()
            kv, into = worker.kv(context), worker.poisoned(context)
            with load():
                series[SAVE].add(worker.save(context, kv).seconds, limit())
                limit_seconds = limit()
                got, span = timed(partial(worker.cache.restore, context.session_id, into=into))
            require(got.by_tier == {"host": case.tokens}, f"a restore loaded {got.by_tier}")
            worker.check(context, got)
            series[RESTORE].add(span.seconds, limit_seconds)
        counter = "bulk_bytes" if is_bulk else "stream_bytes"
        # A smaller window travels with its call.
        if is_nixl and case.size_bytes > MAX_KV_BYTES:
            counter = "nixl_bytes"
        due_bytes = 2 * (repeats + 1) * case.size_bytes
        # The worker can have a restore's bytes before the daemon has counted them.
        until = time.monotonic() + 5
        while (moved_bytes := daemon.counters()[counter]) < due_bytes and time.monotonic() < until:
            time.sleep(0.01)
        require(moved_bytes == due_bytes, f"{transport} moved {moved_bytes} of {due_bytes} bytes")
        if transport == RINGS and case.size_bytes > MAX_KV_BYTES:
            require(daemon.status().ring_bytes > 0, "the worker's sockets got no rings")
    return series


@contextlib.contextmanager
def _busy_gil() -> Iterator[None]:
    """As in an engine whose scheduler never rests."""
    stop = threading.Event()

    def spin() -> None:
        while not stop.is_set():
            pass

    (thread := threading.Thread(target=spin)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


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
