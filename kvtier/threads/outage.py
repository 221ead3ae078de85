"""An outage in the log: a line when it begins, a rare reminder, and a line when it ends."""

import logging
import math
import threading
import time
from collections.abc import Callable

from kvtier.core.units import format_duration

REMINDER_SECONDS = 300.0
SETTLE_SECONDS = 10.0


class Outage:
    """For threads and event loops alike. Tell it how each attempt went.

    An outage ends at a success that comes `SETTLE_SECONDS` after the last failure, so something
    that fails only some of its calls has one outage. That wait doubles at each quick relapse.
    """

    def __init__(
        self,
        log: logging.Logger,
        subject: str,
        meanwhile: str = "",
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.is_muted = False
        """While it is, failures are their caller's to report."""
        self._log, self._subject, self._clock = log, subject, clock
        self._meanwhile = meanwhile and f"; {meanwhile}"
        self._lock = threading.Lock()
        self._failures = self._successes = 0
        self._began_at = self._failed_at = self._logged_at = -math.inf
        self._settle_seconds = SETTLE_SECONDS

    def failed(self, reason: object) -> None:
        if self.is_muted:
            return
        with self._lock:
            now = self._failed_at = self._clock()
            self._failures += 1
            is_recent = now - self._logged_at < REMINDER_SECONDS
            if self._failures == 1:
                longer_seconds = min(2 * self._settle_seconds, REMINDER_SECONDS)
                self._settle_seconds = longer_seconds if is_recent else SETTLE_SECONDS
                self._began_at = self._logged_at = now
                self._log.warning("%s fails: %s%s", self._subject, reason, self._meanwhile)
            elif not is_recent:
                self._logged_at = now
                self._log.warning("%s still fails (%s): %s", self._subject, self._counts(), reason)

    def succeeded(self) -> None:
        if not self._failures:
            return
        with self._lock:
            if not self._failures:
                return
            if (now := self._clock()) - self._failed_at < self._settle_seconds:
                self._successes += 1
                return
            self._log.info("%s works again (%s)", self._subject, self._counts())
            self._failures, self._successes, self._logged_at = 0, 0, now

    def _counts(self) -> str:
        tried, seconds = self._failures + self._successes, self._failed_at - self._began_at
        return f"{self._failures:,} of {tried:,} attempts failed, over {format_duration(seconds)}"
