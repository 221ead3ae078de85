"""One save or one restore, from the match to the release. This is where sessions meet chunks.

The RPC services call `Saves`, `Restores`, `PageTransfers` and `SessionLifecycle`, on the daemon's
loop. A save or restore opens a lease, and returns its first window: pages that the worker may copy
to or from until it advances or releases the lease in `Leases`. A lease that is voided meanwhile
grants and stores nothing more.

`remote` provides a `ChunkLocator`, which finds chunks in S3 and on peers.
"""

from kvtier.transfer.base import ChunkLocator, Piece, Target
from kvtier.transfer.leases import Leases
from kvtier.transfer.lifecycle import SessionLifecycle
from kvtier.transfer.pages import PageTransfers
from kvtier.transfer.restore import Restores
from kvtier.transfer.save import Saves

__all__ = [
    "ChunkLocator",
    "Leases",
    "PageTransfers",
    "Piece",
    "Restores",
    "Saves",
    "SessionLifecycle",
    "Target",
]
