"""A pool of threads that tells when one of its jobs hangs, and that no exit waits for."""

import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_Job = tuple[Future[Any], Callable[[], Any], float]

_IDLE_SECONDS = 10.0


class Workers:
    """Jobs start in order. Threads come with the work, and go when there is none."""

    def __init__(self, name: str, limit: int) -> None:
        self._name = name
        self._limit = limit
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._unfinished = 0
        self._threads: set[threading.Thread] = set()
        self._running: dict[Future[Any], float] = {}
        """With the patience of each, oldest first. The others may be waiting behind the oldest."""
        self._due_at = math.inf

    @property
    def is_stalled(self) -> bool:
        return self._due_at < time.monotonic()

    def submit(self, work: Callable[[], _Result], patience_seconds: float) -> Future[_Result]:
        """The pool is stalled while the job has been its oldest for longer than its patience."""
        future: Future[_Result] = Future()
        with self._lock:
            if len(self._threads) <= min(self._unfinished, self._limit - 1):
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                thread.start()
                self._threads.add(thread)
            self._unfinished += 1
            self._jobs.put((future, work, patience_seconds))
        return future

    def _serve(self) -> None:
        while True:
            try:
                job = self._jobs.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if self._jobs.empty():
                        self._threads.discard(threading.current_thread())
                        return
                continue
            if job is None:
                return
            self._run(*job)
            del job  # It holds views of the caller's memory.

    def _run(self, future: Future[Any], work: Callable[[], Any], patience_seconds: float) -> None:
        result, failure = None, None
        if is_wanted := future.set_running_or_notify_cancel():
            with self._lock:
                self._running[future] = patience_seconds
                if len(self._running) == 1:
                    self._watch_oldest()
            try:
                result = work()
            except Exception as error:  # noqa: BLE001
                failure = error
        with self._lock:
            self._unfinished -= 1
            was_oldest = next(iter(self._running), None) is future
            self._running.pop(future, None)
            if was_oldest:
                self._watch_oldest()
        if failure:
            future.set_exception(failure)
        elif is_wanted:
            future.set_result(result)

    def _watch_oldest(self) -> None:
        self._due_at = time.monotonic() + next(iter(self._running.values()), math.inf)

    def close(self) -> bool:
        """Wait for the jobs, unless one hangs. Says whether all are over."""
        with self._lock:
            threads, self._threads = self._threads, set()
            for _ in threads:
                self._jobs.put(None)
        for thread in threads:
            while thread.is_alive():
                if self.is_stalled:
                    return False
                thread.join(0.1)
        return True
