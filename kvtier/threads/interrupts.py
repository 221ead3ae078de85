"""Clean-up that takes place wherever an interrupt comes.

What is to be cleaned up is made first, empty, and is filled by the work. The clean-up is harmless
if repeated, and forgets each thing only once it has ended it, so a second run finishes the first.
"""

import contextlib
import threading
import traceback
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

Result = TypeVar("Result")
_Value = TypeVar("_Value")
_Entered = TypeVar("_Entered", covariant=True)

_CONDITION_CODE = (threading.Condition.__enter__.__code__, threading.Condition.__exit__.__code__)


class Resource(Protocol[_Entered]):
    """Holds nothing until it is entered."""

    def __enter__(self) -> _Entered: ...

    def __exit__(self, *error: Any) -> None: ...

    def close(self) -> None: ...


def using(resource: Resource[_Value], work: Callable[[_Value], Result]) -> Result:
    """As `with resource as value: return work(value)`."""
    try:
        with resource as value:
            return work(value)
    except BaseException:
        resource.close()
        raise


def finishing(work: Callable[[], Result], end: Callable[[], object]) -> Result:
    """As `try: return work()` and `finally: end()`."""
    try:
        try:
            return work()
        finally:
            end()
    except BaseException:
        end()
        raise


def undoing(work: Callable[[], Result], undo: Callable[[], object]) -> Result:
    """As `finishing`, but only if the work raises."""
    try:
        try:
            return work()
        except BaseException:
            undo()
            raise
    except BaseException:
        undo()
        raise


def holding(
    lock: threading.RLock, wait_seconds: float, work: Callable[[], Result], otherwise: Exception
) -> Result:
    """As `with lock`, but raises `otherwise` after `wait_seconds`."""
    try:
        if not lock.acquire(timeout=wait_seconds):
            raise otherwise
        return work()
    finally:
        # Only the lock knows whether an interrupt came before it was taken, or after.
        try:  # noqa: SIM105 - `suppress` is Python, so an interrupt could come first
            lock.release()
        except RuntimeError:
            pass


def to_the_end(wait: Callable[[], object]) -> None:
    """Hold interrupts back until `wait` has returned. It must raise nothing of its own."""
    interrupt = None
    while True:
        try:
            wait()
            break
        except BaseException as error:  # noqa: BLE001 - it is raised below
            interrupt = error
    if interrupt is not None:
        raise interrupt


def unlock(error: BaseException) -> None:
    """Release what an interrupt left locked in a library that does not expect one."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code in _CONDITION_CODE:
            with contextlib.suppress(RuntimeError):  # This thread does not hold it.
                frame.f_locals["self"].release()
    # A context manager that is a generator keeps its locks for as long as a frame refers to it.
    traceback.clear_frames(error.__traceback__)
