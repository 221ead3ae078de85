"""Publishes from a thread of its own, since an idle engine takes no step and calls no hook."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.distributed.kv_events import AllBlocksCleared, KVEventBatch

from kvtier import Cache, Error, ModelSpec, Unavailable
from kvtier.client.connectors.events import Place
from kvtier.engines.vllm.daemon import Caches, DaemonClient
from kvtier.engines.vllm.events.announced import HELD, Announced
from kvtier.engines.vllm.events.blocks import BlockFormat
from kvtier.engines.vllm.events.follower import Follower, KnownChunk, Use
from kvtier.engines.vllm.events.pacing import PIECE_CHUNKS, REST_RATIO, drain
from kvtier.engines.vllm.log import warn_rarely
from kvtier.engines.vllm.messages import TokenSequence
from kvtier.engines.vllm.scheduler.origins import UNKNOWN, KvOrigin, Origins
from kvtier.engines.vllm.settings import ConnectorSettings

# ZeroMQ drops what is sent before the subscribers have connected again.
START_SECONDS = 1.0
POLL_SECONDS = 0.1
# Routers are told that a daemon holds nothing once it has been silent this long.
OUTAGE_SECONDS = 3.0
_CALL_SECONDS = 3.0
_REPEATED_TOKENS_PER_SECOND = 2**15
_MAX_USES = 1024


class EventPublisher:
    def __init__(
        self,
        settings: ConnectorSettings,
        block_format: BlockFormat,
        spec: ModelSpec,
        origins: Origins,
        engine_publisher: Any,
        loads_kv: bool,
    ) -> None:
        """An engine that loads nothing announces nothing, and only describes what it saves."""
        self._format = block_format
        self._origins = origins
        self._loads_kv = loads_kv
        self._repeat_seconds = settings.event_repeat
        self._daemon = DaemonClient(settings, copies=False)
        self._caches = Caches(self._daemon, [spec])
        self._uses: deque[Use] = deque()
        self._weights = ""
        self._follower: Follower | None = None
        self._answered_at = -math.inf
        self._is_reachable = True
        self._announced = Announced(block_format)
        self._moved: deque[KnownChunk] = deque()
        """Routers may believe something else of these."""
        self._unrepeated: deque[KnownChunk] = deque()
        self._round_at = self._repeated_at = time.monotonic()
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._was_cleared = self._has_published = False
        self._publish = engine_publisher.publish
        engine_publisher.publish = self._publish_for_engine
        engine_publisher.shutdown = partial(self._close_before, engine_publisher.shutdown)
        self._thread = threading.Thread(target=self._run, name="kvtier-events", daemon=True)
        self._thread.start()

    def note(self, request: Any, origin: KvOrigin, sequence: TokenSequence, end: int) -> None:
        """For the scheduler's thread. A use that is dropped is made up for by the next turn."""
        end -= end % self._format.block_tokens
        if end and len(self._uses) < _MAX_USES:
            self._uses.append(Use(request, origin, sequence, end))

    def _publish_for_engine(self, batch: Any) -> None:
        """When vLLM resets its own cache, routers forget the engine's blocks in every medium."""
        is_cleared = any(isinstance(event, AllBlocksCleared) for event in batch.events)
        with self._lock:
            self._was_cleared |= is_cleared
            self._has_published = True
            self._publish(batch)

    def _run(self) -> None:
        pause_seconds = START_SECONDS
        while not self._closed.wait(pause_seconds):
            began_at, has_more = time.thread_time(), False
            try:
                has_more = self._format.is_ready and self._follow()
                self._announce()
            except Exception:  # noqa: BLE001 - routers would otherwise never hear of a removal
                warn_rarely("kvtier failed in its KV events", with_trace=True)
            rest_seconds = REST_RATIO * (time.thread_time() - began_at)
            pause_seconds = min(rest_seconds if has_more or self._moved else math.inf, POLL_SECONDS)

    def _follow(self) -> bool:
        # While the weights have yet to be read again, they are most often the same.
        if (origin := self._origins.known(None, 0)) is not None and origin.weights != self._weights:
            if self._follower is not None:
                self._follower.forget(lambda chunk: True)
            self._weights, self._follower = origin.weights, None
            if origin is not UNKNOWN:
                moved = self._moved.append
                self._follower = Follower(self._format, self._cache, _CALL_SECONDS, moved)
        if (follower := self._follower) is None:
            self._uses.clear()
            return False
        follower.forget_adapters(self._origins.is_revoked)
        try:
            has_more = follower.step(self._uses, self._is_stale)
            self._answered_at = time.monotonic()
        except Error as error:
            has_more = False
            if not (isinstance(error, Unavailable) or self._closed.is_set()):
                warn_rarely("kvtier refused to list chunks for KV events: %s", error)
        is_reachable = time.monotonic() - self._answered_at < OUTAGE_SECONDS
        if self._is_reachable and not is_reachable:
            # When it is back, the daemon says of each where it is.
            for chunk in follower.all_chunks(children_first=True):
                chunk.place = Place.NONE
                self._moved.append(chunk)
        self._is_reachable = is_reachable
        return has_more

    def _is_stale(self, origin: KvOrigin) -> bool:
        return origin.weights != self._weights or self._origins.is_revoked(origin)

    def _cache(self) -> Cache:
        return self._caches.of(self._weights)[0]

    def _announce(self) -> None:
        if not self._loads_kv:
            drain(self._moved)
            return
        if self._was_cleared:
            self._start_over()
        events = []
        for _ in range(min(len(self._moved), PIECE_CHUNKS)):
            chunk = self._moved.popleft()
            if chunk.told is not chunk.place:
                events += self._announced.move(chunk.blocks, chunk.told, chunk.place)
                chunk.told = chunk.place
        events += self._repeats()
        with self._lock:
            # A router may still have the blocks of this engine's last run.
            if not self._has_published:
                self._has_published, events = True, [AllBlocksCleared(), *events]
            if events and not self._was_cleared:
                self._publish(KVEventBatch(ts=time.time(), events=events))

    def _start_over(self) -> None:
        with self._lock:
            self._was_cleared = False
        self._announced.clear()
        drain(self._unrepeated)
        drain(self._moved)
        for chunk in self._follower.all_chunks() if self._follower else ():
            chunk.told = Place.NONE
            self._moved.append(chunk)

    def _repeats(self) -> list[Any]:
        """A router that starts late has no way to ask, so all is said again, slowly and in turn."""
        now = time.monotonic()
        if not self._repeat_seconds or now - self._repeated_at < min(self._repeat_seconds, 1):
            return []
        self._repeated_at = now
        if not self._unrepeated and self._follower and now - self._round_at >= self._repeat_seconds:
            self._round_at, self._unrepeated = now, deque(self._follower.all_chunks())
        events, tokens = [], 0
        while self._unrepeated and tokens < _REPEATED_TOKENS_PER_SECOND:
            if (chunk := self._unrepeated.popleft()).told in HELD:
                tokens += len(chunk.blocks.hashes) * self._format.block_tokens
                events += self._announced.repeat(chunk.blocks, chunk.told)
        return events

    def _close_before(self, shut_down: Callable[[], None]) -> None:
        self.close()
        shut_down()

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            self._thread.join(2 * _CALL_SECONDS)
            self._daemon.close()
