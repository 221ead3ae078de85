"""A drive's records and small chunks, in one LMDB file that a child process has open.

`Index` talks to that process. `RecoveringIndex` replaces both when the file is damaged.
"""

from kvtier.tiers.disk.index.client import MIN_INDEX_BYTES, Index, IndexDamaged
from kvtier.tiers.disk.index.recovering import RecoveringIndex
from kvtier.tiers.disk.index.recovery import load

__all__ = ["MIN_INDEX_BYTES", "Index", "IndexDamaged", "RecoveringIndex", "load"]
