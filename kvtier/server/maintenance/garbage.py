"""Keeps Python's garbage collector away from the index.

A full collection visits every object, with the loop stopped: a second for a million chunks. So
objects that have lasted are frozen, which hides them from it. They are still freed with their last
reference. Only a cycle among them never is, so nothing that comes and goes may form one.

With a million chunks, a start spent 3.6 s collecting without this, and later paused for 1.4 s. With
it, the longest pause was 18 ms.
"""

import contextlib
import gc
import time
from collections.abc import Iterator

from kvtier.eventloop.periodic import REST_SECONDS, pause

_CPU_SECONDS = 0.5
_MAX_PAUSE_SECONDS = 0.001


@contextlib.contextmanager
def long_lived() -> Iterator[None]:
    """For a block that makes many objects, nearly all of which stay."""
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()


async def keep_sweeping() -> None:
    """Collect whenever the loop has done enough work to have made many objects.

    The collector's own counts won't do: they stand still while as much goes as comes.
    """
    swept_at = time.thread_time()
    while True:
        await pause(REST_SECONDS)
        if time.thread_time() - swept_at >= _CPU_SECONDS:
            sweep()
            swept_at = time.thread_time()


def sweep() -> None:
    """It goes by the time that it takes, since one dict may have a million entries to visit."""
    began_at = time.thread_time()
    gc.collect()
    if time.thread_time() - began_at > _MAX_PAUSE_SECONDS:
        gc.freeze()
