"""The disk tier: chunks on one drive or several. docs/internals/formats.md describes the files.

    tier       `DiskTier` spreads each conversation over the drives, and works around one that fails
    queue      a drive's threads, and whether the drive keeps up
    drive      one drive, which stands alone: where its chunks are, and the order of each change
    extents/   payloads in preallocated files, moved with O_DIRECT
    index/     records and small chunks in LMDB, and their recovery

A payload is synced before its record is committed, and an extent is reused only when its record's
delete is durable. A checksum over key and bytes makes whatever else goes wrong a miss.

Changes run one at a time. Any thread may read meanwhile, but not a key that is being changed.
"""

from kvtier.tiers.disk.queue import DriveState, DriveStatus
from kvtier.tiers.disk.tier import DiskTier

__all__ = ["DiskTier", "DriveState", "DriveStatus"]
