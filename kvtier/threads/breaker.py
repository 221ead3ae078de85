"""A circuit breaker: after repeated failures, calls fail at once until one trial succeeds."""

import math
import threading
import time
from collections.abc import Callable
from typing import Literal

State = Literal["closed", "open", "half-open"]


class Breaker:
    """For threads and event loops alike: no method waits.

    `failures` in a row open it. It then admits one trial after each pause. With a pause of
    `math.inf` it admits none, and stays open until its owner's own probe succeeds.
    """

    def __init__(
        self, failures: int, pause_seconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.last_failure = ""
        """Why the latest attempt failed. Empty after a success."""
        self._limit, self._pause_seconds, self._clock = failures, pause_seconds, clock
        self._lock = threading.Lock()
        self._failures = 0
        self._paused_until = 0.0
        self._failed_at = -math.inf

    @property
    def is_tripped(self) -> bool:
        """Whether it has opened, and nothing has succeeded since."""
        return self._failures >= self._limit

    @property
    def wait_seconds(self) -> float:
        """Until it admits a call."""
        return max(0.0, self._paused_until - self._clock()) if self.is_tripped else 0.0

    def has_failed_within(self, seconds: float) -> bool:
        """Whether the latest attempt failed, and less than this long ago."""
        return self._failures > 0 and self._clock() - self._failed_at < seconds

    @property
    def state(self) -> State:
        """Calls pass when it is closed, none when it is open, and one when it is half-open."""
        if not self.is_tripped:
            return "closed"
        return "open" if self.wait_seconds else "half-open"

    def admit(self) -> bool:
        """Whether to make a call. Admitting a trial begins the next pause."""
        with self._lock:
            state = self.state
            if state == "half-open":
                self._paused_until = self._clock() + self._pause_seconds
            return state != "open"

    def succeeded(self) -> bool:
        """Returns whether this closed it."""
        with self._lock:
            was_tripped = self.is_tripped
            self._failures, self.last_failure = 0, ""
            return was_tripped

    def failed(self, reason: str, pause_seconds: float | None = None) -> bool:
        """Returns whether this opened it. A kind of failure may have a pause of its own."""
        with self._lock:
            self._failed_at = self._clock()
            seconds = self._pause_seconds if pause_seconds is None else pause_seconds
            self._paused_until = self._failed_at + seconds
            self._failures += 1
            self.last_failure = reason
            return self._failures == self._limit
