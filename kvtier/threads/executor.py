"""A thread pool that keeps the jobs of one key in order, and that an interrupt leaves sound."""

import concurrent.futures
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from kvtier.threads.interrupts import to_the_end, undoing
from kvtier.threads.primitives import Condition, Future, fulfil, start_thread

Result = TypeVar("Result")

# Python's exit waits for these threads, and so for their jobs, and then for this long.
_IDLE_SECONDS = 0.1


class _Job(NamedTuple):
    key: Hashable
    work: Callable[[], Any]
    expires_at: float


class Executor:
    """At most `limit` jobs run at once, and one of each key.

    A job gives up its turn before its future's callbacks run, so those may wait for other jobs.
    """

    def __init__(self, name: str, limit: int) -> None:
        self.changed = Condition()
        """Guards the jobs, and is notified when one comes or goes."""
        self.jobs: dict[Future[Any], _Job] = {}
        """Those that wait or run, oldest first. For others to read."""
        self._name = name
        self._limit = limit
        self._pid = os.getpid()
        self._running: set[Future[Any]] = set()
        self._threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._free: set[threading.Thread] = set()
        self._has_expiries = False
        self._is_closing = False

    def submit(
        self,
        future: Future[Result],
        key: Hashable,
        work: Callable[[], Result],
        expires_at: float = math.inf,
    ) -> None:
        """From `expires_at` on the monotonic clock, the work runs out of turn, in order to fail.

        If this raises, the work is over or never begins. `RuntimeError` means no thread.
        """

        def add() -> None:
            concurrent.futures.Future.add_done_callback(future, self._on_done)
            with self.changed:
                self._has_expiries |= expires_at < math.inf
                self.jobs[future] = _Job(key, work, expires_at)
                if not self._dispatch() and not self._running:
                    raise RuntimeError("can't start new thread")

        undoing(add, lambda: self.withdraw(future))

    def withdraw(self, future: Future[Any]) -> None:
        """Take back a job whose future nobody has, or wait for it if it has begun."""

        def remove() -> None:
            with self.changed:
                self.changed.wait_for(lambda: future not in self._running)
                self.jobs.pop(future, None)
                self._dispatch()

        to_the_end(remove)

    def join(self, seconds: float | None = None) -> None:
        """Once the jobs are over, wait for the threads, and so for callbacks.

        A callback waits for nothing here, since two of them could wait for each other.
        """
        ends_at = time.monotonic() + (seconds or 0)
        with self.changed:
            self._is_closing = True
            self.changed.notify_all()
            threads = list(self._threads)
        if threading.current_thread() not in threads:
            for thread in threads:
                thread.join(None if seconds is None else max(0, ends_at - time.monotonic()))

    def _dispatch(self) -> bool:
        """Have a thread look at the jobs that wait. False if it needs one and can't have it."""
        self.changed.notify_all()
        if self._free or len(self.jobs) == len(self._running):
            return True
        if len(self._running) >= self._limit and not self._has_expiries:
            return True
        thread = threading.Thread(target=self._serve, name=self._name, daemon=False)
        if is_started := start_thread(thread):
            self._enlist(thread)
        return is_started

    def _enlist(self, thread: threading.Thread) -> None:
        self._threads.add(thread)
        self._free.add(thread)

    def _serve(self) -> None:
        # A callback may fork, and the child must not run its parent's jobs.
        while self._pid == os.getpid() and (future := self._take()):
            fulfil(future, self.jobs[future].work)
            if future.cancelled():
                self._end(future)
            del future

    def _take(self) -> Future[Any] | None:
        thread, idle_until = threading.current_thread(), time.monotonic() + _IDLE_SECONDS
        with self.changed:
            self._enlist(thread)
            while not (future := self._next(now := time.monotonic())):
                if self._is_closing or now >= idle_until:
                    # The last free thread stays while jobs wait, for when they expire.
                    if len(self._free) > 1 or len(self.jobs) == len(self._running):
                        self._free.remove(thread)
                        return None
                    idle_until = now + _IDLE_SECONDS
                self.changed.wait(idle_until - now)
            self._free.remove(thread)
            self._running.add(future)
            self._dispatch()
            return future

    def _next(self, now: float) -> Future[Any] | None:
        has_room, keys = len(self._running) < self._limit, set[Hashable]()
        for future, job in self.jobs.items():
            is_due = (has_room and job.key not in keys) or job.expires_at <= now
            if is_due and future not in self._running:
                return future
            keys.add(job.key)
        return None

    def _on_done(self, future: Any) -> None:
        """The first callback. A job that was cancelled keeps its place until its turn."""
        if not future.cancelled():
            self._end(future)

    def _end(self, future: Future[Any]) -> None:
        with self.changed:
            del self.jobs[future]
            self._running.remove(future)
            if not future.has_callbacks:
                self._free.add(threading.current_thread())
            self._dispatch()
