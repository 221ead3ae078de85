"""How other daemons hear of invalidations: all epochs are one object, which each of them polls."""

import asyncio

from kvtier.core.errors import Damaged, Unavailable
from kvtier.history.namespaces import Namespaces, new_epoch
from kvtier.remote.s3.calls import BucketCalls
from kvtier.remote.s3.state import BucketState
from kvtier.tiers.bucket import PreconditionFailed, sealed
from kvtier.transfer.session_chunks import SessionChunks
from kvtier.wire.v1.records_pb2 import EpochsRecord

_EPOCHS = "epochs"
_ROUNDS = 64


class EpochSync:
    def __init__(
        self, namespaces: Namespaces, chunks: SessionChunks, calls: BucketCalls, state: BucketState
    ) -> None:
        self.is_current = False
        """Whether they have been read since the start. Until then the bucket's KV is not used."""
        self._namespaces = namespaces
        self._chunks = chunks
        self._calls = calls
        self._state = state
        self._turn = asyncio.Lock()

    async def sync(self) -> None:
        namespaces, bucket = self._namespaces, self._calls.bucket
        async with self._turn:
            for _ in range(_ROUNDS):
                ours, asked_at = namespaces.epoch_records(), bucket.clock.now()
                try:
                    found, etag = await self._calls.run(sealed.read, bucket, _EPOCHS, EpochsRecord)
                except sealed.DamagedObject as error:
                    raise Damaged(f"{error}; remove it, and invalidate each model again") from None
                theirs = dict(found.epochs) if found else {}
                agreed = dict(theirs)
                for record in ours:
                    there = theirs.get(record.model)
                    if there is None or (not record.is_shared and there == record.replaces):
                        agreed[record.model] = record.epoch
                    elif not record.is_shared and there != record.epoch:
                        # Both retired it apart, and each may have KV from before the other did.
                        agreed[record.model] = new_epoch()
                try:
                    if agreed != theirs:
                        epochs = EpochsRecord(epochs=agreed)
                        await self._calls.run(sealed.replace, bucket, _EPOCHS, epochs, etag)
                except PreconditionFailed:
                    continue
                changed = await namespaces.agree(ours, agreed)
                self.is_current, self._state.record.epochs_read_at = True, asked_at
                if changed:
                    await self._chunks.purge_retired()
                return
        raise Unavailable("other daemons keep changing the epochs")
