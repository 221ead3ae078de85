"""What nodes say to each other on the bulk socket, after the start that bulk_frames.py describes.

The caller's HELLO holds NODE_MAGIC, the id of the node that it wants, and a nonce. That node
answers with a nonce of its own, the caller with its proof of the fleet's secret, and the node
with its proof. After that the caller sends Questions, and gets an Answer to each. A message is its
length, as a little-endian uint32, and its bytes. nodes.proto has them. A chunk follows its Answer,
and is followed by its checksum: it will be stored again, and TCP's own lets errors through.
On a socket that is attached for NIXL, the pieces of wire/nixl/frames.py may take the chunk's place.
"""

import struct

from google.protobuf.message import Message

from kvtier.remote.fleet.secret import Secret
from kvtier.wire.transports import bulk_frames

KEY_BYTES = 32
"""Of a chunk's key."""
NONCE_BYTES = bulk_frames.KEY_BYTES
LENGTH = struct.Struct("<I")
CHECKSUM = struct.Struct("<Q")
MAX_MESSAGE_BYTES = 4 * 2**20
IDLE_SECONDS = 120.0
"""A node closes a socket that has been idle this long. Callers give theirs up sooner."""


def proofs(
    secret: Secret, node: str, callers_nonce: bytes, its_nonce: bytes, certificate: bytes = b""
) -> tuple[bytes, bytes]:
    """The caller's, and the node's. They name the node, so no other can pass them on.

    If the node shows another certificate than its record names, as it does for a moment after a
    renewal, they cover that one's SHA-256. So nobody in the middle can pass them on either.
    """
    said = node.encode() + callers_nonce + its_nonce + certificate
    return secret.mac(b"caller", said), secret.mac(b"called", said)


def encode(message: Message) -> bytes:
    data = message.SerializeToString()
    return LENGTH.pack(len(data)) + data


def decode_length(data: bytes) -> int:
    size_bytes: int = LENGTH.unpack(data)[0]
    if size_bytes > MAX_MESSAGE_BYTES:
        raise ConnectionError(f"a message of {size_bytes} bytes is too long")
    return size_bytes
