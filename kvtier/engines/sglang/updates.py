"""Follows a scheduler through whatever can change its weights, and names them after each.

An update of many calls is read once, at its end, and kvtier is not used until then. A flush, a
resume or a new `weight_version` reads the weights again, in case a trainer wrote to their memory.
After an update that leaves KV in SGLang's own cache, new KV may be computed from old, so nothing is
stored until the next flush. A late attach flushes that cache, since nothing says which weights made
it.
"""

import logging
import re
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

from kvtier.engines.names import digest_settings
from kvtier.engines.sglang.adapters import AdapterKeys
from kvtier.engines.sglang.ranks import Ranks, WeightsState
from kvtier.engines.sglang.scheduler import (
    Scheduler,
    has_settled_weights,
    read_settings,
    read_weights,
)

log = logging.getLogger(__name__)

# By the request's class. A trainer that writes the memory itself ends with one of these or a flush.
_MAY_CHANGE = re.compile("Weight|MemoryOccupation|ContinueGeneration|ClearHiCache")
_CHANGES_NOTHING = re.compile("^(Get|Send)|Group")


class FixedWeights:
    """For a program that drives the backend with no scheduler. Its `revision` names the weights."""

    is_complete = False
    name_to_report = ""

    def name_to_find(self) -> str | None:
        return ""

    name_to_load = name_to_save = name_to_find


class WeightWatcher:
    """The scheduler's thread changes the state, and the storage threads read it.

    It wraps the handlers of control requests and the reset of the radix cache, so a step and a
    request for generation run none of it.
    """

    is_complete = True
    """Whether the name rests on the weights alone, and not on the word of `revision`."""

    @classmethod
    def of(cls, scheduler: Scheduler, revision: str) -> "WeightWatcher":
        """One to a scheduler, which goes on watching while no backend is attached."""
        if not hasattr(scheduler, "_kvtier_watcher"):
            scheduler._kvtier_watcher = cls(scheduler, revision)
        watcher: WeightWatcher = scheduler._kvtier_watcher
        return watcher

    def __init__(self, scheduler: Scheduler, revision: str) -> None:
        self._scheduler = scheduler
        self._revision = revision
        self._settings = read_settings(scheduler)
        self._ranks = Ranks.of_process()
        self._own = WeightsState(0)
        self._agreed: tuple[WeightsState, WeightsState] | None = None
        """This rank's weights, and the engine's that are known to go with them."""
        self._is_updating = False
        self.name_to_report = ""
        """The last that a lookup had. The scheduler's thread must not ask the other ranks."""
        # The step count at the last reset, and whether KV has been loaded since.
        self._reset_at_step: int | None = None
        self._has_loaded = False
        self._cached_under = ""
        """The name of the weights that made all that SGLang's caches hold, if there is one."""
        self._named_at_step = 0
        """The step count when that name last held."""
        if hasattr(scheduler, "_request_dispatcher"):
            self._start_late()
        else:
            # At a server's start, the backend is made before the parts that are wrapped.
            _run_after(scheduler, "init_request_dispatcher", self._start)

    def name_to_find(self) -> str | None:
        """None if nothing may be served. The same goes for the next two."""
        name = self._engines(is_final=False).name
        self.name_to_report = name or self.name_to_report
        return name or None

    def name_to_load(self) -> str | None:
        # First, so that an update which comes during the load knows of it.
        self._has_loaded = True
        return self.name_to_find()

    def name_to_save(self) -> str | None:
        # KV exists, so every rank has run a step since the last flush, and has published.
        weights = self._engines(is_final=True)
        return None if weights.is_mixed else weights.name or None

    def _engines(self, *, is_final: bool) -> WeightsState:
        own, agreed = self._own, self._agreed
        if agreed and agreed[0] is own:
            return agreed[1]
        joined = self._ranks.join(own)
        if is_final and joined.name and not joined.is_mixed:
            self._agreed = own, joined
        return joined

    def _start(self) -> None:
        self._wrap()
        self._after_reset()

    def _start_late(self) -> None:
        """Nothing says which weights made what a running server has cached, so that goes."""
        self._wrap()
        if not self._scheduler.flush_cache(empty_cache=False):
            self._read()

    def _wrap(self) -> None:
        scheduler = self._scheduler
        handlers = scheduler._request_dispatcher._mapping
        for kind, handler in handlers.items():
            if _MAY_CHANGE.search(kind.__name__) and not _CHANGES_NOTHING.search(kind.__name__):
                handlers[kind] = partial(self._update, handler)
        _run_after(scheduler.tree_cache, "reset", self._after_reset)
        if scheduler.tp_worker.model_runner.lora_manager is not None:
            AdapterKeys(scheduler)

    def _update(self, handler: Callable[[Any], Any], request: Any) -> Any:
        self._unname(self._own.updates + 1)
        self._is_updating = True
        try:
            return handler(request)
        finally:
            # One that failed may have written a part.
            self._is_updating = False
            self._read()

    def _after_reset(self) -> None:
        self._reset_at_step, self._has_loaded = self._scheduler.forward_ct, False
        if not self._is_updating:
            self._unname(self._own.updates)
            self._read()

    def _unname(self, updates: int) -> None:
        if self._own.name:
            self._named_at_step = self._scheduler.forward_ct
        self._publish(WeightsState(updates))

    def _read(self) -> None:
        if not has_settled_weights(self._scheduler):
            return
        try:
            name = self._name()
        except Exception:
            log.exception("kvtier can't read the weights, and is not in use until the next flush")
            return
        step = self._scheduler.forward_ct
        is_empty = step == self._reset_at_step and not self._has_loaded
        is_same = name == self._cached_under and step == self._named_at_step
        is_mixed = not (is_empty or is_same)
        if is_mixed and (self._cached_under or not self._own.updates):
            log.warning(
                "SGLang's cache may hold KV of earlier weights, so kvtier loads KV but stores "
                "none until the next /flush_cache"
            )
        self._cached_under = "" if is_mixed else name
        self._publish(WeightsState(self._own.updates, name, is_mixed))

    def _name(self) -> str:
        digest, unread = read_weights(self._scheduler)
        private = ""
        if unread and (self._own.updates or not self._revision):
            private = secrets.token_hex(16)
            log.warning(
                "kvtier can't read all weights (%s), so this server shares no KV with others; "
                '"revision" in the extra config names them until the first update',
                unread[0],
            )
        self.is_complete = not unread or bool(private)
        return digest_settings(digest, self._settings, private)

    def _publish(self, own: WeightsState) -> None:
        # The store first, so that a thread which sees this state finds it there too.
        self._ranks.publish(own)
        self._own = own


def _run_after(owner: object, method: str, then: Callable[[], None]) -> None:
    original = getattr(owner, method)

    def both() -> None:
        original()
        then()

    setattr(owner, method, both)
