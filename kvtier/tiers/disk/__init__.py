"""The disk tier: chunks on one drive or several. docs/formats.md describes the files.

    tier       `DiskTier` spreads each conversation over the drives, and works around one that fails
    queue      a drive's threads, and whether the drive keeps up
    drive      one drive, which stands alone: the order of its writes and deletes
    extents    payloads in preallocated files, moved with O_DIRECT; `allocator` has the free blocks
    index      records and small chunks in LMDB, which runs in `index_process`
    recovery   checks an index, and mends it from the extents' headers

A payload is synced before its record is committed, and an extent is reused only when its record's
delete is durable. A checksum over key and bytes makes whatever else goes wrong a miss.

One thread at a time calls `write`, `touch` and `delete`. Any thread may read meanwhile.
"""

from kvtier.tiers.disk.queue import DriveState, DriveStatus
from kvtier.tiers.disk.tier import DiskTier

__all__ = ["DiskTier", "DriveState", "DriveStatus"]
