"""An index that is mended whenever a call finds it damaged."""

import errno
import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import TypeVar

from kvtier.tiers.disk.extents import ExtentFiles
from kvtier.tiers.disk.folder import Folder
from kvtier.tiers.disk.index.client import Index, IndexDamaged
from kvtier.tiers.disk.index.recovery import mend
from kvtier.tiers.disk.record import Rows

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")


class RecoveringIndex:
    """For any thread. Calls block, and raise only `OSError`."""

    def __init__(self, folder: Folder, files: ExtentFiles, limit_bytes: int) -> None:
        self.lock = threading.RLock()
        """Held during each call and each rebuild."""
        self._folder = folder
        self._files = files
        self._limit_bytes = limit_bytes
        self._index: Index | None = None

    def create(self) -> None:
        self._index = Index(self._folder.index, self._limit_bytes)
        self._index.create()
        self._folder.sync()

    def call(self, call: Callable[[Index], _Result], live: Callable[[], Rows] | None) -> _Result:
        """After damage, it is made again on a new index, which has only the `live` serials."""
        with self.lock:
            try:
                return call(self._opened())
            except IndexDamaged as error:
                log.warning("The index in %s is damaged (%s); mending it", self._folder.path, error)
            self.rebuild(live() if live else None)
            try:
                return call(self._opened())
            except IndexDamaged as error:
                self._stop()
                raise OSError(errno.EIO, f"its index can't be mended: {error}") from None

    def rebuild(self, live: Rows | None) -> None:
        with self.lock:
            self._stop()
            try:
                count = mend(self._folder, self._files, self._limit_bytes, live)
            except IndexDamaged as error:
                raise OSError(errno.EIO, f"its index can't be rebuilt: {error}") from None
        log.info("The new index in %s has %d chunks", self._folder.path, count)

    def _opened(self) -> Index:
        if self._index is None:
            with ExitStack() as stack:
                index = Index(self._folder.index, self._limit_bytes)
                stack.enter_context(closing(index)).open()
                stack.pop_all()
            self._index = index
        return self._index

    def _stop(self) -> None:
        index, self._index = self._index, None
        if index:
            index.close()

    def close(self) -> None:
        if self._index:
            with suppress(OSError, IndexDamaged):
                self._index.sync()
        self._stop()
