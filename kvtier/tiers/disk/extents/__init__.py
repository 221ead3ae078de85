"""A drive's payloads. `ExtentStore` finds them room, and `ExtentFiles` moves their bytes."""

from kvtier.tiers.disk.extents.files import ExtentFiles
from kvtier.tiers.disk.extents.store import ExtentStore, groups

__all__ = ["ExtentFiles", "ExtentStore", "groups"]
