"""Sends the `UnsentQueue` to the bucket, behind the local commits. Keys are sessions' digests."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator
from itertools import islice

from kvtier.core.errors import Conflict, Damaged, Error, Unavailable
from kvtier.history import Session, Sessions
from kvtier.history.unsent import Unsent
from kvtier.remote.histories.delete_log import DeleteLog
from kvtier.remote.histories.replicator import HistoryReplicator
from kvtier.threads.breaker import Breaker
from kvtier.threads.outage import Outage
from kvtier.tiers.base import is_logged
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1.records_pb2 import DeletionRecord

log = logging.getLogger(__name__)

_AT_ONCE = 16
# Long enough for a save's KV to be stored, so that one head carries the history and the chain.
_DELAY_SECONDS = 0.3
_RETRY_SECONDS = 1.0


class Outbox:
    def __init__(
        self, sessions: Sessions, histories: HistoryReplicator, delete_log: DeleteLog
    ) -> None:
        self._breaker = Breaker(1, _RETRY_SECONDS)
        self._outage = Outage(log, "sending histories to S3", "they will be retried")
        self._sessions = sessions
        self._histories = histories
        self._delete_log = delete_log
        self._unsent = sessions.unsent
        self._queue = self._unsent.entries
        self._sending: dict[bytes, Unsent] = {}
        """The batch that is under way."""
        self._alone: dict[bytes, Unsent] = {}
        """Histories that someone waits for. They go beside the batch, which may be slow."""
        self._awaited: asyncio.Queue[bytes] = asyncio.Queue(_AT_ONCE)
        self._failures = 0
        self._expedited: set[bytes] = set()
        self._flushes = 0
        self._wake = self._unsent.has_work
        self._stepped = asyncio.Event()

    def __len__(self) -> int:
        under_way = self._sending.keys() | self._alone.keys()
        return len(self._queue) + sum(key not in self._queue for key in under_way)

    @property
    def note(self) -> str:
        return self._breaker.last_failure

    @property
    def lag_seconds(self) -> float:
        now = self._sessions.now()
        return max(0.0, now - min((entry.since for entry in self._entries()), default=now))

    def _entries(self) -> Iterator[Unsent]:
        for place in (self._alone, self._sending, self._queue):
            yield from place.values()

    def _entries_of(self, key: bytes) -> list[Unsent]:
        return [place[key] for place in (self._alone, self._sending, self._queue) if key in place]

    async def wait_for_history(
        self, session: Session, version: int, deadline: Deadline, *, retries: bool
    ) -> None:
        """Raises `Unavailable` if it has not arrived, and `Conflict` if it lost."""

        def is_settled() -> bool:
            return session.replica.version >= version or not session.is_unsent

        if not await self._send_now(session.digest, is_settled, deadline, retries):
            raise Unavailable(
                f"the history of session {session.id!r} is durable in this daemon, but has not yet "
                f"reached S3{self.note and ': ' + self.note}"
            )
        is_deleted = await self._histories.is_deleted(session, version, deadline)
        if is_deleted or any(version in lost for lost in session.lost_versions):
            raise Conflict(
                f"another daemon wrote or deleted session {session.id!r} first; a save that loses "
                "is kept as a branch in the bucket. Read the session again"
            )

    async def wait_for_delete(self, key: bytes, deadline: Deadline, *, retries: bool) -> bool:
        """Says whether it has arrived."""
        deletions = self._unsent.deletions
        await self._send_now(key, lambda: key not in deletions, deadline, retries)
        return key not in deletions

    async def _send_now(
        self, key: bytes, is_done: Callable[[], bool], deadline: Deadline, retries: bool
    ) -> bool:
        """Send what is queued of the session, and go on until `is_done`.

        Failures are waited out if `retries`. Otherwise the first one gives False.
        """

        def failures() -> int:
            return max((entry.failures for entry in self._entries_of(key)), default=0)

        serial, failures_before = self._unsent.serial, failures()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline.at):
                while not is_done() or any(one.serial <= serial for one in self._entries_of(key)):
                    if failures() > failures_before and not retries:
                        return False
                    self.expedite(key)
                    await self._stepped.wait()
                return True
        return False

    def expedite(self, key: bytes) -> None:
        if key not in self._queue or key in self._alone or key in self._sending:
            return
        # Deletes share a line in the log, and only the batches pause between failures.
        if key in self._unsent.deletions or self.note or self._awaited.full():
            self._expedited.add(key)
            self._wake.set()
        else:
            self._alone[key] = self._queue.pop(key)
            self._awaited.put_nowait(key)

    async def flush(self) -> None:
        """Wait for all that is queued now. Raises `Unavailable` if some of it fails."""
        serial, failures = self._unsent.serial, self._failures
        self._flushes += 1
        self._wake.set()
        try:
            while any(entry.serial <= serial for entry in self._entries()):
                await self._stepped.wait()
                if self._failures != failures:
                    raise Unavailable(f"{len(self)} histories have not reached S3: {self.note}")
        finally:
            self._flushes -= 1

    async def run(self) -> None:
        await asyncio.gather(self._send_batches(), *(self._send_alone() for _ in range(_AT_ONCE)))

    async def _send_alone(self) -> None:
        while True:
            key = await self._awaited.get()
            failed = await self._send({key: self._alone[key]})
            self._end_step({key: self._alone.pop(key)}, failed)

    async def _send_batches(self) -> None:
        while True:
            self._wake.clear()
            batch = self._sending = self._take()
            if not batch:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_DELAY_SECONDS / 3 if self._queue else None):
                        await self._wake.wait()
                continue
            failed = await self._send(batch)
            self._sending = {}
            self._end_step(batch, failed)
            # One history that always fails must not slow down the others.
            if failed and (len(failed) == len(batch) or len(failed) >= len(self._queue)):
                await asyncio.sleep(self._breaker.wait_seconds)

    def _end_step(self, entries: dict[bytes, Unsent], failed: set[bytes]) -> None:
        for key in failed:
            entry, later = entries[key], self._queue.pop(key, entries[key])
            name = entry.name or later.name
            self._queue[key] = entry._replace(name=name, failures=entry.failures + 1)
            self._wake.set()
        self._failures += bool(failed)
        self._stepped.set()
        self._stepped.clear()

    def _take(self) -> dict[bytes, Unsent]:
        now = self._sessions.now()
        keys = list(islice(self._expedited, _AT_ONCE))
        self._expedited.difference_update(keys)
        oldest = islice(self._queue.items(), _AT_ONCE - len(keys))
        # One from the future, as after the clock was set back, would hold up all behind it.
        keys += [
            key for key, one in oldest if self._flushes or abs(now - one.since) >= _DELAY_SECONDS
        ]
        # One at a time for each session, so that its delete never overtakes its history.
        ready = (key for key in dict.fromkeys(keys) if key not in self._alone)
        return {key: self._queue.pop(key) for key in ready if key in self._queue}

    async def _send(self, entries: dict[bytes, Unsent]) -> set[bytes]:
        """Returns the keys that must be tried again. Deletes go first."""
        errors: dict[bytes, Error] = {}

        async def attempt(keys: list[bytes], work: Awaitable[None]) -> None:
            try:
                await work
            except Error as error:
                errors.update(dict.fromkeys(keys, error))

        pending = self._unsent.deletions
        deletions = {key: pending[key] for key in entries if key in pending}
        await asyncio.gather(
            *(attempt([key], self._histories.write_tombstone(deletions[key])) for key in deletions)
        )
        if buried := [key for key in deletions if key not in errors]:
            await attempt(buried, self._announce([deletions[key] for key in buried]))
        living = [key for key in entries if key not in errors]
        await asyncio.gather(*(attempt([key], self._push(entries[key])) for key in living))
        if not errors:
            self._breaker.succeeded()
            self._outage.succeeded()
        else:
            self._breaker.failed(str(first := next(iter(errors.values()))))
            if not is_logged(first):
                self._outage.failed(self.note)
        return set(errors)

    async def _announce(self, deletions: list[DeletionRecord]) -> None:
        await self._delete_log.post([deletion.digest for deletion in deletions])
        await self._sessions.clear_deletions(deletions)

    async def _push(self, entry: Unsent) -> None:
        if entry.name is None:
            return
        await self._delete_log.join()
        try:
            await self._histories.push(*entry.name)
        except Damaged as error:
            log.error("not sent to S3: %s", error)
