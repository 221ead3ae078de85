"""Runs non-blocking saves, and keeps a session's calls in the order in which they were made."""

import math
from collections.abc import Callable
from typing import TypeVar

from kvtier.core.errors import Overloaded, Unavailable
from kvtier.threads.executor import Executor
from kvtier.threads.interrupts import undoing
from kvtier.threads.primitives import Future
from kvtier.wire.deadline import Deadline

Result = TypeVar("Result")

_THREADS = 4
_MAX_PENDING = 256


class SaveQueue:
    """A session's saves run one at a time, so a slow session holds up no other."""

    def __init__(self) -> None:
        self._executor = Executor("kvtier-save", _THREADS)
        self._is_closed = False

    def submit(
        self,
        session_id: str | None,
        job: Callable[[], Result],
        wait_seconds: float,
        deadline: Deadline | None = None,
    ) -> Future[Result]:
        """Past its `deadline` the job runs out of turn, so then it must only fail.

        If this raises, the job is over or never begins, since its caller can't wait for it.
        """
        executor, future = self._executor, Future[Result]()
        key = future if session_id is None else session_id

        def add() -> None:
            with executor.changed:
                executor.changed.wait_for(lambda: len(executor.jobs) < _MAX_PENDING, wait_seconds)
                if self._is_closed:
                    raise Unavailable("this kvtier client is closed")
                if len(executor.jobs) >= _MAX_PENDING:
                    raise Overloaded(
                        f"{_MAX_PENDING} saves are already pending in this client", 0.1
                    )
                executor.submit(future, key, job, deadline.at if deadline else math.inf)

        undoing(add, lambda: executor.withdraw(future))
        return future

    def wait_for(self, session_id: str | None, deadline: Deadline) -> None:
        """Wait for the session's saves that have been submitted."""
        jobs, changed = self._executor.jobs, self._executor.changed
        if jobs and session_id is not None:
            with changed:
                saves = [future for future, job in jobs.items() if job.key == session_id]
                if not changed.wait_for(
                    lambda: jobs.keys().isdisjoint(saves), deadline.left_seconds
                ):
                    raise Unavailable("an earlier save of this session did not finish in time")

    def close(self, deadline: Deadline | None) -> int:
        """Waits for the pending saves, each of which has a deadline. Returns how many it left."""
        jobs, changed = self._executor.jobs, self._executor.changed
        with changed:
            self._is_closed = True
            changed.wait_for(lambda: not jobs, deadline.left_seconds if deadline else None)
            left = [future for future in jobs if not future.done()]
        # The last first, so that no save runs after an earlier one of its session was cancelled.
        for future in reversed(left):
            future.cancel()
        self._executor.join(deadline.left_seconds if deadline else None)
        return len(left)
