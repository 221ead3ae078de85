"""Group commit: changes that arrive during one fsync share the next."""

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


class Journal:
    """It also has the keys of erased sessions destroyed. Made on the daemon's loop."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._thread = ThreadPoolExecutor(1, "kvtier-journal")
        self._waiting: list[_Waiting] = []
        self._busy = False
        self._groups = 0
        self._destroying: asyncio.Task[None] | None = None
        self._destroy_soon()

    def recover(self) -> None:
        """For a database that was opened without `recover`. Blocks, and raises `Damaged`."""
        self.database.recover()
        self._destroy_soon()

    @property
    def mark(self) -> int | None:
        """Stays the same for as long as the database does. None while a commit is under way."""
        return None if self._busy else self._groups

    def commit(self, changes: Sequence[Change]) -> asyncio.Future[None]:
        """Done once the changes, and all before them, are durable. Cancelling stops nothing."""
        done = asyncio.get_running_loop().create_future()
        self._waiting.append((changes, done))
        self._start()
        return done

    def mend_keys(self) -> asyncio.Future[bool]:
        return asyncio.get_running_loop().run_in_executor(self._thread, self.database.mend_keys)

    def _start(self) -> None:
        if self._busy or not self._waiting:
            return
        group, self._waiting, self._busy = self._waiting, [], True
        self._groups += 1
        loop = asyncio.get_running_loop()
        written = loop.run_in_executor(self._thread, self._write, [one for one, _ in group])
        written.add_done_callback(lambda _: self._finish(group, written.result()))

    def _write(self, commits: list[Sequence[Change]]) -> list[Exception | None]:
        try:
            self.database.apply([change for changes in commits for change in changes])
        except Exception as error:  # noqa: BLE001 - it goes to those who wait
            if len(commits) == 1:
                return [error]
            # A save that the disk has no room for must not take a delete down with it.
            return [self._write([changes])[0] for changes in commits]
        return [None] * len(commits)

    def _finish(self, group: list[_Waiting], errors: list[Exception | None]) -> None:
        self._busy = False
        self._start()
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
        self._thread.shutdown()
        self.database.close()
