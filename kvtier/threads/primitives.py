"""The standard library's primitives, changed so that an interrupt leaves no lock of theirs held."""

import _thread
import concurrent.futures
import queue
import sys
import threading
from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

from kvtier.threads.interrupts import to_the_end, undoing

Result = TypeVar("Result")

# A signal that reaches another thread, or comes just before a wait, is handled only after it.
_SIGNAL_SECONDS = 0.2


class Condition(threading.Condition):
    if not TYPE_CHECKING:
        # With these, `with` reaches the lock through C alone.
        __enter__ = property(attrgetter("_lock.__enter__"))
        __exit__ = property(attrgetter("_lock.__exit__"))

        def wait(self, timeout=None):
            try:
                return super().wait(timeout)
            except BaseException:
                if not self._is_owned():
                    self.acquire()
                raise


class Event(threading.Event):
    def __init__(self) -> None:
        super().__init__()
        self._cond = Condition()


class Future(concurrent.futures.Future[Result]):
    def __init__(self) -> None:
        super().__init__()
        self._condition = Condition()
        self.has_callbacks = False

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        self.has_callbacks = True
        super().add_done_callback(fn)


def fulfil(future: concurrent.futures.Future[Result], work: Callable[[], Result]) -> None:
    """Do the work on this thread, unless the future is cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            result = work()
        except BaseException as error:  # noqa: BLE001 - the future hands it to the caller
            future.set_exception(error)
        else:
            future.set_result(result)


def stop(*futures: concurrent.futures.Future[Any]) -> None:
    """Once this is over, however it ends, each future's work is over or will never begin."""
    to_the_end(lambda: [future.cancel() or future.exception() for future in futures])


def start_thread(thread: threading.Thread) -> bool:
    """Says whether a thread could be had. After an interrupt, it may or may not run."""
    # Python 3.11 would start one that never runs, as for a call in a global's `__del__`.
    if sys.is_finalizing():
        return False
    if not _is_main_thread():
        return _start(thread)
    # An interrupt inside `Thread.start` can block the new thread for good, and Python's exit.
    answers: queue.SimpleQueue[bool] = queue.SimpleQueue()
    try:
        _thread.start_new_thread(lambda: answers.put(_start(thread)), ())
    except RuntimeError:
        return False
    return answers.get()


def spawn(
    future: Future[Result], work: Callable[[], Result], name: str, *, daemon: bool = False
) -> threading.Thread:
    """`fulfil` on a new thread, or on this one if none can be had."""
    thread = threading.Thread(target=fulfil, args=(future, work), name=name, daemon=daemon)
    if not start_thread(thread):
        fulfil(future, work)
    return thread


def shielded(work: Callable[[], Result], name: str) -> Result:
    """Do the work where no interrupt reaches it. After one, it goes on with nobody waiting."""
    if not _is_main_thread():
        return work()
    future: Future[Result] = Future()
    spawn(future, work, name, daemon=True)
    return future.result()


def cancellable(work: Callable[[], Result], cancel: Callable[[], object], name: str) -> Result:
    """As `shielded`, but an interrupt calls `cancel`, and goes on once the work has ended."""
    if not _is_main_thread():
        return work()
    future: Future[Result] = Future()

    def wait() -> Result:
        ended = Event()
        future.add_done_callback(lambda _: ended.set())
        spawn(future, work, name, daemon=True)
        while not ended.wait(_SIGNAL_SECONDS):
            pass
        return future.result()

    def give_up() -> None:
        if not future.cancel() and not future.done():
            cancel()
            stop(future)

    return undoing(wait, give_up)


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _start(thread: threading.Thread) -> bool:
    try:
        thread.start()
    except RuntimeError:
        return False
    return True
