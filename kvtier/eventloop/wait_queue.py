"""A first-come, first-served wait for something scarce."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from kvtier.wire.deadline import Deadline

Got = TypeVar("Got")

PATIENCE_SECONDS = 3.0
"""How long a queue may stand still before those in it give up, and do without."""


class WaitQueue:
    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._changed = asyncio.Event()
        self._waiters: dict[asyncio.Timeout, Deadline] = {}

    @property
    def is_empty(self) -> bool:
        return not self._waiters

    def wake(self) -> None:
        """Have the first in the queue try again."""
        self._changed.set()

    async def wait(self, attempt: Callable[[], Got | None], deadline: Deadline) -> Got | None:
        """Repeat `attempt` in turn until it gives something, or None if that takes too long."""
        if self.is_empty and (got := attempt()) is not None:
            return got
        timeout = asyncio.timeout_at(deadline.within(PATIENCE_SECONDS).at)
        try:
            async with timeout:
                self._waiters[timeout] = deadline
                async with self._turn:
                    while (got := attempt()) is None:
                        self._changed.clear()
                        await self._changed.wait()
        except TimeoutError:
            return None
        finally:
            del self._waiters[timeout]
        for other, its_deadline in self._waiters.items():
            if not other.expired():
                other.reschedule(its_deadline.within(PATIENCE_SECONDS).at)
        return got


class TenantWaitQueues:
    """A queue for each tenant, so that none waits behind another that can't be served."""

    def __init__(self) -> None:
        self._queues: dict[str, WaitQueue] = {}

    def __bool__(self) -> bool:
        return bool(self._queues)

    def __contains__(self, tenant: str) -> bool:
        return tenant in self._queues

    def wake(self) -> None:
        for queue in self._queues.values():
            queue.wake()

    async def wait(
        self, tenant: str, attempt: Callable[[], Got | None], deadline: Deadline
    ) -> Got | None:
        queue = self._queues.get(tenant) or self._queues.setdefault(tenant, WaitQueue())
        try:
            return await queue.wait(attempt, deadline)
        finally:
            if queue.is_empty:
                del self._queues[tenant]
