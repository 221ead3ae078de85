"""A point in time by which a call must be over."""

import math
import time
from dataclasses import dataclass
from numbers import Real

from kvtier.core.errors import InvalidArgument

LONGEST_SECONDS = 30 * 86400.0


@dataclass(frozen=True, slots=True)
class Deadline:
    at: float
    """On the monotonic clock, which is also asyncio's."""

    @classmethod
    def after(cls, seconds: float) -> "Deadline":
        # An abstract class is slow to test against, and every call comes through here.
        is_number = type(seconds) is float or isinstance(seconds, Real)
        if isinstance(seconds, bool) or not is_number or math.isnan(seconds):
            raise InvalidArgument(f"timeout must be a number of seconds, not {seconds!r}")
        if seconds < 0:
            raise InvalidArgument(f"timeout must not be negative, but is {seconds}")
        return cls(time.monotonic() + min(float(seconds), LONGEST_SECONDS))

    @property
    def left_seconds(self) -> float:
        return max(0.0, self.at - time.monotonic())

    def within(self, seconds: float) -> "Deadline":
        """This deadline, or `seconds` from now if that is sooner."""
        return Deadline(min(self.at, time.monotonic() + seconds))
