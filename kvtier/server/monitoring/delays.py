"""How long the loop keeps things waiting, as the lateness of a timer."""

import asyncio
import time

import prometheus_client as prometheus

from kvtier.eventloop.periodic import REST_SECONDS, pause_seconds

_BUCKETS = (0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)
_BUSY_PERIOD_SECONDS = 0.02
_BUSY_SHARE = 0.1
"""Of a core. The timer alone takes far less, so it does not keep the daemon awake."""


class Delays:
    def __init__(self, registry: prometheus.CollectorRegistry) -> None:
        self._delays = prometheus.Histogram(
            "kvtier_loop_delay_seconds",
            "How late a timer fired on the thread that serves. A call waits as long.",
            buckets=_BUCKETS,
            registry=registry,
        )

    async def watch(self) -> None:
        is_busy = False
        while True:
            began_at, cpu_seconds = time.monotonic(), time.process_time()
            period_seconds = (
                _BUSY_PERIOD_SECONDS if is_busy else pause_seconds(REST_SECONDS, began_at)
            )
            await asyncio.sleep(period_seconds)
            seconds = time.monotonic() - began_at
            self._delays.observe(max(seconds - period_seconds, 0.0))
            is_busy = time.process_time() - cpu_seconds > _BUSY_SHARE * seconds
