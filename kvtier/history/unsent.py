"""The sessions whose histories or deletes the bucket lacks, by digest and oldest first.

The queue is durable without being stored: a session's record says which version the bucket has,
and a delete leaves a row until it has arrived.
"""

import asyncio
import math
from collections import OrderedDict
from typing import NamedTuple

from kvtier.history.expiry import Name
from kvtier.wire.v1.records_pb2 import DeletionRecord


class Unsent(NamedTuple):
    name: Name | None
    """None while only a delete is queued."""
    since: float
    """The Unix time of the oldest change that the bucket lacks."""
    serial: int
    failures: int = 0


class UnsentQueue:
    def __init__(self, bucket: str = "", ttl_seconds: float | None = None) -> None:
        """Without a `bucket` it keeps only the deletes, for a later run that has one again."""
        self.bucket = bucket
        self.resend_seconds = ttl_seconds / 10 if bucket and ttl_seconds is not None else math.inf
        """Other daemons must see that a session is in use, or they would expire it."""
        self.entries: OrderedDict[bytes, Unsent] = OrderedDict()
        self.deletions: dict[bytes, DeletionRecord] = {}
        self.serial = 0
        self.has_work = asyncio.Event()

    def add(self, digest: bytes, name: Name | None, since: float) -> None:
        if not self.bucket:
            return
        if (entry := self.entries.get(digest)) is None:
            self.serial += 1
            self.entries[digest] = Unsent(name, since, self.serial)
            self.has_work.set()
        elif entry.name is None:
            self.entries[digest] = entry._replace(name=name)

    def add_deletion(self, deletion: DeletionRecord, since: float) -> None:
        self.deletions[deletion.digest] = deletion
        self.add(deletion.digest, None, since)
