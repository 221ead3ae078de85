"""Saves and restores that overlap with a model's forward pass, layer by layer.

One window overlaps: a restore's last and a save's first. The others are copied whole, as is all
that a remote transport moves.
"""

import logging
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Generic, Self, TypeVar

from kvtier.client.connection.lease import ClientLease
from kvtier.client.outcomes.outcome import Contact
from kvtier.client.results import Restored, Saved
from kvtier.client.transfer.hybrid import HybridRestore
from kvtier.client.transfer.restore import RestoreCall
from kvtier.client.transfer.save import SaveCall
from kvtier.core.errors import InvalidArgument, Unavailable
from kvtier.core.limits import check_count
from kvtier.memory.gpu.device import DeviceEvent
from kvtier.memory.layerwise import LayerGather, LayerScatter
from kvtier.memory.views.view import View
from kvtier.threads.interrupts import finishing, undoing
from kvtier.threads.primitives import Future, spawn, start_thread, stop
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1 import cache_pb2 as pb

log = logging.getLogger(__name__)


_Copy = TypeVar("_Copy", LayerGather, LayerScatter)


class _Overlap(Generic[_Copy]):
    """A lease, and the copies that it must outlast."""

    def __init__(self) -> None:
        self.lease: ClientLease | None = None
        self.copies: list[_Copy] = []

    def open(self, lease: ClientLease) -> ClientLease:
        self.close()
        self.lease = lease
        return lease.open()

    def stop_copies(self) -> None:
        for copy in self.copies:
            with suppress(Unavailable):  # A GPU that has failed copies nothing more.
                copy.close()
        self.copies = []

    def close(self) -> None:
        self.stop_copies()
        if self.lease is not None:
            self.lease.close()


