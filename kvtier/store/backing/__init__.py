"""A tier slower than host memory, under the policy: reads, write-behind and deletes."""

from kvtier.store.backing.backing import Backing
from kvtier.store.backing.slow_tier import Pace, Stager
from kvtier.store.backing.write_limit import WriteLimit

__all__ = ["Backing", "Pace", "Stager", "WriteLimit"]
