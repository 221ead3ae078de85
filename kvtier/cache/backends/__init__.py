"""A tier slower than host memory, under the policy: reads, write-behind and deletes."""

from kvtier.cache.backends.backend import Pace, Stager
from kvtier.cache.backends.write_back import Backing
from kvtier.cache.backends.write_limit import WriteLimit

__all__ = ["Backing", "Pace", "Stager", "WriteLimit"]
