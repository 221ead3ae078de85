"""NUMA on made-up machines. tests/numa has the same on a real kernel."""

import os
from unittest import mock

import pytest

from kvtier.core.errors import StartupError
from kvtier.memory.arena import Arena
from kvtier.memory.available import available_hugetlb_bytes
from kvtier.memory.numa import locality
from kvtier.memory.numa.nodes import allowed_nodes, read_nodes
from kvtier.memory.numa.parts import choose_nodes, nearest_parts, split
from tests.support.machine import GIB, MIB, Node, machine

SOCKETS = {0: Node("0-3,8-11", 512), 1: Node("4-7,12-15", 512)}
ALL_CPUS = set(range(16))


def sizes(files, size_gib, policy=frozenset(), cpus=ALL_CPUS, is_hugetlb=False):
    nodes = choose_nodes(allowed_nodes(files), policy, cpus)
    parts = split(int(size_gib * GIB), nodes, 256 * MIB, is_hugetlb)
    ends = [part.offset + part.size_bytes for part in parts]
    assert [part.offset for part in parts] == [0, *ends[:-1]] and ends[-1] == int(size_gib * GIB)
    assert all(part.offset % (256 * MIB) == 0 for part in parts)
    return {part.node: part.size_bytes / GIB for part in parts}


@pytest.mark.parametrize(
    ("nodes", "size_gib", "expected"),
    [
        (SOCKETS, 800, {0: 400, 1: 400}),
        (SOCKETS, 100.125, {0: 50, 1: 50.125}),
        ({0: Node("0-7", 768), 1: Node("8-15", 256)}, 400, {0: 300, 1: 100}),
        ({0: Node("0-7", 512, free_gib=116), 1: Node("8-15", 512)}, 400, {0: 100, 1: 300}),
        ({0: Node("0-7", 512, 16, cache_gib=400), 1: Node("8-15", 512)}, 400, {0: 200, 1: 200}),
        ({0: Node("0-7", 512, free_gib=1), 1: Node("8-15", 512)}, 400, {1: 400}),
        ({0: Node("0-7", 512, 116), 1: Node("8-15", 512, 316)}, 420, {0: 105, 1: 315}),
        ({0: Node("0-7", 0), 1: Node("8-15", 512)}, 400, {1: 400}),
        ({0: Node("0-15", 480), 4: Node("", 96)}, 400, {0: 400}),
        ({}, 400, {0: 400}),
    ],
    ids=["even", "odd", "unequal", "busy", "cached", "full", "tight", "no memory", "GPU", "hidden"],
)
def test_parts_follow_the_sizes_of_the_nodes_as_far_as_they_have_room(
    tmp_path, nodes, size_gib, expected
):
    assert sizes(machine(tmp_path, nodes), size_gib) == expected


def test_a_cpuset_and_a_policy_each_choose_the_nodes(tmp_path):
    assert sizes(machine(tmp_path, SOCKETS), 100, policy={1}) == {1: 100}
    assert sizes(machine(tmp_path, SOCKETS, allowed="1"), 100) == {1: 100}


def test_without_policies_only_nodes_that_it_can_run_on_get_a_part(tmp_path):
    files = machine(tmp_path, SOCKETS)
    assert sizes(files, 100, policy=None, cpus={3, 4}) == {0: 50, 1: 50}
    assert sizes(files, 100, policy=None, cpus={4}) == {1: 100}
    assert sizes(files, 100, cpus={4}) == {0: 50, 1: 50}


def test_a_tier_that_the_nodes_of_the_cpuset_cannot_hold_is_refused(tmp_path):
    with pytest.raises(StartupError, match=r"room for 512 GiB.*cpuset allows \(1\).*host_memory"):
        Arena.reserve(600 * GIB, "auto", machine(tmp_path, SOCKETS, allowed="1"))


def test_reserved_pages_count_where_they_are_free_allowed_and_within_the_limit(tmp_path):
    nodes = {0: Node("0-7", 512, hugetlb_gib=30), 1: Node("8-15", 512, hugetlb_gib=100)}
    assert sizes(machine(tmp_path, nodes), 100, is_hugetlb=True) == {0: 30, 1: 70}
    assert available_hugetlb_bytes(machine(tmp_path, nodes)) == 130 * GIB
    assert available_hugetlb_bytes(machine(tmp_path, nodes, allowed="0")) == 30 * GIB
    promised = {"sys/kernel/mm/hugepages/hugepages-2048kB/resv_hugepages": 5120}
    assert available_hugetlb_bytes(machine(tmp_path, nodes, more=promised)) == 120 * GIB
    pod = {"proc/self/cgroup": "0::/pod/box", "sys/fs/cgroup/pod/hugetlb.2MB.max": 0}
    assert available_hugetlb_bytes(machine(tmp_path, nodes, more=pod)) == 0


def test_a_node_without_a_part_is_served_by_the_nearest(tmp_path):
    nodes = {
        0: Node("0-3", 64, distance="10 21 21"),
        2: Node("4-7", 64, distance="21 10 12"),
        3: Node("8-11", 0, distance="21 12 10"),
    }
    files = machine(tmp_path, nodes)
    parts = split(GIB, allowed_nodes(files), MIB, False)
    assert nearest_parts(read_nodes(files), parts) == {0: 0, 2: 2, 3: 2}


@pytest.mark.parametrize(
    ("gpu", "cpus", "policy", "node", "copy_cpus"),
    [
        ("0000:9a:00.0", {0}, set(), 1, []),
        ("0000:01:00.0", {4}, set(), 1, []),
        ("0000:ff:00.0", ALL_CPUS, set(), None, []),
        (None, {5, 12}, None, 1, []),
        (None, {3, 4}, None, None, []),
        (None, {2, 3, 4}, {0}, 0, [2, 3]),
        (None, ALL_CPUS, {0, 1}, None, []),
    ],
)
def test_a_worker_is_where_its_gpu_is_or_else_where_it_is_bound(
    tmp_path, gpu, cpus, policy, node, copy_cpus
):
    devices = {"0000:9a:00.0": 1, "0000:01:00.0": -1}
    more = {f"sys/bus/pci/devices/{address}/numa_node": at for address, at in devices.items()}
    worker = locality.Locality(machine(tmp_path, SOCKETS, more=more))
    with (
        mock.patch.object(os, "sched_getaffinity", lambda _: cpus),
        mock.patch.object(locality, "policy_nodes", lambda: policy),
    ):
        assert (worker.node(gpu), worker.copy_cpus()) == (node, copy_cpus)


def test_a_machine_of_one_node_names_none(tmp_path):
    assert locality.Locality(machine(tmp_path, {0: Node("0-4095", 64)})).node() is None
