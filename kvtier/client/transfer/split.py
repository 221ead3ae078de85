"""The split restore: the caller computes forward, while a thread loads backward."""

import heapq
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError

from kvtier.client.transfer.loader import LoadedSpan, WindowLoader
from kvtier.client.transfer.pacer import SplitPacer
from kvtier.core.errors import Overloaded, Unavailable
from kvtier.core.spec import ModelSpec, block_bytes
from kvtier.threads.interrupts import finishing, to_the_end
from kvtier.threads.primitives import Condition, start_thread
from kvtier.wire.v1 import cache_pb2 as pb

log = logging.getLogger(__name__)

# A loader that has fallen silent changes the best step, though it wakes nobody.
_REPLAN_SECONDS = 0.02
_JOIN_SECONDS = 0.5
# Tokens that are being copied can't be computed over, so a copy over the network is kept short.
_REMOTE_BATCH_BYTES = 32 * 2**20
_REMOTE_PATIENCES = 8


class SplitRestore:
    """Each token has one writer: whichever side claims it first, under the lock.

    The caller has claimed all that lies before `_position` and was not loaded.
    """

    def __init__(
        self, loader: WindowLoader, plan: pb.Split, spec: ModelSpec, start: int, end: int
    ) -> None:
        self._loader = loader
        self._pacer = SplitPacer(plan, spec, time.monotonic())
        chunk_bytes = block_bytes(spec) * spec.chunk_tokens // spec.block_tokens
        self._remote_slots = max(1, _REMOTE_BATCH_BYTES // chunk_bytes)
        self._end = end
        self._changed = Condition()
        self._position = start
        self._copying_from: int | None = None
        self._ahead: list[LoadedSpan] = []
        """A heap of what is loaded from `_position` on."""
        self._is_loading = True
        self._is_stopped = False
        self._failure: BaseException | None = None

    def run(
        self, compute: Callable[[int, int], float], is_cancelled: Callable[[], bool]
    ) -> list[LoadedSpan]:
        """`compute` returns the seconds that it took. However this ends, no copy outlasts it."""
        loaded: list[LoadedSpan] = []
        thread = threading.Thread(target=self._load, name="kvtier-load", daemon=True)

        def work() -> None:
            if not start_thread(thread):
                self._load()
            while step := self._claim_step(loaded, is_cancelled):
                seconds = compute(*step)
                with self._changed:
                    self._pacer.computed(*step, seconds)

        try:
            finishing(work, self._stop)
        finally:
            # The release wakes the loader. If the daemon hangs, it ends later, and writes nothing.
            if thread.is_alive():
                thread.join(_JOIN_SECONDS)
        return loaded

    def _claim_step(
        self, loaded: list[LoadedSpan], is_cancelled: Callable[[], bool]
    ) -> tuple[int, int] | None:
        """Wait until there is something to compute, or all is in place."""
        with self._changed:
            while not is_cancelled():
                if self._failure is not None:
                    raise self._failure
                while self._ahead and self._ahead[0].first == self._position:
                    loaded.append(heapq.heappop(self._ahead))
                    self._position = loaded[-1].end
                if (start := self._position) >= self._end:
                    return None
                end = self._ahead[0].first if self._ahead else self._end
                if self._copying_from is not None:
                    end = min(end, self._copying_from)
                if self._is_loading and end > start:
                    end = self._pacer.step(start, end, time.monotonic())
                if end > start:
                    self._position = end
                    return start, end
                self._changed.wait(_REPLAN_SECONDS)
        raise CancelledError

    def _stop(self) -> None:
        """Wait for the copy that is under way, even through Ctrl-C, and end the lease."""

        def wait() -> None:
            with self._changed:
                self._is_stopped = True
                self._changed.wait_for(lambda: self._copying_from is None)

        to_the_end(wait)
        self._loader.lease.close()

    def _load(self) -> None:
        try:
            for window in self._loader.windows(lambda: self._position):
                for slots in self._batches(window):
                    self._copy(slots)
                if self._is_stopped:
                    break
        except (Unavailable, Overloaded) as error:
            if not self._is_stopped:
                log.info("a restore computes what it could not load: %s", error)
        except BaseException as error:  # noqa: BLE001 - the calling thread raises it
            self._failure = error
        finally:
            self._loader.lease.close()
            with self._changed:
                self._is_loading = False
                self._changed.notify_all()

    def _batches(self, window: Sequence[pb.Slot]) -> Iterator[Sequence[pb.Slot]]:
        size = max(len(window), 1) if self._loader.lease.is_local else self._remote_slots
        return (window[at : at + size] for at in range(0, len(window), size))

    def _copy(self, offered: Sequence[pb.Slot]) -> None:
        with self._changed:
            slots = [slot for slot in offered if slot.end > self._position]
            if self._is_stopped or not slots:
                return
            for slot in slots:
                slot.first = max(slot.first, self._position)
            self._copying_from = min(slot.first for slot in slots)
        copied: list[LoadedSpan] = []
        try:
            is_local = self._loader.lease.is_local
            seconds = None if is_local else _REMOTE_PATIENCES * self._pacer.patience_seconds
            copied = self._loader.copy(slots, seconds)
        finally:
            with self._changed:
                self._copying_from, now = None, time.monotonic()
                for span in copied:
                    heapq.heappush(self._ahead, span)
                    self._pacer.loaded(span.first, span.end, now)
                self._changed.notify_all()