class _Handle(ABC):
    """It holds nothing until `_opened`."""

    def __init__(self, layers: int) -> None:
        self._layers = layers
        self._pid = os.getpid()
        self._is_closed = False

    def _opened(self) -> Self:
        undoing(self._open, self.close)
        return self

    @abstractmethod
    def _open(self) -> None: ...

    def _check_open(self) -> None:
        if self._pid != os.getpid():
            raise InvalidArgument("this handle was made before a fork; make a new one in the child")
        if self._is_closed:
            raise InvalidArgument("this handle is closed")

    def _check_layer(self, layer: int) -> int:
        self._check_open()
        return check_count("layer", layer, 0, self._layers - 1)

    def close(self) -> None:
        """Give up. Once this returns, no copy touches the tensors. Harmless after `wait`."""
        if self._pid == os.getpid():
            self._is_closed = True
            undoing(self._stop, self._stop)

    @abstractmethod
    def _stop(self) -> None: ...

    @abstractmethod
    def _complete(self) -> None:
        """What the end of a `with` block does, unless `wait` has been called."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        def complete() -> None:
            if kind is None and not self._is_closed and self._pid == os.getpid():
                self._complete()

        finishing(complete, self.close)


class LayerRestore(_Handle):
    """A restore under way. Made by `Cache.restore_layers`, for one thread at a time.

    The end of a `with` block waits for it. If `wait` was not called to learn that the hit came out
    shorter than `ready`, it raises `Unavailable`.
    """

    ready: int
    """How many leading tokens will have valid KV."""

    def __init__(self, restore: RestoreCall) -> None:
        super().__init__(restore.view.layout.layers)
        self._restore = restore
        self._version = 0
        self._loaded: list[pb.Slot] = []
        self._overlapped: list[pb.Slot] = []
        self._overlap = _Overlap[LayerScatter]()
        self._is_whole: Future[bool] = Future()
        self._has_waited = False
        self._hybrid: Restored | None = None

    def wait_layer(self, layer: int) -> None:
        """What the caller computes from now on sees this layer's KV.

        On a GPU this holds the calling thread's current stream, and does not block the host.
        """
        layer = self._check_layer(layer)
        if not (copies := self._overlap.copies):
            self._is_whole.result()  # They are over, perhaps with an error.
        try:
            for copy in copies:
                copy.wait_layer(layer)
        except Unavailable:
            self._is_whole.result()  # Block instead. If tokens were lost, `wait` says so.

    def wait(self) -> Restored:
        """Block until all layers are in place.

        If the daemon or the GPU failed meanwhile, the result's `ready` is less than this handle's.
        Then discard what was computed on the tokens in between.
        """
        self._check_open()
        self._has_waited = True
        slots = self._loaded + (self._overlapped if self._is_whole.result() else [])
        return self._hybrid or self._result(slots)

    def _complete(self) -> None:
        if not self._has_waited and (ready := self.wait().ready) < self.ready:
            raise Unavailable(
                f"only {ready} of the {self.ready} tokens were restored; "
                "discard what was computed on the rest"
            )

    def _stop(self) -> None:
        stop(self._is_whole)
        self._overlap.close()

    def _open(self) -> None:
        restore = self._restore
        if isinstance(restore, HybridRestore):
            # Which snapshot it gets is known only once all of its attention KV is there.
            self._hybrid = restore.run()
            self.ready = self._hybrid.ready
            self._is_whole.set_result(True)
            restore.report(self._hybrid)
            return
        lease = restore.binding.retrying(restore.session_id, self._load)
        self.ready = restore.offered = self._result(self._loaded + self._overlapped).ready
        if self._overlap.copies:
            spawn(self._is_whole, lambda: self._finish(lease), "kvtier-restore")
        else:
            self._overlap.close()
            self._is_whole.set_result(True)
            restore.report(self._result(self._loaded + self._overlapped))

    def _load(self) -> ClientLease:
        """Copy every window but a local lease's last, and start on that one."""
        restore, link = self._restore, self._restore.binding.link
        lease = self._overlap.open(link.lease(restore.deadline))
        window = self._begin(lease)
        try:
            while not (window.last and lease.is_local):
                if window.slots:
                    lease.receive(restore.view, window.slots, restore.deadline)
                    self._loaded += window.slots
                if window.last:
                    return lease
                request = pb.AdvanceRequest(lease=lease.id, window=window.number)
                window = link.channel.call(request, pb.Window, restore.deadline)
            with lease.reporting(restore.view, restore.deadline):
                lease.layer_copies(LayerScatter, restore.view, window.slots, self._overlap.copies)
            self._overlapped = list(window.slots)
        except Unavailable as error:
            log.info("a restore ends with a shorter hit: %s", error)
            self._overlap.stop_copies()
        return lease

    def _begin(self, lease: ClientLease) -> pb.Window:
        restore, binding = self._restore, self._restore.binding
        request = pb.RestoreRequest(
            binding=binding.message(restore.deadline),
            session=restore.session_id,
            start=restore.start,
            limit=restore.limit,
            lease=lease.id,
            gpu=lease.gpu(restore.view, restore.deadline),
            numa_nodes=lease.numa_nodes(restore.view),
            is_layerwise=True,
        )
        if restore.prompt is not None:
            known_as = binding.known_as(restore.session_id)
            request.prompt.CopyFrom(binding.link.prompts.encode(known_as, restore.prompt))
        response = binding.link.channel.call(request, pb.RestoreResponse, restore.deadline)
        binding.note(response.epoch_retired)
        self._version = response.version
        restore.contact, restore.tokens = Contact.ANSWERED, response.tokens
        return response.window

    def _finish(self, lease: ClientLease) -> bool:
        """End the lease with the copy, however long the model takes, and if nobody ever waits."""
        try:
            for copy in self._overlap.copies:
                copy.wait()
            lease.confirm(self._overlapped)
        except Unavailable as error:
            log.info("a restore ends with a shorter hit: %s", error)
            self._restore.report(self._result(self._loaded))
            return False
        finally:
            self._overlap.close()
        self._restore.report(self._result(self._loaded + self._overlapped))
        return True

    def _result(self, slots: list[pb.Slot]) -> Restored:
        ready = self._restore.start
        by_tier: Counter[str] = Counter()
        for slot in slots:
            if slot.first != ready:
                break
            by_tier[slot.tier] += slot.end - slot.first
            ready = slot.end
        return Restored(ready, by_tier.total(), 0, dict(+by_tier), self._version)


