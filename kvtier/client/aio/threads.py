"""Between the caller's loop and the threads that run blocking calls."""

import asyncio
import contextlib
import inspect
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from kvtier.client.results import Saved
from kvtier.client.transfer.restore import Prefill
from kvtier.core.errors import Unavailable
from kvtier.memory.gpu.device import DeviceEvent
from kvtier.memory.views.view import View
from kvtier.threads.primitives import fulfil
from kvtier.wire.deadline import Deadline

Result = TypeVar("Result")

_THREADS = 128
_PATIENCE_SECONDS = 1.0


class CallThreads:
    """Not the loop's default executor, which a few slow restores would fill.

    A call that finds no thread by its deadline runs on a second pool, where it ends at once.
    """

    def __init__(self) -> None:
        self._pid = 0

    @property
    def executor(self) -> ThreadPoolExecutor:
        if self._pid != os.getpid():
            self._executor = ThreadPoolExecutor(_THREADS, "kvtier-call")
            self._late, self._pid = ThreadPoolExecutor(_THREADS, "kvtier-late"), os.getpid()
        return self._executor

    def start(
        self, call: Callable[[], Result], deadline: Deadline | None = None
    ) -> asyncio.Future[Result]:
        """A call with no deadline of its own is one that ends a lease or a ticket."""
        loop, future, claim = asyncio.get_running_loop(), Future[Result](), threading.Lock()

        def run() -> None:
            if claim.acquire(blocking=False):
                fulfil(future, call)

        def run_late() -> None:
            if not claim.locked():
                with contextlib.suppress(RuntimeError):  # Closed, so the first pool is through.
                    self._late.submit(run)

        try:
            self.executor.submit(run)
        except RuntimeError:
            raise Unavailable("this kvtier client is closed") from None
        timer = loop.call_later(deadline.left_seconds if deadline else _PATIENCE_SECONDS, run_late)
        work = asyncio.wrap_future(future)
        work.add_done_callback(lambda _: timer.cancel())
        return work

    def close(self) -> None:
        """Blocks until the calls are over."""
        self.executor.shutdown()
        self._late.shutdown()


async def to_the_end(work: asyncio.Future[Result], on_cancel: Callable[[], None]) -> Result:
    """Hold a cancellation back until the thread is done with the caller's tensors."""
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        on_cancel()
        while not work.done():
            try:
                await asyncio.wait([work])
            except asyncio.CancelledError:
                continue
        if not work.cancelled():
            work.exception()
        raise


class SubmittedSave(asyncio.Future[Saved]):
    """A save that can be cancelled only before it starts, since then it reads the caller's KV."""

    def __init__(self, save: Future[Saved]) -> None:
        super().__init__()
        self._save = save
        self._is_cancelled = False
        save.add_done_callback(self._hand_over)

    def cancel(self, msg: object = None) -> bool:
        if self.done():
            return False
        self._is_cancelled = True
        self._save.cancel()
        return True

    def _hand_over(self, _: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            self.get_loop().call_soon_threadsafe(self._finish)

    def _finish(self) -> None:
        if self._is_cancelled:
            super().cancel()
        elif (error := self._save.exception()) is not None:
            self.set_exception(error)
        else:
            self.set_result(self._save.result())


class PrefillOnLoop:
    """Lets a restore's thread call `prefill` on the caller's loop."""

    def __init__(self, prefill: Prefill, view: View) -> None:
        self._prefill = prefill
        self._view = view
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[object] | None = None
        self._is_cancelled = False

    def __call__(self, start: int, end: int) -> None:
        # On a GPU, the work is queued on the stream of the loop's thread, and not of this one.
        for event in asyncio.run_coroutine_threadsafe(self._call(start, end), self._loop).result():
            event.synchronize()

    async def _call(self, start: int, end: int) -> tuple[DeviceEvent, ...]:
        if self._is_cancelled:
            raise asyncio.CancelledError
        self._task = asyncio.current_task()
        if inspect.isawaitable(result := self._prefill(start, end)):
            await result
        return self._view.refreshed().ready

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._task is not None:
            self._task.cancel()
