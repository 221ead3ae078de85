"""Work on the whole store, in slices between which the loop serves calls."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from itertools import islice
from typing import TypeVar

_Item = TypeVar("_Item")

SLICE_SECONDS = 0.001
# A call takes several turns of the loop, and threads that need the interpreter between them.
# A bare yield would give it one turn, and them no time at all.
_REST_SECONDS = 0.001
_BATCH_ITEMS = 512


async def in_slices(items: Iterable[_Item]) -> AsyncIterator[_Item]:
    """The time that the caller spends on an item counts. Anything may change between two."""
    rest_at = time.monotonic() + SLICE_SECONDS
    for item in items:
        yield item
        if time.monotonic() >= rest_at:
            await asyncio.sleep(_REST_SECONDS)
            rest_at = time.monotonic() + SLICE_SECONDS


def in_batches(items: Iterable[_Item]) -> AsyncIterator[list[_Item]]:
    """As `in_slices`, for work on each item that would take less time than a look at the clock."""
    rest = iter(items)
    return in_slices(iter(lambda: list(islice(rest, _BATCH_ITEMS)), []))


class Pacer:
    """For work that a caller waits for. It gives the loop a turn after every so many items."""

    def __init__(self, items: int) -> None:
        self._items = self._left = items

    async def did(self, items: int) -> None:
        self._left -= items
        if self._left <= 0:
            self._left = self._items
            await asyncio.sleep(0)
