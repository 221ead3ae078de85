"""How other daemons hear of deletes, with no listing and no common clock.

The log is a ring of objects. Each holds one numbered notice, and is replaced a lap later by a
conditional write. A daemon that has been lapped compares each of its sessions with its head.

Every daemon reads every notice, so there is at most one a second, however many deletes there are.
A daemon writes one only after the log has been still for that long. Otherwise it leaves an empty
object in the spool, named for the session, which waits for nobody. Each notice takes in the whole
spool. Whoever wrote the last one writes the next, and if it does not, a daemon that has spooled
steps in. Since both may die, each daemon also lists the spool now and then, and only that counts
as having heard of all deletes.
"""

import asyncio
import contextlib
import logging
import math
import random
import re
import secrets
import time
from collections.abc import Collection, Sequence
from itertools import islice

from kvtier.core.errors import Damaged, Overloaded, Unavailable
from kvtier.history.database import Database
from kvtier.history.records import record_pages
from kvtier.remote.histories.replicator import HistoryReplicator
from kvtier.remote.s3.calls import BucketCalls
from kvtier.remote.s3.state import BucketState
from kvtier.tiers.bucket import Bucket, PreconditionFailed, sealed
from kvtier.wire.v1.records_pb2 import NoticeRecord, SessionRecord

log = logging.getLogger(__name__)

SLOTS = 4096
SPOOL = "deleting/"
NOTICE_SECONDS = 1.0
_SPOOLED = re.compile(SPOOL + "([0-9a-f]{64})-[0-9a-f]{16}")
_MAX_NOTICE_DIGESTS = 2**15
_SPOOL_SECONDS = 60.0
_ROUNDS = 64
_RETRY_SECONDS = 1.0
_RECHECKED_AT_ONCE = 16


def slot_name(number: int) -> str:
    return f"deletes/{number % SLOTS:04d}"


