"""Frees the calls whose send outlasts them, once their peer reads again or is gone."""

import os
import threading
import time
from collections.abc import Callable

from kvtier.threads.primitives import start_thread
from kvtier.wire.forks import no_fork

_PAUSE_SECONDS = 0.2


class _CallReaper:
    """Has a thread only while there are any, which sleeps outside gRPC so that forks go on."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._tries: set[Callable[[], bool]] = set()
        self._lock = threading.RLock()
        self._is_running = False

    def add(self, try_to_free: Callable[[], bool]) -> None:
        """It is called until it returns True, and must not block."""
        with self._lock:
            if not self._is_running:
                start_thread(threading.Thread(target=self._run, name="kvtier-reap", daemon=True))
            self._tries.add(try_to_free)

    def _run(self) -> None:
        with self._lock:
            if self._is_running:
                return
            self._is_running = True
        while True:
            time.sleep(_PAUSE_SECONDS)
            self._tries -= {each for each in self._tries.copy() if no_fork.run(each)}
            with self._lock:
                if not self._tries:
                    self._is_running = False
                    return


reaper = _CallReaper()
os.register_at_fork(after_in_child=reaper.reset)