class LayerSave(_Handle):
    """A save under way. Made by `Cache.save_layers`, for one thread at a time.

    No KV is stored before `wait`, which the end of a `with` block calls if the caller has not.
    """

    def __init__(self, save: SaveCall) -> None:
        super().__init__(save.binding.spec.layers)
        self._save = save
        self._timeout_seconds = save.deadline.left_seconds
        self._computed: dict[int, tuple[DeviceEvent, ...]] = {}
        self._begun: tuple[ClientLease, pb.SaveResponse] | None = None
        self._overlap = _Overlap[LayerGather]()
        self._has_failed = False
        self._saved: Saved | None = None
        self._if_dropped = weakref.finalize(self, _end_on_thread, self._overlap.close, self._pid)
        self._if_dropped.atexit = False

    def layer_computed(self, layer: int) -> None:
        """This layer's KV is written, or on a GPU, queued on the current stream. In any order."""
        layer = self._check_layer(layer)
        if layer in self._computed:
            raise InvalidArgument(f"layer {layer} was already announced as computed")
        view = self._save.view
        self._computed[layer] = view.refreshed().ready if view else ()
        self._copying(lambda copy: copy.layer_computed(layer))

    def wait(self) -> Saved:
        """Returns once the history is durable and the KV may be overwritten."""
        if self._saved is not None:
            return self._saved
        self._check_open()
        return finishing(self._wait, self.close)

    def _wait(self) -> Saved:
        if missing := set(range(self._layers)) - self._computed.keys():
            raise InvalidArgument(
                f"layer {min(missing)} was never announced with layer_computed, so no KV is "
                "stored; call close() to give a save up"
            )
        self._copying(LayerGather.wait)
        self._saved = self._finish()
        return self._saved

    def _complete(self) -> None:
        self.wait()

    def _stop(self) -> None:
        self._overlap.close()
        self._if_dropped.detach()

    def _open(self) -> None:
        save = self._save
        if save.view is not None and save.kv_tokens:
            save.binding.retrying(save.session_id, partial(self._begin, save.view))

    def _begin(self, view: View) -> None:
        save = self._save
        lease = self._overlap.open(save.binding.link.lease(save.deadline))
        # A remote lease would expire under a slow model, so all of that save waits for `wait`.
        if not lease.is_local:
            self._overlap.close()
            return
        response = save.begin(lease, is_layerwise=True)
        self._begun = lease, response
        try:
            with lease.reporting(view, save.deadline):
                lease.layer_copies(LayerGather, view, response.window.slots, self._overlap.copies)
        except Unavailable as error:
            self._fail(error)

    def _copying(self, step: Callable[[LayerGather], None]) -> None:
        if self._begun is None or self._save.view is None:
            return
        try:
            with self._begun[0].reporting(self._save.view, Deadline.after(self._timeout_seconds)):
                for copy in self._overlap.copies:
                    step(copy)
        except Unavailable as error:
            self._fail(error)

    def _fail(self, error: Unavailable) -> None:
        self._has_failed = True
        log.info("a save stored its history, but none of its KV: %s", error)
        self._stop()

    def _finish(self) -> Saved:
        save = replace(self._save, deadline=Deadline.after(self._timeout_seconds))
        if save.view is not None:
            computed = tuple(event for events in self._computed.values() for event in events)
            save.view = replace(save.view, ready=save.view.ready + computed)
        save.snapshots = {at: view.refreshed() for at, view in save.snapshots.items()}
        if self._begun is None:
            return save.run()
        lease, response = self._begun
        stored = 0 if self._has_failed else save.send(lease, response.window, is_copied=True)
        self._stop()
        return save.conclude(Saved(response.version, stored))


def _end_on_thread(end: Callable[[], None], pid: int) -> None:
    """The garbage collector may have interrupted a thread that holds a lock which `end` needs."""
    if pid == os.getpid():
        start_thread(threading.Thread(target=end, name="kvtier-dropped"))
