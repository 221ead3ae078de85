"""Memory that the daemon's threads have freed goes back to the kernel."""

import platform
import subprocess
import sys

import pytest

PROGRAM = """
import ctypes, re, sys, threading
from kvtier.server.maintenance import heap

def resident():
    return int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1]) >> 10

def work():
    blocks = [b"x" * 2**20 for _ in range(16)]
    all_hold.wait()
    del blocks

if sys.argv[1] == "shared":
    heap.share()
ctypes.CDLL(None).mallopt(-1, 24 * 2**20)  # M_TRIM_THRESHOLD
ctypes.CDLL(None).mallopt(-3, 24 * 2**20)  # M_MMAP_THRESHOLD
before, all_hold = resident(), threading.Barrier(4)
threads = [threading.Thread(target=work) for _ in range(4)]
[thread.start() for thread in threads]
[thread.join() for thread in threads]
heap.trim()
print(resident() - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc's malloc that keeps it")
def test_threads_keep_no_freed_memory_of_their_own(monkeypatch):
    def kept_mebibytes(mode):
        return int(subprocess.check_output([sys.executable, "-c", PROGRAM, mode]))

    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)
    assert kept_mebibytes("default") > 12
    assert kept_mebibytes("shared") < 4
