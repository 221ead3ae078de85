"""Moves the chunks of disk format 1 into the disk tier, once, before the daemon serves.

copier     the order of the steps, which lets a kill or a full drive cost nothing
format_1   the old file: its records, its bytes, and holes where they have been copied
locator    the process that calls LMDB on that file
"""

from kvtier.tiers.disk.migration.copier import migrate, old_files, prepare

__all__ = ["migrate", "old_files", "prepare"]
