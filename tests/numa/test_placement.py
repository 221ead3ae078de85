"""Where a real kernel puts the host tier's pages and a worker's threads."""

import contextlib
import os
from pathlib import Path

import pytest

from kvtier._native import address_of
from kvtier.core.chunks import Run
from kvtier.memory.arena import Arena
from kvtier.memory.kernel_files import MACHINE
from tests.numa import kernel
from tests.numa.kernel import CPUS, NODES, PCI_ON_NODE_1
from tests.numa.processes import SIZE_BYTES
from tests.support.workers import ROOT

MIB = 2**20
SHMEM_ENABLED = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")


def memory(daemon):
    return daemon.status()["tiers"]["host"]["memory"]


def by_node(daemon, field):
    return {one["node"]: one[field] for one in memory(daemon)["numa_nodes"] if one[field]}


def assert_placed(daemon):
    """Each part lies wholly on its node."""
    parts = by_node(daemon, "capacity_bytes")
    assert kernel.arena_bytes(daemon.process.pid) == [dict([part]) for part in parts.items()]
    assert by_node(daemon, "misplaced_bytes") == {}
    return parts


@contextlib.contextmanager
def setting(path, value, usual):
    path.write_text(str(value))
    try:
        yield
    finally:
        path.write_text(str(usual))


def test_each_worker_is_served_from_its_node(start, work):
    daemon = start(disk_size="64MiB")
    parts, sizes = assert_placed(daemon), [kernel.node_bytes(node, "MemTotal") for node in (0, 1)]
    assert parts[1] == pytest.approx(96 * MIB * sizes[1] / sum(sizes), abs=MIB)
    assert memory(daemon)["huge_page_bytes"] == 96 * MIB

    for node in (0, 1):
        found = work(daemon, "save", f"on {node}", cpus=CPUS[node])
        assert (found["nodes"], found["cpus"]) == ([node], CPUS[node])
        # It maps huge pages, and only those that it has used.
        assert found["huge_bytes"] == SIZE_BYTES
    assert work(daemon, "save", "no memory", cpus=CPUS[2])["nodes"] == [1]
    assert work(daemon, "save", "gpu", gpu=PCI_ON_NODE_1, cpus=CPUS[0])["nodes"] == [1]

    # Only its memory is bound, so kvtier must move the threads.
    found = work(daemon, "restore", "on 1", memory=0)
    assert (found["nodes"], found["cpus"], found["tiers"]) == ([1], CPUS[0], ["host"])
    assert by_node(daemon, "crossed_restored_bytes") == {0: SIZE_BYTES}
    daemon.move("on 1", "disk")
    found = work(daemon, "restore", "on 1", cpus=CPUS[0])
    assert (found["nodes"], found["tiers"]) == ([0], ["disk"])

    assert work(daemon, "restore", "on 0")["cpus"] == [0, 1, 2, 3, 4]
    assert memory(daemon)["unbound_bytes"] == SIZE_BYTES
    assert_placed(daemon)
    print(daemon.admin("status").stdout)


def test_reserved_huge_pages_are_used_where_they_lie(start, work):
    pools = [NODES / f"node{node}/hugepages/hugepages-2048kB/nr_hugepages" for node in (0, 1)]
    with setting(pools[0], 4, 0), setting(pools[1], 12, 0):
        assert not Arena.reserve(34 * MIB, "auto", MACHINE).is_hugetlb
        assert not Arena.reserve(32 * MIB, "transparent", MACHINE).is_hugetlb
        daemon = start(host_memory="32MiB")
        assert assert_placed(daemon) == {0: 8 * MIB, 1: 24 * MIB}
        assert memory(daemon)["is_hugetlb"] and memory(daemon)["huge_page_bytes"] == 32 * MIB
        found = work(daemon, "save", "first", cpus=CPUS[0])
        assert (found["nodes"], found["huge_bytes"]) == ([0], SIZE_BYTES)
        assert work(daemon, "save", "spills", cpus=CPUS[0])["nodes"] == [1]
        assert by_node(daemon, "crossed_saved_bytes") == {0: SIZE_BYTES}
        assert daemon.stop() == 0


def test_a_daemon_keeps_to_its_cpuset_and_to_its_limit_on_reserved_pages(start, work):
    Path("/sys/fs/cgroup/cgroup.subtree_control").write_text("+cpuset +hugetlb")
    (cgroup := Path("/sys/fs/cgroup/daemon")).mkdir()
    (cgroup / "cpuset.mems").write_text("1")
    (cgroup / "hugetlb.2MB.max").write_text("0")
    with setting(NODES / "node1/hugepages/hugepages-2048kB/nr_hugepages", 16, 0):
        daemon = start(f"bind(cgroup={str(cgroup)!r})", host_memory="32MiB")
    assert assert_placed(daemon) == {1: 32 * MIB} and not memory(daemon)["is_hugetlb"]
    assert work(daemon, "save", "far", cpus=CPUS[0])["nodes"] == [1]
    assert by_node(daemon, "crossed_saved_bytes") == {0: SIZE_BYTES}


def test_pages_are_placed_in_a_container_that_forbids_policies(start, work):
    daemon = start("bind(is_confined=True)")
    assert memory(daemon)["is_policy_forbidden"]
    assert kernel.arena_bytes(daemon.process.pid) == [by_node(daemon, "capacity_bytes")]
    for node in (0, 1):
        found = work(daemon, "save", f"on {node}", cpus=CPUS[node], is_confined=True)
        assert found["nodes"] == [node]


def backed_on(node, size_bytes):
    """How much the arena says is in huge pages and off the node, once the kernel has agreed."""
    arena, run = Arena.reserve(size_bytes, "transparent", MACHINE), Run(0, size_bytes)
    arena.prefer_node(run, node)
    huge_bytes = arena.back(run, "transparent")
    assert kernel.huge_mapped_bytes() == huge_bytes
    off_bytes = size_bytes - 4096 * kernel.nodes_of(address_of(arena.buffer), size_bytes)[node]
    assert arena.bytes_off_node(run, node) == pytest.approx(off_bytes, rel=0.25)
    return huge_bytes, off_bytes


@pytest.mark.parametrize("mode", ["never", "advise", "always", "deny"])
def test_transparent_huge_pages_are_had_unless_they_are_denied(mode):
    with setting(SHMEM_ENABLED, mode, "never"):
        for node in (0, 1):
            assert backed_on(node, 8 * MIB) == (0 if mode == "deny" else 8 * MIB, 0)


def test_a_full_node_spills_and_nothing_is_killed():
    size_bytes = (kernel.node_bytes(1, "MemTotal") // (2 * MIB) + 16) * 2 * MIB
    assert 32 * MIB <= backed_on(1, size_bytes)[1] < size_bytes


def test_a_node_drops_its_page_cache_to_make_room():
    kernel.prefer_memory(1)
    with (ROOT / "build/numa/zeros").open("rb", buffering=0) as file:
        buffer = bytearray(MIB)
        while file.readinto(buffer):
            pass
        kernel.prefer_memory(None)
        assert kernel.node_bytes(1, "MemFree") < 64 * MIB
        assert backed_on(1, 192 * MIB)[1] < 16 * MIB
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
