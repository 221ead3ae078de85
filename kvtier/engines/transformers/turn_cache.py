"""One conversation's cache for one turn: restored, prefilled with pauses for snapshots, saved."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol, Unpack

import torch

from kvtier import Cache, Error, Restored, Saved
from kvtier.client.arguments import MediaList, SaveOptions
from kvtier.engines.transformers.caches.buffers import SPARE_TOKENS
from kvtier.engines.transformers.caches.live import LiveCache, Runs, Snapshot
from kvtier.engines.transformers.caches.parts import state_shapes
from kvtier.engines.transformers.geometry import ModelGeometry

log = logging.getLogger(__name__)

# After a prefix, attention takes a mask of new tokens by all tokens, which this keeps small.
_STEP_TOKENS = 4096
# Templates drop their generation prompt from earlier turns, which is shorter than this.
_GENERATION_PROMPT_TOKENS = 16
# A step of one token takes at least as long as this many tokens of a prefill.
_SINGLE_STEP_TOKENS = 8


class Feed(Protocol):
    """One row's prompt."""

    @property
    def can_split(self) -> bool:
        """Whether a step may end anywhere."""

    def forward(self, inputs: dict[str, Any], start: int, end: int) -> Any:
        """Run the tokens `start..end` on the cache in `inputs`, and return the model's output."""

    def boundary(self, position: int) -> int:
        """The last position, up to this one, at which a step may end."""

    def next_boundary(self, position: int) -> int:
        """The first position, from this one on, at which a step may end."""


class Caches(NamedTuple):
    short: Cache
    long: Cache | None
    """Of the geometry's `long_spec`."""


