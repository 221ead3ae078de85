"""The peers' servers, each set up for speed.

LMCache runs in `engine_driven` mode over preallocated shared memory, with observability off. It
takes a temporary tensor for each chunk, so one arm has a malloc that keeps freed memory. Mooncake
has its segment in another process, its connection pool on, and slices of 4 MiB. Slices from 64 KiB
up, one lane and a malloc with huge pages changed its restores by less than the noise, and one small
object was no faster with its plain calls, without its metrics, or with one RPC thread.
"""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from kvtier.core.units import format_size
from kvtier_bench.errors import require
from kvtier_bench.peers.environments import Environments
from kvtier_bench.peers.processes import driver, free_ports, spawn

ENGINE_DRIVEN, LMCACHE_DRIVEN = "engine_driven", "lmcache_driven"
SHARED_MEMORY = Path("/dev/shm")

# LMCache takes a temporary tensor for each chunk. With these, malloc keeps that memory, where it
# would otherwise return it to the kernel and fault it in again.
KEEP_HEAP = {"GLIBC_TUNABLES": f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**40}"}
MOONCAKE = {
    "MC_FORCE_TCP": "1",
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_SLICE_SIZE": str(4 * 2**20),
}


@contextlib.contextmanager
def lmcache(environments: Environments, mode: str, size_bytes: int) -> Iterator[tuple[int, int]]:
    """Yields its process id and its port."""
    free_bytes = shutil.disk_usage(SHARED_MEMORY).free
    # With less, it falls back to a much slower transport, and the comparison would be unfair.
    require(
        free_bytes >= size_bytes,
        f"LMCache needs {format_size(size_bytes)} in {SHARED_MEMORY}, which has "
        f"{format_size(free_bytes)} free; enlarge it (--shm-size, in Docker)",
    )
    (port, http_port), name = free_ports(2), f"lmcache_l1_pool_{uuid.uuid4().hex}"
    flags = (
        f"server --host 127.0.0.1 --port {port} --http-host 127.0.0.1 --http-port {http_port} "
        f"--l1-size-gb {size_bytes / 2**30} --no-l1-use-lazy --eviction-policy LRU "
        f"--supported-transfer-mode {mode} --max-workers {len(os.sched_getaffinity(0))} "
        "--disable-observability"
    ).split() + (["--shm-name", name] if mode == ENGINE_DRIVEN else [])
    command = [environments.program("lmcache", "lmcache"), *flags]
    try:
        with spawn("LMCache's server", command, KEEP_HEAP) as server:
            server.wait_for_port(http_port)
            yield server.pid, port
    finally:
        (SHARED_MEMORY / name).unlink(missing_ok=True)


def remove_tensors(worker_pid: int) -> None:
    """Those that an LMCache worker has left in shared memory, if it was killed."""
    for path in SHARED_MEMORY.glob(f"lmcache_kv_{worker_pid}_*"):
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def mooncake(environments: Environments, size_bytes: int) -> Iterator[int]:
    """A master, and a process that holds the memory. Yields the master's port."""
    port, metrics_port = free_ports(2)
    flags = (
        f"--rpc_address=127.0.0.1 --rpc_port={port} "
        f"--metrics_host=127.0.0.1 --metrics_port={metrics_port}"
    )
    command = [environments.program("mooncake", "mooncake_master"), *flags.split()]
    with spawn("Mooncake's master", command, MOONCAKE) as master:
        master.wait_for_port(port)
        lender = driver(environments.program("mooncake"), "mooncake_segment", port, size_bytes)
        with spawn("Mooncake's segment", lender, MOONCAKE) as segment:
            segment.ask()
            yield port