def _spooled(bucket: Bucket) -> dict[str, bytes]:
    """Digests by name, as many as a notice holds."""
    matches = filter(None, (_SPOOLED.fullmatch(item.key) for item in bucket.list(SPOOL)))
    return {one[0]: bytes.fromhex(one[1]) for one in islice(matches, _MAX_NOTICE_DIGESTS)}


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
        self._heard_all_at = -math.inf
        self._moved_at = -math.inf
        """When this daemon last saw the log grow."""
        self._wrote_last = False
        self.may_have_spool = False
        self._spoolings = 0
        self._gaps = 0
        self._turn = asyncio.Lock()
        self._recheck_turn = asyncio.Lock()

    @property
    def is_current(self) -> bool:
        """Whether every delete from before the daemon started, or before a gap, is taken in."""
        return self._heard_all_at > -math.inf and not self._state.record.must_recheck

    async def join(self) -> None:
        """Comes before any history is exchanged, so that no later notice about it is missed."""
        if not self._state.record.next_number:
            await self.sync()

    async def poll(self) -> None:
        """Take in the new notices, and now and then the spool."""
        seconds = min(_SPOOL_SECONDS, self._state.grace_seconds / 4)
        if time.monotonic() - self._heard_all_at > seconds:
            return await self.sync()
        async with self._turn:
            await self._read()
        return None

    async def sync(self) -> None:
        """Take in every delete that has been posted."""
        record, began_at, asked_at = self._state.record, time.monotonic(), self._state.clock.now()
        # The spool comes first, since what leaves it meanwhile is in the log by then.
        spooled = await self._calls.run(_spooled, self._calls.bucket)
        async with self._turn:
            await self._read()
        await self._apply(spooled.values())
        self.may_have_spool |= bool(spooled)
        if len(spooled) < _MAX_NOTICE_DIGESTS:
            self._heard_all_at = began_at
            if not record.must_recheck:
                record.deletes_read_at = asked_at

    async def post(self, digests: Sequence[bytes]) -> None:
        """Afterwards every daemon will hear of them, whatever becomes of this one."""
        if self._is_still(NOTICE_SECONDS) and not self._turn.locked():
            async with self._turn:
                if await self._append(digests, NOTICE_SECONDS):
                    return
        # A name of its own, or it could be removed along with an earlier delete's.
        names = [f"{SPOOL}{digest.hex()}-{secrets.token_hex(8)}" for digest in digests]
        try:
            await asyncio.gather(*(self._calls.run(self._calls.bucket.put, n, b"") for n in names))
        finally:
            self.may_have_spool, self._spoolings = True, self._spoolings + 1

    async def merge_if_due(self) -> None:
        """Move the spool into the log."""
        seconds = NOTICE_SECONDS * (1 if self._wrote_last else random.uniform(3, 6))
        if self.may_have_spool and self._is_still(seconds) and not self._calls.problem:
            async with self._turn:
                await self._append((), seconds)

    def _is_still(self, seconds: float) -> bool:
        return time.monotonic() - self._moved_at >= seconds

    async def _append(self, digests: Sequence[bytes], still_seconds: float) -> bool:
        """Write a notice of these and the spool, if the log is still. Says whether it did."""
        record, bucket = self._state.record, self._calls.bucket
        etag = await self._read()
        if not self._is_still(still_seconds):
            return False
        spoolings, spooled = self._spoolings, await self._calls.run(_spooled, bucket)
        if not (spooled or digests):
            self.may_have_spool = self._spoolings != spoolings
            return False
        # Now, since a daemon does not read its own notices.
        await self._apply(spooled.values())
        notice = NoticeRecord(number=record.next_number, digests={*digests, *spooled.values()})
        try:
            await self._calls.run(sealed.replace, bucket, slot_name(notice.number), notice, etag, 2)
        except PreconditionFailed:
            self._moved_at, self._wrote_last = time.monotonic(), False
            return False
        record.next_number += 1
        # Others may be spooling behind it.
        self._moved_at, self._wrote_last, self.may_have_spool = time.monotonic(), True, True
        if spooled:
            with contextlib.suppress(Unavailable):  # The next notice repeats them.
                await self._calls.run(bucket.delete, list(spooled))
        return True

    async def recheck(self) -> None:
        """Make up for the notices that were missed, if any were."""
        async with self._recheck_turn:
            while self._state.record.must_recheck:
                gaps, began_at = self._gaps, self._state.clock.now()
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
        except (Damaged, sealed.TooNew) as error:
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
            try:
                notice, etag = await self._slot(record.next_number)
            except sealed.DamagedObject as error:
                if (damaged := damaged + 1) > _ROUNDS:
                    raise Damaged(f"{error}; remove all that lies beside it") from None
                log.error("%s; checking each session instead", error)
                await self._skip_to(record.next_number + 1)
                continue
            if notice.number < record.next_number:
                self._is_read = True
                return etag
            if notice.number > record.next_number:
                await self._skip_to(await self._find_end(notice.number))
                continue
            self._moved_at, self._wrote_last = time.monotonic(), False
            await self._apply(notice.digests)
            record.next_number += 1

    async def _apply(self, digests: Collection[bytes]) -> None:
        rows = await self._histories.records(digests)
        for at in range(0, len(rows), _RECHECKED_AT_ONCE):
            await asyncio.gather(*map(self._apply_delete, rows[at : at + _RECHECKED_AT_ONCE]))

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
        except (Damaged, sealed.TooNew, Overloaded) as error:
            log.error("%s", error)

    async def _slot(self, number: int) -> tuple[NoticeRecord, str]:
        name = slot_name(number)
        notice, etag = await self._calls.run(sealed.read, self._calls.bucket, name, NoticeRecord)
        return notice or NoticeRecord(), etag

    async def _has(self, number: int) -> bool:
        """Whether that notice has surely been posted."""
        try:
            return (await self._slot(number))[0].number >= number
        except sealed.DamagedObject:
            return False

    async def _find_end(self, posted: int) -> int:
        """The number of the first notice after `posted` that has yet to be."""
        step = 1
        while await self._has(posted + step):
            posted, step = posted + step, 2 * step
        while step := step // 2:
            posted += step * await self._has(posted + step)
        return posted + 1
