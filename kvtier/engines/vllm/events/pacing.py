"""The events' thread shares the GIL with vLLM's scheduler, so it works in short pieces."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")

REST_RATIO = 3
"""After each piece of work the thread rests this many times as long."""
PIECE_CHUNKS = 256


def paced(items: Iterable[_Item], piece: int = PIECE_CHUNKS) -> Iterator[_Item]:
    """The caller's work on each item counts too."""
    began_at = time.thread_time()
    for count, item in enumerate(items, 1):
        yield item
        if not count % piece:
            time.sleep(REST_RATIO * (time.thread_time() - began_at))
            began_at = time.thread_time()


def drain(queue: deque[_Item]) -> None:
    """`clear` would free all that only the queue refers to in one piece."""
    for _ in paced(range(len(queue))):
        queue.pop()