class TurnCache:
    """`restore` or `recompute`, generate with `inputs`, `finish`, and `save`."""

    live: LiveCache

    def __init__(
        self, geometry: ModelGeometry, feed: Feed, prompt_tokens: int, step_tokens: int | None
    ) -> None:
        self._geometry = geometry
        self._feed = feed
        self._prompt_tokens = prompt_tokens
        self._step_tokens = step_tokens
        self.length = 0
        self._snapshots: dict[int, Snapshot] = {}
        self._has_short_kv = False

    @property
    def inputs(self) -> dict[str, Any]:
        return self.live.last_step_inputs(self.length)

    def restore(
        self,
        caches: Caches,
        session_id: str | None,
        tokens: torch.Tensor,
        limit: int,
        timeout: float,
        media: MediaList = (),
    ) -> Restored:
        """Load what is stored, and compute the rest up to `limit`. If it raises, `recompute`."""
        geometry, cache, is_long = self._geometry, caches.short, False
        options: dict[str, Any] = {"tokens": tokens, "media": media or None, "timeout": timeout}
        outgrown: tuple[int, ...] | None = None
        if caches.long is not None and len(tokens) > geometry.short_tokens:
            plan = caches.long.plan(session_id, **options)
            if caches.short.lookup(session_id=session_id, **options) > plan.stored:
                outgrown = tuple(plan.snapshot_at)
            else:
                cache, is_long = caches.long, True
        self._begin(is_long=is_long)
        self._has_short_kv = not is_long
        room = len(tokens) if is_long else min(len(tokens), geometry.short_tokens)
        into = self._as_stored(self.live.destinations(room, is_long=is_long))
        state = [
            torch.empty(shape, dtype=dtype, device=geometry.layout.device)
            for shape, dtype in state_shapes(geometry.layout, is_long=is_long)
        ]
        if state:
            options["state"] = state
        elif outgrown is None and self._feed.can_split and not geometry.steps_singly:
            options["prefill"] = self.prefill_part
        restored = cache.restore(session_id, into, limit=min(limit, room), **options)

        start = self._start_after(restored.ready, limit, has_state=bool(state))
        self._seek(start, state)
        timings = self._prefill(limit, restored.snapshot_at if outgrown is None else outgrown)
        if timings:
            with contextlib.suppress(Error):
                cache.report(prefills=timings, timeout=timeout)
        return _ending_at(restored, start, limit)

    def recompute(self, limit: int) -> None:
        self._begin(is_long=self._prompt_tokens > self._geometry.short_tokens)
        self._seek(0)
        self._prefill(limit, ())

    def prefill_part(self, start: int, end: int) -> None:
        """Reads the KV before `start`, writes that of `start..end`, and touches nothing later."""
        self._seek(start)
        self._run_to(end)
        self.live.store_streams(start, end)

    def finish(self) -> None:
        """Make the cache an ordinary one, which a caller may crop, reorder or continue."""
        self.live.release()

    def save(
        self,
        caches: Caches,
        session_id: str | None,
        tokens: torch.Tensor,
        **options: Unpack[SaveOptions],
    ) -> Saved:
        """`tokens` is the prompt and the reply."""
        live, length = self.live, self.live.length
        # The reply's last token has not been through the model.
        length = len(tokens) - 1 if length is None else length
        if live.cache is None or not 0 < length <= len(tokens):
            return caches.short.save(session_id, tokens, None, **options)
        if not live.fits_layout():
            log.warning("a turn's KV is not stored: its cache has parts that a probe's had not")
            return caches.short.save(session_id, tokens, None, **options)
        cache, is_long = caches.short, False
        is_short = len(tokens) <= self._geometry.short_tokens and live.is_whole
        if caches.long is not None and not is_short:
            cache, is_long = caches.long, True
            if self._has_short_kv and session_id is not None:
                # The daemon would keep the short form for as long as the session is in use.
                caches.short.drop(session_id, timeout=options.get("timeout"))
        if is_long or live.layout.has_state:
            snapshots = self._snapshots | {length: live.snapshot(length)}
            options["snapshots"] = {
                position: snapshot.tensors(is_long=is_long)
                for position, snapshot in snapshots.items()
            }
        kv = self._as_stored(live.runs(length, is_long=is_long))
        return cache.save(session_id, tokens, kv, **options)

    def _begin(self, *, is_long: bool) -> None:
        whole_tokens = 0 if is_long else self._geometry.short_tokens
        tokens = self._prompt_tokens + SPARE_TOKENS
        self.live = LiveCache.allocate(self._geometry.layout, tokens, whole_tokens)
        self._snapshots = {}

    def _seek(self, length: int, snapshot: Iterable[torch.Tensor] = ()) -> None:
        self.live.seek(length, snapshot)
        self.length = length

    def _start_after(self, ready: int, limit: int, *, has_state: bool) -> int:
        start = self._feed.boundary(ready)
        if has_state and start != ready:
            return 0
        new = limit - start
        is_slower = new > SPARE_TOKENS and new * _SINGLE_STEP_TOKENS > limit
        return 0 if self._geometry.steps_singly and is_slower else start

    def _prefill(self, end: int, wanted: Iterable[int]) -> list[tuple[int, int, float]]:
        """Up to `end`, with a snapshot near each wanted position. Returns each step's seconds."""
        layout, start = self._geometry.layout, self.length
        pauses = sorted({self._feed.boundary(min(position, end)) for position in wanted})
        pauses = [position for position in pauses if position > start]
        if self._geometry.steps_singly and not start:
            # All that follows the first pause is slow.
            pauses = [position for position in pauses if end - position <= SPARE_TOKENS]
        timings = []
        for position in pauses:
            timings += self._run_to(position)
            self._snapshots[position] = self.live.snapshot(position)
        timings += self._run_to(end)
        if layout.window_tokens and not layout.has_state and self.live.is_whole:
            # In case the reply makes the conversation a long one. These are only views.
            position = self._feed.boundary(max(end - _GENERATION_PROMPT_TOKENS, 0))
            if position and not pauses:
                self._snapshots[position] = self.live.snapshot(position)
        return timings

    @torch.no_grad()
    def _run_to(self, end: int) -> list[tuple[int, int, float]]:
        first, began_at = self.length, time.monotonic()
        while (start := self.length) < end:
            step = self._step_tokens or (_STEP_TOKENS if start else end)
            if start and self._geometry.steps_singly:
                step = 1
            stop = self._feed.boundary(min(start + step, end))
            self.length = stop if stop > start else self._feed.next_boundary(start + 1)
            self.live.advance(self._feed.forward(self.live.inputs(start), start, self.length))
        if first >= end:
            return []
        if self._geometry.layout.device.type == "cuda":
            torch.cuda.current_stream(self._geometry.layout.device).synchronize()
        return [(first, end, time.monotonic() - began_at)]

    def _as_stored(self, runs: Runs) -> list[list[torch.Tensor]] | None:
        """MLA may keep all in K, beside a V of no width."""
        dtype = self._geometry.dtype
        return [[side.view(dtype) for side in run if side.shape[3]] for run in runs] or None


def _ending_at(restored: Restored, start: int, limit: int) -> Restored:
    """What a restore comes to, if only its first `start` tokens are used and the rest computed."""
    unused, by_tier = restored.ready - start, {}
    for tier, tokens in reversed(restored.by_tier.items()):
        if tokens > unused:
            by_tier[tier] = tokens - unused
        unused = max(unused - tokens, 0)
    loaded = sum(by_tier.values())
    return dataclasses.replace(
        restored, ready=limit, loaded=loaded, recomputed=limit - loaded, by_tier=by_tier
    )
