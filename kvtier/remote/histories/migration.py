"""Takes the sessions' ids out of what version 1 kept of deletes: its tombstones and its log."""

import asyncio
import contextlib
from dataclasses import dataclass
from itertools import islice

from kvtier.history.session import session_digest
from kvtier.remote.histories.delete_log import DeleteLog
from kvtier.remote.histories.heads import Heads
from kvtier.remote.s3.calls import BucketCalls
from kvtier.tiers.bucket import PreconditionFailed, sealed
from kvtier.wire.v1.records_pb2 import NoticeRecord

_AT_ONCE = 16


@dataclass
class DeleteMigration:
    calls: BucketCalls
    heads: Heads
    delete_log: DeleteLog
    is_done: bool = False

    async def resume(self) -> None:
        """Every such tombstone has a notice, which goes last. So it can stop at any point."""
        calls, heads = self.calls, self.heads
        if self.is_done or calls.problem:
            return
        while names := await calls.run(_old_notices, heads):
            found = await asyncio.gather(
                *(calls.run(_rewrite_tombstone, heads, name) for name in names)
            )
            # Daemons that upgraded before the one that wrote these have not heard of them.
            await self.delete_log.post([digest for digests in found for digest in digests])
            await calls.run(heads.bucket.delete, names)
        self.is_done = True


def _old_notices(heads: Heads) -> list[str]:
    return [item.key for item in islice(heads.bucket.list("deleted/"), _AT_ONCE)]


def _rewrite_tombstone(heads: Heads, name: str) -> list[bytes]:
    notice = None
    with contextlib.suppress(sealed.DamagedObject):
        notice, _ = sealed.read(heads.bucket, name, NoticeRecord)
    digests = [session_digest(one.tenant, one.id) for one in notice.deletions] if notice else []
    for digest in digests:
        with contextlib.suppress(sealed.DamagedObject, PreconditionFailed):
            head, etag = heads.read_digest(digest)
            if head is not None and head.deleted and head.id:
                heads.write_tombstone(digest, head, etag, head.changed_at, head.is_expiry)
    return digests
