"""Keeps a fork from happening while a thread is inside gRPC, which can crash the child.

The gate takes no lock, so a call pays little for it, and an interrupt leaves nothing held.
"""

import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from kvtier.threads.interrupts import finishing

Result = TypeVar("Result")

_POLL_SECONDS = 0.001
# A fork's other hooks may need a lock that the thread which waits for it holds.
_LONGEST_WAIT_SECONDS = 1.0


class _Gate:
    """Many may be inside at once. A fork holds new ones back, and waits until none is."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._inside: dict[object, tuple[int, Callable[[], object] | None]] = {}
        self._forking: set[int] = set()

    def enter(self, holder: object, wake: Callable[[], object] | None = None) -> None:
        """A fork calls `wake`, on its own thread, to have the holder enter again.

        The holder is outside for as long as that waits.
        """
        entry = self._inside[holder] = threading.get_ident(), wake
        if self._forking and not self._holds_up_a_fork(holder):
            ends_at = time.monotonic() + _LONGEST_WAIT_SECONDS
            while self._forking and time.monotonic() < ends_at:
                del self._inside[holder]
                time.sleep(_POLL_SECONDS)
                self._inside[holder] = entry

    def _holds_up_a_fork(self, holder: object) -> bool:
        """Whether this thread forks, or is inside for another holder, as a finalizer finds it."""
        own, inside = threading.get_ident(), self._inside.copy()
        del inside[holder]
        return own in self._forking or any(thread == own for thread, _ in inside.values())

    def leave(self, holder: object) -> None:
        self._inside.pop(holder, None)

    def run(self, work: Callable[[], Result]) -> Result:
        """Do work that does not block, inside."""

        def inside() -> Result:
            self.enter(work)
            return work()

        return finishing(inside, lambda: self.leave(work))

    def before_fork(self) -> None:
        own = threading.get_ident()
        self._forking.add(own)
        while wakes := [wake for thread, wake in self._inside.copy().values() if thread != own]:
            for wake in filter(None, wakes):
                wake()
            time.sleep(_POLL_SECONDS)

    def after_fork(self) -> None:
        self._forking.discard(threading.get_ident())


no_fork = _Gate()
os.register_at_fork(
    before=no_fork.before_fork, after_in_parent=no_fork.after_fork, after_in_child=no_fork.reset
)
