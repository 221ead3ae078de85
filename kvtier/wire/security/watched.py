"""Files that are replaced while a process runs, such as certificates and tokens."""

import logging
import os
import stat
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Generic, TypeVar

from kvtier.core.errors import Error

log = logging.getLogger(__name__)

T = TypeVar("T")

POLL_SECONDS = 1.0


class Watched(Generic[T]):
    """What `load` last made of some files without an error.

    It takes no lock, so a fork or an interrupt can leave none held. Two threads may both load.
    """

    def __init__(self, paths: Iterable[str | Path], load: Callable[[], T]) -> None:
        """Raises what the first `load` raises."""
        self._paths = [os.path.expanduser(path) for path in paths]
        self._load = load
        self._stamps: object = self._stamp()
        self.value = load()
        self._polled_at = time.monotonic()
        self._problem = ""

    def __repr__(self) -> str:
        return f"Watched({self._paths})"

    def recent(self) -> T:
        """The value, at most `POLL_SECONDS` old. Cheap enough for every call."""
        if time.monotonic() - self._polled_at >= POLL_SECONDS:
            self.poll()
        return self.value

    def poll(self, settle_seconds: float = 0.0) -> bool:
        """Load the files if they have changed, and then stay as they are for `settle_seconds`."""
        self._polled_at = time.monotonic()
        if (stamps := self._stamp()) == self._stamps:
            return False
        time.sleep(settle_seconds)
        try:
            value = self._load()
        except (Error, OSError) as error:
            # Tried again at each poll: time alone mends a certificate that is not yet valid.
            if str(error) != self._problem and self._stamp() == stamps:
                self._problem = str(error)
                log.warning("keeping what was last read without a mistake: %s", error)
            return False
        if self._stamp() != stamps:
            return False
        self.value, self._stamps, self._problem = value, stamps, ""
        return True

    def _stamp(self) -> list[object]:
        return [_stamp(path) for path in self._paths]


def _stamp(path: str) -> object:
    """Of the file that the path leads to today: Kubernetes swaps a link on the way there."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    # A pipe can be read only once.
    if not stat.S_ISREG(found.st_mode):
        return "not a file"
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
