"""What travels on a call socket: a worker's unary calls, without the cost of gRPC.

Numbers are little-endian. A call socket begins on one of the daemon's other listeners:

    on the memory socket   the worker sends HELLO.
    on the bulk port       the worker puts MAGIC and the daemon's call key in the bulk HELLO. Once
                           that is accepted, it is sure of the daemon, and sends this HELLO.

The daemon answers with OK. After that the worker sends one call at a time, and awaits its answer:

    call     CALL, the method's gRPC path, and the request message
    answer   ANSWER, and the response message, or after any code but 0 the error's text

To give a call up, the worker closes the socket. The daemon closes it for all that it refuses to
read: an unknown or revoked caller, an unknown method, a message that is too large. The worker then
makes the call through gRPC, which says why.
"""

import struct

from kvtier.wire.security.credentials import MAX_TOKEN_BYTES

MAGIC = b"kvcall01"
HELLO = struct.Struct(f"<8s{MAX_TOKEN_BYTES}s")
"""MAGIC, and the token padded with zeros."""
OK = b"\0"
CALL = struct.Struct("<IIB")
"""The size of the message, the milliseconds that the worker will wait, and the size of the path."""
ANSWER = struct.Struct("<IBd")
"""The size of the message, the gRPC status code, and the seconds after which to try again."""
