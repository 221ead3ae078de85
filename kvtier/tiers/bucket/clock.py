"""The bucket's clock, which all daemons on it share whatever their own say.

Each answer is dated to the second, at some moment between its request and its arrival. That bounds
how far the bucket is ahead, and the estimate moves only when it falls outside those bounds. So a
machine whose clock is right to a second or two keeps exactly that clock, however slow the answers.
"""

import logging
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

log = logging.getLogger(__name__)

MAX_SKEW_SECONDS = 900.0
"""S3 refuses a request from further off. An answer that claims more is not believed."""
# A server may take its date from a cache.
_SLACK_SECONDS = 1.0
_WARNING_SECONDS = 5.0


def _booted_at() -> float:
    """It changes only when the machine's clock is set."""
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)


class BucketClock:
    def __init__(self) -> None:
        self._estimate: tuple[float, float] | None = None
        """How far the bucket is ahead, and `_booted_at` as of then."""
        self._lock = threading.Lock()

    def ahead_seconds(self) -> float:
        """Setting the machine's clock changes this at once, so that `now` runs on evenly."""
        if (estimate := self._estimate) is None:
            return 0.0
        step_seconds = _booted_at() - estimate[1]
        return estimate[0] - (step_seconds if abs(step_seconds) > _SLACK_SECONDS else 0.0)

    def now(self) -> float:
        return time.time() + self.ahead_seconds()

    def assume(self, ahead_seconds: float) -> None:
        """What an earlier run had found. It stands until the bucket answers."""
        with self._lock:
            if self._estimate is None and ahead_seconds:
                self._estimate = ahead_seconds, _booted_at()

    def observe(self, headers: Mapping[str, str], waited_seconds: float) -> None:
        # Two servers in a row may each add the header.
        date = headers.get("Date", "").partition("GMT")[0] + "GMT"
        with suppress(ValueError, OverflowError), self._lock:
            least = parsedate_to_datetime(date).timestamp() - time.time()
            most, before = least + 1 + waited_seconds, self.ahead_seconds()
            if least - _SLACK_SECONDS <= before <= most + _SLACK_SECONDS:
                found = before
            elif least - _SLACK_SECONDS <= 0 <= most + _SLACK_SECONDS:
                found = 0.0
            else:
                found = min(max(before, least + 0.5), most - 0.5)
            if abs(found) > MAX_SKEW_SECONDS:
                found = 0.0
            if abs(found) > _WARNING_SECONDS and abs(found - before) > _WARNING_SECONDS:
                log.warning(
                    "this machine's clock is %.0f s %s S3's, which is used for sessions; set it",
                    *(abs(found), "behind" if found > 0 else "ahead of"),
                )
            self._estimate = found, _booted_at()
