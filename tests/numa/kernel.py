"""Asks the kernel where memory is, by none of the calls that kvtier uses. For x86-64."""

import ctypes
import errno
import re
import struct
from collections import Counter
from pathlib import Path

NODES = Path("/sys/devices/system/node")
CPUS = {0: [0, 1], 1: [2, 3], 2: [4]}
PCI_ON_NODE_1 = "0000:81:01.0"

_MBIND, _SET_MEMPOLICY, _GET_MEMPOLICY, _MOVE_PAGES = 237, 238, 239, 279
_libc = ctypes.CDLL(None, use_errno=True)


def _call(function, *arguments):
    words = (ctypes.c_long(one) if isinstance(one, int) else one for one in arguments)
    assert function(*words) == 0, ctypes.get_errno()


def nodes_of(address, size_bytes):
    """How many of these mapped pages lie on each node."""
    addresses = range(address, address + size_bytes, 4096)
    pages = (ctypes.c_void_p * len(addresses))(*addresses)
    nodes = (ctypes.c_int * len(addresses))()
    _call(_libc.syscall, _MOVE_PAGES, 0, len(addresses), pages, None, nodes, 0)
    return Counter(nodes)


def arena_bytes(pid):
    """For each of the arena's mappings in order, its bytes by node."""
    found = []
    for line in Path(f"/proc/{pid}/numa_maps").read_text().splitlines():
        if "kvtier-arena" in line:
            page_bytes = 1024 * int(re.search(r"kernelpagesize_kB=(\d+)", line)[1])
            counts = re.findall(r" N(\d+)=(\d+)", line)
            found.append({int(node): int(pages) * page_bytes for node, pages in counts})
    return found


def huge_mapped_bytes():
    """The shared memory that this process maps by huge pages."""
    text = Path("/proc/self/smaps_rollup").read_text()
    sizes = re.findall(r"(?:ShmemPmdMapped|_Hugetlb): *(\d+)", text)
    return 1024 * sum(map(int, sizes))


def node_bytes(node, field):
    text = (NODES / f"node{node}/meminfo").read_text()
    return 1024 * int(re.search(rf"{field}: *(\d+)", text)[1])


def prefer_memory(node):
    """As `numactl --preferred`. None ends it."""
    mask = ctypes.c_ulong(0 if node is None else 1 << node)
    _call(_libc.syscall, _SET_MEMPOLICY, int(node is not None), ctypes.byref(mask), 64)


def forbid_policies():
    """As Docker's default seccomp profile does."""
    load, jump_if_equal, answer, allow, refuse = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000
    program = [
        (load, 0, 0, 0),
        (jump_if_equal, 3, 0, _MBIND),
        (jump_if_equal, 2, 0, _SET_MEMPOLICY),
        (jump_if_equal, 1, 0, _GET_MEMPOLICY),
        (answer, 0, 0, allow),
        (answer, 0, 0, refuse | errno.EPERM),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    set_seccomp, by_filter = 22, 2
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    _call(_libc.prctl, set_seccomp, by_filter, header, 0, 0)
