"""What travels on a call socket: a worker's unary calls, without the cost of gRPC.

Numbers are little-endian. A call socket begins on one of the daemon's other listeners:

    on the memory socket   the worker sends HELLO.
    on the bulk port       the worker puts MAGIC and the daemon's call key in the bulk HELLO. Once
                           that is accepted, it is sure of the daemon, and sends this HELLO.

The daemon answers with OK. After that the worker sends one call at a time, and awaits its answer:

    call     CALL, the method's gRPC path, the request message, and any KV
    answer   ANSWER, the response message, and any KV. After a code but 0, the message is a text.

A small window of a remote worker's lease travels inline: its slots' chunks, end to end. An Advance
may bring those of the save's window that it commits. An answer brings those of a restore's window
if the call has room for them, and if that window is the last, the lease then ends.

To give a call up, the worker closes the socket. The daemon closes it for all that it refuses to
read: an unknown or revoked caller, an unknown method, a message that is too large, KV that is not
the window's. The worker then makes the call through gRPC, which says why.
"""

import struct

from kvtier.wire.security.credentials import MAX_TOKEN_BYTES

MAGIC = b"kvcall01"
HELLO = struct.Struct(f"<8s{MAX_TOKEN_BYTES}s")
"""MAGIC, and the token padded with zeros."""
OK = b"\0"
CALL = struct.Struct("<IIIIB")
"""The sizes of the message, the KV and the room for KV; the timeout in ms; the path's size."""
ANSWER = struct.Struct("<IIBd")
"""The sizes of the message and the KV, the gRPC status code, and the seconds until a retry."""
# The daemon moves inline KV on its loop. More is worth a round trip, and a thread.
MAX_KV_BYTES = 2 * 2**20
# Most messages fit, and little of the KV behind one, which is received straight into its place.
FIRST_READ_BYTES = 16 * 2**10
