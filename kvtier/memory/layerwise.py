"""Copies that overlap with a model's forward pass, layer by layer.

Both kinds are context managers for use by one thread at a time. The slots' pages must stay leased
until `wait` or `close` is over, since only then is no copy under way. `on_made` gets the transfer
before any copy starts, so that its owner can close it whatever interrupts the constructor.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from kvtier.core.chunks import Slot
from kvtier.core.errors import InvalidArgument
from kvtier.core.limits import check_count
from kvtier.memory import copy
from kvtier.memory.arena import Arena
from kvtier.memory.gpu import pipelines
from kvtier.memory.gpu.device import DeviceEvent
from kvtier.memory.gpu.pinning import pinning_of
from kvtier.memory.gpu.pool import DevicePool
from kvtier.memory.views.view import View
from kvtier.threads.executor import Executor
from kvtier.threads.interrupts import undoing
from kvtier.threads.primitives import Future, stop

OnMade = Callable[[Any], object] | None


class _Transfer:
    def __init__(
        self, view: View, pool: copy.Pool, slots: Sequence[Slot], on_made: OnMade, *, to_pool: bool
    ) -> None:
        copy.check_copy(view, pool, slots, to_pool=to_pool)
        self._view, self._pool, self._slots, self._to_pool = view, pool, list(slots), to_pool
        self._pipeline = pipelines.pipeline_for(view, pool, to_pool=to_pool)
        if view.device is not None and isinstance(pool, Arena):
            # A copy of pageable memory would block the model's thread until its layer is computed.
            pinning_of(pool, view.device).pin_now(run for slot in slots for run in slot.runs)
        self._group_of = self._group_layers()
        self._thread = Executor("kvtier-layers", 1)
        self._futures: dict[range, Future[None]] = {}
        self._events: dict[range, DeviceEvent] = {}
        self._closed = False
        # A transfer that is dropped must not free memory that the GPU is still copying.
        self._if_dropped = weakref.finalize(self, _synchronize, self._events, view, pool)
        self._if_dropped.atexit = False
        if on_made is not None:
            on_made(self)

    def _group_layers(self) -> list[range]:
        """For each layer, those that are copied with it to make copies worth a GPU's while."""
        layout = self._view.layout
        blocks = [slot.tokens // layout.block_tokens for slot in self._slots]
        # The bus takes a copy for each chunk, while a kernel takes them all at once.
        per_copy = sum(blocks) if isinstance(self._pool, DevicePool) else max(blocks, default=0)
        least_bytes = pipelines.BUS_COPY_BYTES if self._pipeline else 0
        groups: list[range] = []
        for end in range(1, layout.layers + 1):
            first = len(groups)
            if end == layout.layers or per_copy * layout.block_bytes(first, end) >= least_bytes:
                groups += [range(first, end)] * (end - first)
        return groups

    def _start(self, view: View, layers: range) -> None:
        if pipeline := self._pipeline:

            def submit() -> None:
                self._events[layers] = pipeline.submit(view, self._pool, self._slots, layers)

            undoing(submit, partial(self._abandon, pipeline))
        else:
            run = copy.gather if self._to_pool else copy.scatter
            future = Future[None]()
            self._thread.submit(future, None, partial(run, view, self._pool, self._slots, layers))
            self._futures[layers] = future

    def _abandon(self, pipeline: pipelines.CopyPipeline) -> None:
        pipeline.drain()
        self.close()

    def _check_layer(self, layer: int) -> int:
        if self._closed:
            raise InvalidArgument("this transfer failed, or was closed before it was done")
        return check_count("layer", layer, 0, len(self._group_of) - 1)

    def _finish(self) -> None:
        self._check_layer(0)
        for future in self._futures.values():
            future.exception()
        self._end()
        for future in self._futures.values():
            future.result()

    def close(self) -> None:
        """Give up the copies that have not begun, and block until the others are over."""
        stop(*reversed(self._futures.values()))
        self._closed = any(future.cancelled() for future in self._futures.values()) or not all(
            group in self._futures or group in self._events for group in self._group_of
        )
        self._end()

    def _end(self) -> None:
        self._thread.join()
        if self._if_dropped.alive:
            _synchronize(self._events)
            self._if_dropped.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _synchronize(events: dict[range, DeviceEvent], *kept_alive: object) -> None:
    # One pipeline runs them in order, so the last is enough.
    if events:
        next(reversed(events.values())).synchronize()


class LayerScatter(_Transfer):
    """A restore. It starts at once, with the first layer."""

    def __init__(
        self, view: View, pool: copy.Pool, slots: Sequence[Slot], on_made: OnMade = None
    ) -> None:
        super().__init__(view, pool, slots, on_made, to_pool=False)
        for layers in dict.fromkeys(self._group_of):
            self._start(view, layers)

    def wait_layer(self, layer: int) -> None:
        """What the caller computes from now on sees this layer's KV.

        On a GPU this holds the calling thread's current stream, and does not block the host.
        """
        layers = self._group_of[self._check_layer(layer)]
        if self._pipeline:
            for stream in self._view.compute_streams():
                stream.wait(self._events[layers])
        else:
            self._futures[layers].result()

    def wait(self) -> None:
        """Block until all layers are in place."""
        self._finish()


class LayerGather(_Transfer):
    """A save. A layer's copy starts once the caller has announced it."""

    def __init__(
        self, view: View, pool: copy.Pool, slots: Sequence[Slot], on_made: OnMade = None
    ) -> None:
        super().__init__(view, pool, slots, on_made, to_pool=True)
        self._announced: dict[int, tuple[DeviceEvent, ...]] = {}

    def layer_computed(self, layer: int) -> None:
        """This layer's KV is written, or on a GPU, queued on the current stream. In any order."""
        layer = self._check_layer(layer)
        if layer in self._announced:
            raise InvalidArgument(f"layer {layer} was already announced as computed")
        self._announced[layer] = self._view.refreshed().ready
        layers = self._group_of[layer]
        if all(other in self._announced for other in layers):
            ready = tuple(event for other in layers for event in self._announced[other])
            self._start(replace(self._view, ready=self._view.ready + ready), layers)

    def wait(self) -> None:
        """Block until all layers are in the pool. Only then may the tensors be overwritten."""
        # An interrupt may have come between an announcement and the start of its copy.
        started = self._futures.keys() | self._events.keys()
        missing = [layer for layer in range(len(self._group_of)) if layer not in self._announced]
        missing = missing or [group.start for group in self._group_of if group not in started]
        if missing:
            self.close()
            raise InvalidArgument(f"layer {missing[0]} was never announced as computed")
        self._finish()
