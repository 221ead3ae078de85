"""What travels on a socket whose payload NIXL moves. Numbers are little-endian.

The asking end first attaches the socket. It sends an ATTACH, and its agent's metadata after that.
The daemon reads a few bytes at that address, and so learns whether NIXL gets through.

A copy is then cut into pieces, end to end. For each the asking end sends a PIECE, and the daemon
answers with a status once the piece has moved. Up to two may be unanswered. After DECLINED the
asking end closes the socket, and may ask for the same bytes again on a plain one.
"""

import struct

ATTACH = struct.Struct("<Q")
"""An address in the asking end's buffer."""
MAX_ATTACH_BYTES = 2**20
PROBE_BYTES = 8
PROBE_SECONDS = 3.0
PIECE = struct.Struct("<QQ")
"""Its address in that buffer, and its size."""
DECLINED = b"\2"
