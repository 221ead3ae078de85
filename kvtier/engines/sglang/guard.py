"""Turns every failure into a miss, since an exception can end one of SGLang's threads for good."""

import logging
import math
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from kvtier import Error, PermissionDenied, Unavailable

log = logging.getLogger(__name__)

Result = TypeVar("Result")

PAUSE_SECONDS = 2.0
_PROBE_SECONDS = 1.0
_REPEAT_SECONDS = 60.0


class Guard:
    """While the daemon is away, calls miss at once, but for a short probe now and then."""

    def __init__(self, bind: Callable[[float], None], timeout_seconds: float) -> None:
        self._bind = bind
        self._timeout_seconds = timeout_seconds
        self._probe_at: float | None = 0.0
        """None while the daemon answers."""
        self._is_down = False
        self._probing = threading.Lock()
        self._said_at: dict[object, float] = {}

    def run(self, work: Callable[[], Result], miss: Result) -> Result:
        try:
            if self._probe_at is not None and not self._probe():
                return miss
            result = work()
        except (Unavailable, PermissionDenied) as error:
            self._probe_at, self._is_down = time.monotonic() + PAUSE_SECONDS, True
            self._say(type(error), f"kvtier is not in use, so SGLang recomputes: {error}")
            return miss
        except Exception as error:  # noqa: BLE001
            trace = None if isinstance(error, Error) else error
            self._say(type(error), f"a call to kvtier counts as a miss: {error}", trace)
            return miss
        if self._is_down and self._probe_at is None:
            self._is_down, self._said_at = False, {}
            log.warning("kvtier is in use again")
        return result

    def _probe(self) -> bool:
        if not self._probing.acquire(blocking=False):
            return False
        try:
            if self._probe_at is None or time.monotonic() < self._probe_at:
                return self._probe_at is None
            self._probe_at = time.monotonic() + PAUSE_SECONDS
            seconds = self._timeout_seconds
            self._bind(min(seconds, _PROBE_SECONDS) if self._is_down else seconds)
            self._probe_at = None
            return True
        finally:
            self._probing.release()

    def _say(self, kind: object, message: str, trace: BaseException | None = None) -> None:
        now = time.monotonic()
        if now - self._said_at.get(kind, -math.inf) >= _REPEAT_SECONDS:
            self._said_at[kind] = now
            log.warning("%s", message, exc_info=trace)
