"""Group commit: changes that arrive during one fsync share the next.

A commit costs several times the processor time of one save in it, and a good drive is so quick
that few saves would ever meet. So where saves have lately overlapped, they wait for each other.
"""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from kvtier.core.errors import Unavailable
from kvtier.history.database import Change, Database

log = logging.getLogger(__name__)

_Waiting = tuple[Sequence[Change], asyncio.Future[None]]
# The deletes of this long share the key file's fsync.
_DESTROY_SECONDS = 1.0
# Counted from the end of the last commit.
_GATHER_SECONDS = 0.008


class Journal:
    """It also has the keys of erased sessions destroyed. Made on the daemon's loop."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._thread = ThreadPoolExecutor(1, "kvtier-journal")
        self._waiting: list[_Waiting] = []
        self._busy = False
        self._groups = 0
        self._saves = 0
        """How many of those that wait are saves."""
        self._expected_saves = 0
        """As many as were in the last group, or came during it. A lone writer thus never waits."""
        self._gather_until = 0.0
        self._timer: asyncio.Handle | None = None
        self._destroying: asyncio.Task[None] | None = None
        self._destroy_soon()

    def recover(self) -> None:
        """For a database that was opened without `recover`. Blocks, and raises `Damaged`."""
        self.database.recover()
        self._destroy_soon()

    @property
    def mark(self) -> int | None:
        """Stays the same for as long as the database does. None while a commit is under way."""
        return None if self._busy or self._waiting else self._groups

    def commit(self, changes: Sequence[Change], *, is_save: bool = False) -> asyncio.Future[None]:
        """Done once the changes, and all before them, are durable. Cancelling stops nothing."""
        done = asyncio.get_running_loop().create_future()
        self._waiting.append((changes, done))
        self._saves += is_save
        self._schedule()
        return done

    def mend_keys(self) -> asyncio.Future[bool]:
        return asyncio.get_running_loop().run_in_executor(self._thread, self.database.mend_keys)

    def _schedule(self) -> None:
        if self._busy or not self._waiting:
            return
        loop = asyncio.get_running_loop()
        if len(self._waiting) == self._saves < self._expected_saves:
            self._timer = self._timer or loop.call_at(self._gather_until, self._start)
            return
        if self._timer is not None:
            self._timer.cancel()
        # What else comes in this turn of the loop goes along.
        self._timer = loop.call_soon(self._start)

    def _start(self) -> None:
        loop, group, saves = asyncio.get_running_loop(), self._waiting, self._saves
        self._waiting, self._saves, self._timer, self._busy = [], 0, None, True
        self._groups += 1

        def write() -> None:
            errors = self._write([changes for changes, _ in group])
            loop.call_soon_threadsafe(self._finish, group, saves, errors)

        self._thread.submit(write)

    def _write(self, commits: list[Sequence[Change]]) -> list[Exception | None]:
        try:
            self.database.apply([change for changes in commits for change in changes])
        except Exception as error:  # noqa: BLE001 - it goes to those who wait
            if len(commits) == 1:
                return [error]
            # A save that the disk has no room for must not take a delete down with it.
            return [self._write([changes])[0] for changes in commits]
        return [None] * len(commits)

    def _finish(self, group: list[_Waiting], saves: int, errors: list[Exception | None]) -> None:
        self._busy = False
        if saves:
            self._expected_saves = saves + self._saves
            self._gather_until = asyncio.get_running_loop().time() + _GATHER_SECONDS
        self._schedule()
        self._destroy_soon()
        for (_, done), error in zip(group, errors, strict=True):
            if done.cancelled():
                continue
            if error is None:
                done.set_result(None)
            else:
                done.set_exception(error)

    def _destroy_soon(self) -> None:
        if self.database.has_spent_keys and (self._destroying is None or self._destroying.done()):
            self._destroying = asyncio.create_task(self._destroy_keys())

    async def _destroy_keys(self) -> None:
        loop, has_failed = asyncio.get_running_loop(), False
        while self.database.has_spent_keys:
            await asyncio.sleep(_DESTROY_SECONDS)
            try:
                await loop.run_in_executor(self._thread, self.database.destroy_keys)
            except Unavailable as error:
                if not has_failed:
                    log.error("%s", error)
                has_failed = True

    def close(self) -> None:
        if self._destroying is not None:
            self._destroying.cancel()
        if self._timer is not None:
            self._timer.cancel()
            self._start()
        self._thread.shutdown()
        self.database.close()
