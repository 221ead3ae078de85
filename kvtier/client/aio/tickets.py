"""Tickets for asyncio. Only the short calls run on threads, so any number can wait."""

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Generator
from functools import partial
from typing import Any, Self

from kvtier.client.admission.tickets import BaseTicket, CallStep, NotifyStep, OnWait, Steps
from kvtier.client.connection.link import DaemonLink
from kvtier.core.errors import Unavailable
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1 import capacity_pb2 as pb

Start = Callable[[Callable[[], None], Deadline | None], Awaitable[None]]


class AsyncTicket(BaseTicket):
    """`Ticket`, with calls to await."""

    _start: Start

    @classmethod
    async def _admit(
        cls,
        link: DaemonLink,
        start: Start,
        request: pb.AdmitRequest,
        on_wait: OnWait | None,
        timeout: float | None,
    ) -> Self:
        deadline = link.deadline(timeout)
        ticket = cls(link, request, on_wait)
        ticket._start = start
        await ticket._follow(ticket._entering(on_wait, deadline), ticket.release)
        return ticket

    async def grow(self, tokens: int, *, timeout: float | None = None) -> None:
        steps = self._growing(tokens, self._link.deadline(timeout))
        await self._follow(steps, partial(self._shielded, self._stop_growing))

    async def give_way(
        self, *, on_wait: OnWait | None = None, timeout: float | None = None
    ) -> None:
        await self._follow(self._giving_way(on_wait, self._link.deadline(timeout)), self.release)

    async def release(self) -> None:
        await self._shielded(partial(self._keepalive.release, self._record))

    async def __aenter__(self) -> Self:
        self._known()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.release()

    async def _shielded(self, call: Callable[[], None]) -> None:
        """It runs even if this task is cancelled. A client that is closed has released all."""
        with contextlib.suppress(Unavailable):
            await asyncio.shield(self._start(call, None))

    async def _follow(self, steps: Steps, undo: Callable[[], Awaitable[None]]) -> None:
        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(changed.set)

        self._record.callbacks.add(wake)
        try:
            for step in steps:
                if isinstance(step, CallStep):
                    await self._start(step.run, step.deadline)
                elif isinstance(step, NotifyStep):
                    if inspect.isawaitable(told := step.notify()):
                        await told
                else:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(step.deadline.left_seconds):
                            while not self._has_changed(step):
                                await changed.wait()
                                changed.clear()
        except BaseException:
            await undo()
            raise
        finally:
            self._record.callbacks.discard(wake)


class AdmitCoroutine(Coroutine[Any, Any, AsyncTicket]):
    """A coroutine that `async with` can also enter."""

    def __init__(self, coroutine: Coroutine[Any, Any, AsyncTicket]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, None, AsyncTicket]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> AsyncTicket:
        self._ticket = await self._coroutine
        return self._ticket

    async def __aexit__(self, *_: object) -> None:
        await self._ticket.release()
