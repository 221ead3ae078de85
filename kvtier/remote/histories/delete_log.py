"""How other daemons hear of deletes, with no listing and no common clock.

The log is a ring of objects. Each holds one numbered notice, and is replaced a lap later by a
conditional write. A daemon that has been lapped compares each of its sessions with its head.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Sequence

from kvtier.core.errors import Damaged, Overloaded, Unavailable
from kvtier.history.database import Database
from kvtier.history.records import record_pages
from kvtier.remote.histories.replicator import HistoryReplicator
from kvtier.remote.s3 import objects
from kvtier.remote.s3.calls import BucketCalls
from kvtier.remote.s3.state import BucketState
from kvtier.tiers.bucket import PreconditionFailed
from kvtier.wire.v1.records_pb2 import NoticeRecord, SessionRecord

log = logging.getLogger(__name__)

SLOTS = 4096
_ROUNDS = 64
_RETRY_SECONDS = 1.0
_RECHECKED_AT_ONCE = 16


def slot_name(number: int) -> str:
    return f"deletes/{number % SLOTS:04d}"


class DeleteLog:
    def __init__(
        self,
        database: Database,
        calls: BucketCalls,
        histories: HistoryReplicator,
        state: BucketState,
    ) -> None:
        self._database = database
        self._calls = calls
        self._histories = histories
        self._state = state
        self._is_read = False
        self._gaps = 0
        self._turn = asyncio.Lock()
        self._recheck_turn = asyncio.Lock()

    @property
    def is_current(self) -> bool:
        """Whether every delete from before the daemon started, or before a gap, is taken in."""
        return self._is_read and not self._state.record.must_recheck

    async def join(self) -> None:
        """Comes before any history is exchanged, so that no later notice about it is missed."""
        if not self._state.record.next_number:
            await self.sync()

    async def sync(self) -> None:
        async with self._turn:
            await self._read()

    async def post(self, digests: Sequence[bytes]) -> None:
        record = self._state.record
        async with self._turn:
            for _ in range(_ROUNDS):
                etag = await self._read()
                name = slot_name(record.next_number)
                notice = NoticeRecord(number=record.next_number, digests=digests)
                try:
                    await self._calls.run(
                        objects.replace, self._calls.bucket, name, notice, etag, 2
                    )
                except PreconditionFailed:
                    continue
                record.next_number += 1
                return
        raise Unavailable("other daemons keep writing the log of deletes")

    async def recheck(self) -> None:
        """Make up for the notices that were missed, if any were."""
        async with self._recheck_turn:
            while self._state.record.must_recheck:
                gaps, began_at = self._gaps, time.time()
                async for page in record_pages(self._database, _RECHECKED_AT_ONCE):
                    await self._recheck_page([row for row in page if row.replica.life])
                if gaps == self._gaps:
                    self._state.record.must_recheck = False
                    self._state.record.deletes_read_at = began_at
                    await self._state.write()

    async def _recheck_page(self, rows: list[SessionRecord]) -> None:
        """It waits out a failure, since a walk that started over each time might never end."""
        while True:
            with contextlib.suppress(Unavailable):
                await asyncio.gather(*map(self._recheck, rows))
                return
            await asyncio.sleep(_RETRY_SECONDS)

    async def _recheck(self, row: SessionRecord) -> None:
        try:
            head, _ = await self._calls.run(self._histories.heads.read, row.tenant, row.id)
        except (Damaged, objects.TooNew) as error:
            return log.error("%s", error)
        if head is not None and (head.deleted or head.life != row.replica.life):
            await self._apply_delete(row)
        return None

    async def _read(self) -> str:
        """Act on each new notice. Returns the ETag of the slot that the next one will take."""
        record, damaged = self._state.record, 0
        # If the bucket was emptied, writing on from here would leave a gap that hides the rest.
        is_unchecked = record.next_number > 1 and not self._is_read
        if not record.next_number or (is_unchecked and not await self._has(record.next_number - 1)):
            await self._skip_to(await self._find_end(0))
        while True:
            asked_at = time.time()
            try:
                notice, etag = await self._slot(record.next_number)
            except objects.DamagedObject as error:
                if (damaged := damaged + 1) > _ROUNDS:
                    raise Damaged(f"{error}; remove all that lies beside it") from None
                log.error("%s; checking each session instead", error)
                await self._skip_to(record.next_number + 1)
                continue
            if notice.number < record.next_number:
                self._is_read = True
                if not record.must_recheck:
                    record.deletes_read_at = asked_at
                return etag
            if notice.number > record.next_number:
                await self._skip_to(await self._find_end(notice.number))
                continue
            for digest in notice.digests:
                if row := await self._histories.record(digest):
                    await self._apply_delete(row)
            record.next_number += 1

    async def _skip_to(self, number: int) -> None:
        self._state.record.next_number, self._state.record.must_recheck = number, True
        self._gaps += 1
        await self._state.write()

    async def _apply_delete(self, row: SessionRecord) -> None:
        try:
            try:
                await self._histories.pull(row.tenant, row.id)
            except Damaged:
                if not await self._histories.mend(row.tenant, row.id):
                    raise
        except (Damaged, objects.TooNew, Overloaded) as error:
            log.error("%s", error)

    async def _slot(self, number: int) -> tuple[NoticeRecord, str]:
        name = slot_name(number)
        notice, etag = await self._calls.run(objects.read, self._calls.bucket, name, NoticeRecord)
        return notice or NoticeRecord(), etag

    async def _has(self, number: int) -> bool:
        """Whether that notice has surely been posted."""
        try:
            return (await self._slot(number))[0].number >= number
        except objects.DamagedObject:
            return False

    async def _find_end(self, posted: int) -> int:
        """The number of the first notice after `posted` that has yet to be."""
        step = 1
        while await self._has(posted + step):
            posted, step = posted + step, 2 * step
        while step := step // 2:
            posted += step * await self._has(posted + step)
        return posted + 1
