"""Turns every failure into a miss, since an exception can end one of SGLang's threads for good."""

import logging
import math
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from kvtier import Error, PermissionDenied, Unavailable
from kvtier.threads.breaker import Breaker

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
        self._breaker = Breaker(1, PAUSE_SECONDS)
        self._is_bound = False
        self._binding = threading.Lock()
        self._said_at: dict[object, float] = {}

    def run(self, work: Callable[[], Result], miss: Result) -> Result:
        try:
            if not (self._is_bound or self._try_to_bind()):
                return miss
            result = work()
        except (Unavailable, PermissionDenied) as error:
            self._breaker.failed(str(error))
            self._is_bound = False
            self._say(type(error), f"kvtier is not in use, so SGLang recomputes: {error}")
            return miss
        except Exception as error:  # noqa: BLE001
            if not self._is_bound:
                self._breaker.failed(str(error))
            trace = None if isinstance(error, Error) else error
            self._say(type(error), f"a call to kvtier counts as a miss: {error}", trace)
            return miss
        if self._is_bound and self._breaker.succeeded():
            self._said_at = {}
            log.warning("kvtier is in use again")
        return result

    def _try_to_bind(self) -> bool:
        if not self._binding.acquire(blocking=False):
            return False
        try:
            if not self._is_bound and self._breaker.admit():
                seconds = self._timeout_seconds
                self._bind(min(seconds, _PROBE_SECONDS) if self._breaker.is_tripped else seconds)
                self._is_bound = True
            return self._is_bound
        finally:
            self._binding.release()

    def _say(self, kind: object, message: str, trace: BaseException | None = None) -> None:
        now = time.monotonic()
        if now - self._said_at.get(kind, -math.inf) >= _REPEAT_SECONDS:
            self._said_at[kind] = now
            log.warning("%s", message, exc_info=trace)
