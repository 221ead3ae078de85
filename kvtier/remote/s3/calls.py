"""Runs blocking calls to the bucket on threads, and knows whether it is worth waiting for one."""

import asyncio
import math
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from kvtier.core.errors import Unavailable
from kvtier.threads.breaker import Breaker
from kvtier.tiers.base import TierError
from kvtier.tiers.bucket import Bucket, PreconditionFailed
from kvtier.wire.deadline import Deadline

Result = TypeVar("Result")

BEST_EFFORT_SECONDS = 1.0
"""The longest that a call waits for S3 when it could also do without."""
_THREADS = 48
_MAX_TASKS = 1024


class BucketCalls:
    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket
        # No trials are needed: the calls that can't do without the bucket always go to it.
        self._errors, self._delays = Breaker(1, math.inf), Breaker(1, math.inf)
        self._threads = ThreadPoolExecutor(_THREADS, "kvtier-s3")
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def is_down(self) -> bool:
        """Whether the last call has failed."""
        return self._errors.is_tripped

    @property
    def problem(self) -> str:
        """Why the bucket is taken to be failing or slow, until a call to it succeeds."""
        return self._errors.last_failure or self._delays.last_failure

    async def run(self, call: Callable[..., Result], *arguments: object) -> Result:
        """Raises `Unavailable` for any failure of the bucket, except `PreconditionFailed`."""
        try:
            result = await asyncio.get_running_loop().run_in_executor(
                self._threads, call, *arguments
            )
        except PreconditionFailed:
            raise
        except TierError as error:
            self._errors.failed(str(error))
            raise Unavailable(f"S3 fails: {error}") from None
        self._errors.succeeded()
        self._delays.succeeded()
        return result

    def start(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        """Work that runs to its end, whoever stops waiting for it."""
        if len(self._tasks) >= _MAX_TASKS:
            work.close()
            raise Unavailable(f"{_MAX_TASKS} calls are already waiting for S3")
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finish)
        return task

    def _finish(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()

    async def need(self, work: Coroutine[Any, Any, Result], deadline: Deadline) -> Result:
        task = self.start(work)
        await asyncio.wait([task], timeout=deadline.left_seconds)
        if not task.done():
            raise Unavailable(f"{self.bucket.url} did not answer in time")
        return task.result()

    async def try_for(self, work: Coroutine[Any, Any, Result], deadline: Deadline) -> Result | None:
        """None, soon, if the bucket fails. While it is known to, the work is not even begun."""
        if self.problem:
            work.close()
            return None
        wait_deadline = deadline.within(BEST_EFFORT_SECONDS)
        try:
            return await self.need(work, wait_deadline)
        except Unavailable as error:
            if wait_deadline != deadline:
                self._delays.failed(str(error))
            return None

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)
