"""Memory that the daemon's threads have freed goes back to the kernel."""

import platform
import subprocess
import sys

import pytest

PROGRAM = """
import re, sys, threading
from kvtier.server.maintenance import heap

def resident_mib():
    return int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1]) >> 10

def work():
    blocks = [b"x" * 2**20 for _ in range(12)]
    all_allocated.wait()
    del blocks

if sys.argv[1] == "one":
    heap.use_one_arena()
# Once it has freed so large a block, glibc keeps smaller ones in its heaps.
bytearray(16 * 2**20)
before, all_allocated = resident_mib(), threading.Barrier(4)
threads = [threading.Thread(target=work) for _ in range(4)]
[thread.start() for thread in threads]
[thread.join() for thread in threads]
heap.trim()
print(resident_mib() - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc's malloc that keeps it")
def test_threads_keep_no_freed_memory_of_their_own(monkeypatch):
    def kept_mib(arenas):
        return int(subprocess.check_output([sys.executable, "-c", PROGRAM, arenas]))

    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)
    assert kept_mib("default") > 10
    assert kept_mib("one") < 4
