"""What travels on the local transport's socket.

Beside the gRPC socket lies a second one. On it the worker sends its token, the daemon answers with
a connection and the arena's file descriptor, and then the worker sends the numbers of leases that
it is done with. Its end of file is the only proof that a worker has stopped touching its pages.
The gpu tier's pools, which the worker maps by CUDA IPC, last as long as the same connection.

A socket whose HELLO has another magic goes on as in wire/rpc/call_frames.py or bulk_frames.py.
"""

import struct
from pathlib import Path

from kvtier.wire.address import UnixAddress
from kvtier.wire.security.credentials import MAX_TOKEN_BYTES

MAGIC = b"kvtier01"
GROWING_MAGIC = b"kvtier02"
"""In a greeting: not all of the arena is backed yet, so touch only the pages that are granted.

A worker of 0.1.0 would touch them all, and be charged for them. It refuses this, and tries again.
"""
HELLO = struct.Struct(f"<8s{MAX_TOKEN_BYTES}s")
GREETING = struct.Struct("<8sQ")
REFUSAL = GREETING.pack(MAGIC, 0)
RELEASE = struct.Struct("<Q")
FINISHED = 1 << 63
"""In a release: the rank has filled its stripe of a window that Ranks.Step had called final."""


def memory_socket(address: UnixAddress) -> Path:
    return address.path.with_name(address.path.name + ".mem")
