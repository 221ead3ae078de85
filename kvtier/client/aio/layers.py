"""The layer-wise handles, for asyncio."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Generic, Protocol, Self, TypeVar

from kvtier.client.results import Restored, Saved
from kvtier.client.transfer.layers import LayerRestore, LayerSave
from kvtier.wire.deadline import Deadline

_Result = TypeVar("_Result")
_Blocking = TypeVar("_Blocking", LayerRestore, LayerSave)


class BlockingRunner(Protocol):
    def __call__(
        self, call: Callable[[], _Result], deadline: Deadline | None = None, /
    ) -> Awaitable[_Result]:
        """Run it on a thread. If cancelled, end only when the thread has."""


class _AsyncHandle(Generic[_Blocking]):
    def __init__(self, handle: _Blocking, run: BlockingRunner) -> None:
        self._handle: _Blocking = handle
        self._run = run

    @classmethod
    async def _open(
        cls, make: Callable[[], _Blocking], run: BlockingRunner, deadline: Deadline
    ) -> Self:
        made: list[_Blocking] = []
        try:
            await run(lambda: made.append(make()), deadline)
        except asyncio.CancelledError:
            if made:
                await run(made[0].close)
            raise
        return cls(made[0], run)

    async def close(self) -> None:
        await self._run(self._handle.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._run(partial(self._handle.__exit__, kind))


class AsyncLayerRestore(_AsyncHandle[LayerRestore]):
    """`LayerRestore`, with calls to await. Made by `AsyncCache.restore_layers`."""

    @property
    def ready(self) -> int:
        return self._handle.ready

    async def wait_layer(self, layer: int) -> None:
        if self._handle._restore.view.device is None:
            await self._run(partial(self._handle.wait_layer, layer))
        else:
            # It is this thread's stream that must wait, and that does not block the loop.
            self._handle.wait_layer(layer)

    async def wait(self) -> Restored:
        return await self._run(self._handle.wait)


class AsyncLayerSave(_AsyncHandle[LayerSave]):
    """`LayerSave`, with calls to await. Made by `AsyncCache.save_layers`."""

    def layer_computed(self, layer: int) -> None:
        """Not awaited: it only queues a copy."""
        self._handle.layer_computed(layer)

    async def wait(self) -> Saved:
        return await self._run(self._handle.wait)
