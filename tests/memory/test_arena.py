import os
import re
import resource
from pathlib import Path

import numpy as np
import pytest

from kvtier import memfd
from kvtier._native import address_of
from kvtier.core.chunks import Run, Slot
from kvtier.core.errors import StartupError, Unavailable
from kvtier.memory.arena import Arena
from kvtier.memory.available import HEADROOM_BYTES
from kvtier.memory.copy import gather
from kvtier.memory.kernel_files import MACHINE, KernelFiles
from kvtier.memory.views.view import view_of
from tests.support.kv import SPEC

MIB = 2**20


def mappings(inode):
    lines = Path("/proc/self/maps").read_text().splitlines()
    return sum("kvtier-arena" in line and line.split()[4] == str(inode) for line in lines)


def test_both_ends_see_the_same_bytes_and_neither_can_resize_them():
    daemon = Arena.create(MIB + 5)
    worker = Arena.attach(os.dup(daemon.fd))
    daemon.views([Run(MIB, 5)])[0][:] = b"hello"
    assert worker.views([Run(MIB + 3, 2), Run(MIB, 1)]) == [b"lo", b"h"]
    assert worker.size_bytes == MIB + 5 <= os.fstat(worker.fd).st_blocks * 512
    for size in (0, 2 * MIB):
        with pytest.raises(PermissionError):
            os.ftruncate(worker.fd, size)


@pytest.mark.parametrize("run", [Run(-1, 1), Run(0, 4097), Run(4096, 1), Run(8, -1)])
def test_a_run_outside_is_refused(run):
    with pytest.raises(ValueError, match="outside"):
        Arena.create(4096).views([run])


def test_the_memory_goes_with_its_last_user():
    arena = Arena.create(MIB)
    fd, inode, (view,) = arena.fd, os.fstat(arena.fd).st_ino, arena.views([Run(0, 1)])
    del arena
    assert not os.path.exists(f"/proc/self/fd/{fd}")
    assert mappings(inode) == 1 and view == b"\0"
    del view
    assert mappings(inode) == 0


def test_a_failed_attach_closes_the_fd():
    fd = memfd.create("empty")
    with pytest.raises(ValueError, match="size"):
        Arena.attach(fd)
    assert not os.path.exists(f"/proc/self/fd/{fd}")


def test_a_reserved_arena_takes_memory_only_for_the_runs_that_are_backed():
    arena = Arena.reserve(64 * MIB, "transparent", MACHINE)
    worker = Arena.attach(os.dup(arena.fd))
    assert os.fstat(arena.fd).st_blocks == 0
    arena.back(Run(8 * MIB, 6 * MIB), "transparent")
    assert os.fstat(worker.fd).st_blocks * 512 == 6 * MIB


@pytest.mark.parametrize("huge_pages", ["transparent", "off"])
def test_the_huge_pages_that_it_reports_are_those_that_a_worker_maps(huge_pages):
    arena = Arena.reserve(9 * MIB, huge_pages, MACHINE)
    huge_bytes = arena.back(Run(0, 9 * MIB), huge_pages)
    worker = Arena.attach(os.dup(arena.fd))
    assert worker.buffer.tobytes() == bytes(9 * MIB)
    after = Path("/proc/self/smaps").read_text().split(f"{address_of(worker.buffer):x}-")[1]
    assert huge_bytes == 1024 * int(re.search(r"ShmemPmdMapped: *(\d+)", after)[1])
    assert huge_pages == "transparent" or huge_bytes == 0


def test_a_save_into_small_pages_maps_many_with_each_fault():
    arena = Arena.reserve(16 * MIB, "off", MACHINE)
    arena.back(Run(0, 16 * MIB), "off")
    worker, kv = Arena.attach(os.dup(arena.fd)), np.ones((2, 2, 2, 2**16, 16), np.float16)
    view = view_of(kv, SPEC, name="kv", writable=False)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    gather(view, worker, [Slot(0, 2**16, 0, 2**16, (Run(0, 16 * MIB),))])
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 16 * MIB // 4096 // 4
    assert arena.buffer.tobytes() == kv.tobytes()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_holds_nothing_and_gets_an_error():
    arena = Arena.create(MIB)
    fd, inode = arena.fd, os.fstat(arena.fd).st_ino
    if (child := os.fork()) == 0:
        status = 1
        try:
            assert not os.path.exists(f"/proc/self/fd/{fd}") and mappings(inode) == 0
            with pytest.raises(Unavailable, match="fork"):
                arena.views([Run(0, 1)])
            del arena
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert arena.views([Run(0, 1)]) == [b"\0"]


LIMIT = str(HEADROOM_BYTES + 3 * MIB)
V1 = "sys/fs/cgroup/memory"
MACHINES = {
    "MemAvailable": {"proc/meminfo": "MemTotal: 9999999 kB\nMemAvailable:   2048 kB\n"},
    "pod/memory.max": {
        "proc/self/cgroup": "0::/pod/box\n",
        "sys/fs/cgroup/pod/box/memory.max": "max\n",
        "sys/fs/cgroup/pod/memory.max": LIMIT,
        "sys/fs/cgroup/pod/memory.stat": f"anon {MIB // 2}\nfile {MIB}\nshmem {MIB // 2}\n",
    },
    "box/memory.limit_in_bytes": {
        "proc/self/cgroup": "5:cpu:/other\n4:blkio,memory:/box\n0::/\n",
        f"{V1}/memory.limit_in_bytes": "9223372036854771712\n",
        f"{V1}/other/memory.limit_in_bytes": "1\n",
        f"{V1}/box/memory.limit_in_bytes": LIMIT,
        f"{V1}/box/memory.stat": f"total_rss {MIB}\n",
    },
    "memory/memory.limit_in_bytes": {
        "proc/self/cgroup": "4:memory:/docker/not-mounted-here\n",
        f"{V1}/memory.limit_in_bytes": str(HEADROOM_BYTES + 2 * MIB),
    },
}


@pytest.mark.parametrize("bound", MACHINES)
def test_a_pool_above_the_tightest_bound_fails_at_once(tmp_path, bound):
    for name, text in ({"proc/meminfo": "MemAvailable: 9999999 kB"} | MACHINES[bound]).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    files = KernelFiles(tmp_path / "proc", tmp_path / "sys")
    assert Arena.create(2 * MIB, files).size_bytes == 2 * MIB
    with pytest.raises(StartupError, match=f"2097153 bytes.*2097152 bytes.*{bound}.*host_memory"):
        Arena.create(2 * MIB + 1, files)


def test_unreadable_bounds_do_not_stop_the_daemon(tmp_path):
    assert Arena.create(MIB, KernelFiles(tmp_path, tmp_path)).size_bytes == MIB
