"""Work that repeats, and lets a daemon with little to do sleep.

Each wake-up takes a core and its caches from an engine. So jobs that are due in the same second
share one, and those that must be quick under load slow down to that pace without it.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial

from kvtier.core.errors import Error
from kvtier.threads.outage import Outage
from kvtier.tiers.base import TierError, is_logged

log = logging.getLogger(__name__)

REST_SECONDS = 1.0

Job = Callable[[], Awaitable[None]]
"""It is started once the daemon listens, and never ends by itself."""


def pause_seconds(period_seconds: float, now: float) -> float:
    """Until the next multiple of the period. A slow job's first run still waits for all of it."""
    if period_seconds > REST_SECONDS:
        return math.ceil(now + period_seconds) - now
    return period_seconds - now % period_seconds


async def pause(period_seconds: float) -> None:
    await asyncio.sleep(pause_seconds(period_seconds, time.monotonic()))


def every(
    period_seconds: float,
    step: Callable[[], Awaitable[None]],
    is_busy: Callable[[], bool] = lambda: True,
) -> Job:
    """Unless `is_busy`, the period is `REST_SECONDS`."""
    return partial(_repeat, period_seconds, step, is_busy)


async def _repeat(
    period_seconds: float, step: Callable[[], Awaitable[None]], is_busy: Callable[[], bool]
) -> None:
    function = step.func if isinstance(step, partial) else step
    outage = Outage(log, f"the job {function.__qualname__}")
    while True:
        await pause(period_seconds if is_busy() else REST_SECONDS)
        try:
            await step()
        except (Error, TierError) as error:
            if not is_logged(error):
                outage.failed(str(error))
        else:
            outage.succeeded()
