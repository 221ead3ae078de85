"""A real daemon on a made-up machine: its host tier grows, and has a part on each NUMA node."""

import os
import socket
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

import kvtier
from kvtier.cli import serve
from kvtier.client.connection import lease
from kvtier.memory import arena
from kvtier.memory.kernel_files import KernelFiles
from kvtier.memory.numa import backing
from kvtier.server.assembly import tiers
from kvtier.tiers import host
from kvtier.wire.address import parse_address
from kvtier.wire.transports import local_frames
from tests.support.daemon import wait_until
from tests.support.kv import CHUNK, SPEC, restore, save, tokens_for
from tests.support.machine import MIB, Node, machine
from tests.support.workers import ROOT

NODES = {
    0: Node("0-4095", 8, distance="10 21 21"),
    1: Node("0-4095", 8, distance="21 10 12"),
    2: Node("0-4095", 0, distance="21 12 10"),
}
MIB_TOKENS = 16 * CHUNK


def serve_on(root):
    """With segments of 2 MiB, of which each part starts with 4."""
    files = KernelFiles(Path(root, "proc"), Path(root, "sys"))
    tiers.HostTier = partial(host.HostTier, files=files)
    host.SEGMENT_BYTES = backing.SEGMENT_BYTES = 2 * MIB
    host.FIRST_BYTES, host._RETRY_SECONDS = 8 * MIB, 0.05
    arena.available_memory = lambda files: None  # There was room when it started.
    serve.main()


@pytest.fixture
def start(make_daemon, tmp_path):
    def start(available_kib=2**20, **settings):
        machine(tmp_path, NODES, more={"proc/meminfo": f"MemAvailable: {available_kib} kB"})
        daemon = make_daemon(**{"host_memory": "16MiB", "disk_size": 0} | settings)
        code = f"import sys; sys.path.insert(0, {str(ROOT)!r}); import {__name__} as test"
        daemon.command = [
            sys.executable,
            "-c",
            f"{code}; test.serve_on({str(tmp_path)!r})",
            "serve",
        ]
        return daemon.start()

    return start


def on(*nodes):
    return mock.patch.object(lease, "worker_nodes", lambda device: list(nodes))


def memory(daemon):
    return daemon.status()["tiers"]["host"]["memory"]


def by_node(daemon, field):
    return [node[field] / MIB for node in memory(daemon)["numa_nodes"]]


def greet(daemon):
    """The greeting's magic, and how much of the arena has memory."""
    with socket.socket(socket.AF_UNIX) as worker:
        worker.connect(str(local_frames.memory_socket(parse_address(daemon.address))))
        worker.sendall(local_frames.HELLO.pack(local_frames.MAGIC, b""))
        data, (fd,), _, _ = socket.recv_fds(worker, local_frames.GREETING.size, 1)
    with open(fd, "rb"):
        return data[:8], os.fstat(fd).st_blocks * 512


def test_it_serves_from_the_memory_that_it_has_and_takes_the_rest_once_there_is_room(
    start, tmp_path
):
    daemon = start(available_kib=0, host_memory="64MiB", huge_pages="transparent", policy="lru")
    note = wait_until(lambda: daemon.status()["tiers"]["host"]["note"])
    assert "52 MiB of host_memory" in note and "MemAvailable" in note
    cache = daemon.cache(SPEC)
    for seed in range(16):
        assert save(cache, None, tokens_for(seed, MIB_TOKENS)).stored == MIB_TOKENS
    assert daemon.counter("evicted_chunks.host") == 4 * 16
    assert greet(daemon) == (local_frames.GROWING_MAGIC, 16 * MIB)

    (tmp_path / "proc/meminfo").write_text("MemAvailable: 1000000 kB")
    wait_until(lambda: memory(daemon)["unready_bytes"] == 0)
    assert greet(daemon) == (local_frames.MAGIC, 64 * MIB)
    for seed in range(16, 68):
        save(cache, None, tokens := tokens_for(seed, MIB_TOKENS))
    assert restore(cache, None, tokens, tokens=tokens).ready == MIB_TOKENS
    assert (by_node(daemon, "used_bytes"), daemon.status()["tiers"]["host"]["note"]) == (
        [32, 32],
        "",
    )
    daemon.assert_sound()


def test_saves_and_loads_go_to_the_workers_node_and_what_crosses_is_counted(start):
    daemon = start(disk_size="64MiB")
    cache, tokens = daemon.cache(SPEC), tokens_for(1, 2 * MIB_TOKENS)
    with on(1):
        save(cache, "chat", tokens)
        restore(cache, "chat", tokens)
    assert by_node(daemon, "used_bytes") == [0, 2]
    with on(0):
        restore(cache, "chat", tokens)
        daemon.move("chat", "disk")
        assert restore(cache, "chat", tokens).by_tier == {"disk": len(tokens)}
    daemon.assert_idle()
    assert by_node(daemon, "used_bytes") == [2, 0]
    assert by_node(daemon, "restored_bytes") == [4, 2]
    assert by_node(daemon, "crossed_restored_bytes") == [2, 0]
    assert "Node 0 restores what others saved" in daemon.admin("status").stdout

    daemon.move("chat", "disk")
    with mock.patch("kvtier.client.cache.worker_nodes", lambda device: [2]):
        cache.prefetch("chat")
    wait_until(lambda: by_node(daemon, "used_bytes") == [0, 2])


def test_each_stripe_lies_on_its_own_node(start):
    daemon = start()
    cache, tokens = daemon.cache(SPEC), tokens_for(1, 4 * MIB_TOKENS)
    with on(0, 1, 1, 1):
        save(cache, "chat", tokens)
    with on(1, 1, 1, 0):
        assert restore(cache, "chat", tokens).ready == len(tokens)
    assert by_node(daemon, "used_bytes") == [1, 3]
    assert by_node(daemon, "crossed_saved_bytes") == [0, 0]
    assert by_node(daemon, "crossed_restored_bytes") == [1, 1]


def test_a_node_that_the_machine_lacks_counts_as_none(start):
    daemon = start()
    cache = daemon.cache(SPEC)
    with on(2**32 - 1):
        assert save(cache, "chat", tokens_for(1, MIB_TOKENS)).stored == MIB_TOKENS
    assert memory(daemon)["unbound_bytes"] == MIB
    with on(*[0] * 1025), pytest.raises(kvtier.InvalidArgument, match="numa_nodes"):
        save(cache, "chat", tokens_for(1, MIB_TOKENS))


def test_in_a_full_tier_two_nodes_keep_to_their_own_parts_and_one_alone_gets_both(start):
    daemon = start(policy="lru")
    cache, seeds = daemon.cache(SPEC), iter(range(1000))

    def fill(nodes):
        """Returns the MiB that crossed."""
        before = sum(by_node(daemon, "crossed_saved_bytes"))
        for node in nodes:
            with on(node):
                assert save(cache, None, tokens_for(next(seeds), 4 * CHUNK)).stored == 4 * CHUNK
        return sum(by_node(daemon, "crossed_saved_bytes")) - before

    fill([0, 1] * 32)
    # In the other order, so that the first victim of each save lies on the wrong node.
    assert fill([1, 0] * 32) == 0
    assert fill([0] * 64) >= 7
    assert sum(by_node(daemon, "used_bytes")) >= 15.5
