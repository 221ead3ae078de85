"""What travels on a bulk socket. Numbers are little-endian.

The daemon speaks first, with MAGIC, so that a worker shows its key to nothing else. The worker
sends HELLO, and the daemon answers with a status. After that the worker sends requests. Each is
a HEADER and, for READ and WRITE, the `start` of each slot as a uint32:

    KEEP     the connection ends with this socket. No answer.
    RELEASE  ends the lease. No answer.
    READ     a status, and if that is OK, the slots' chunks end to end.
    WRITE    the worker sends the chunks at once. A status says that they have arrived.
    RING     on a Unix socket, once: it goes on as in wire/sockets/ring.py, and then as before.
    ATTACH   `size` bytes follow, as in wire/nixl/frames.py. The answer is OK or its DECLINED.
    NIXL_READ, NIXL_WRITE
             as READ and WRITE, on an attached socket. Pieces take the place of the chunks.

After REFUSED, and after anything malformed, the daemon closes the socket.

On the daemon's host, a worker opens the socket of local_frames.py. It speaks first, with that
HELLO: MAGIC, and this HELLO in the token's place. A status and the requests follow as above.

Another daemon of a fleet puts NODE_MAGIC in its HELLO, and goes on as in remote/peers/protocol.py.
A call socket has a magic of its own too, and goes on as in wire/rpc/call_frames.py.
"""

import enum
import struct
from collections.abc import Sequence

from kvtier.wire.deadline import Deadline
from kvtier.wire.sockets.blocking import BlockingSocket

MAGIC = b"kvbulk01"
NODE_MAGIC = b"kvnode01"
KEY_BYTES = 32
HELLO = struct.Struct(f"<8sQ{KEY_BYTES}s")
"""MAGIC, the connection and its key."""
HEADER = struct.Struct("<IIQQ")
"""The operation, the number of slots, the lease, and the size of the slots' chunks."""
MAX_SLOTS = 2**16
OK = b"\0"
REFUSED = b"\1"


class Operation(enum.IntEnum):
    KEEP = 1
    RELEASE = 2
    READ = 3
    WRITE = 4
    RING = 5
    ATTACH = 6
    NIXL_READ = 7
    NIXL_WRITE = 8


def greet(socket: BlockingSocket, hello: bytes, deadline: Deadline) -> None:
    socket.expect(MAGIC, "something other than kvtier answers", deadline)
    socket.send(hello, deadline)
    socket.expect(OK, "the daemon there refused this connection", deadline)


def encode_request(
    operation: Operation, lease: int = 0, starts: Sequence[int] = (), size_bytes: int = 0
) -> bytes:
    header = HEADER.pack(operation, len(starts), lease, size_bytes)
    return header + struct.pack(f"<{len(starts)}I", *starts)


def decode_starts(data: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(data) // 4}I", data)
