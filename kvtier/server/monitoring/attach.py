"""Adds metrics, the Watch service and the status page to the daemon."""

import os
from functools import partial

import prometheus_client

from kvtier.server.monitoring.delays import Delays
from kvtier.server.monitoring.page import page_routes
from kvtier.server.monitoring.service import WatchService
from kvtier.server.monitoring.systemd import notify
from kvtier.server.net.http import Route
from kvtier.server.parts import Parts


async def attach(parts: Parts) -> None:
    # They would add a series beside every counter and histogram, and nothing reads them.
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    service = WatchService(parts)
    parts.store.observer = service.timings
    parts.on_call = service.calls.ended
    parts.services["Watch"] = service
    parts.routes["/metrics"] = Route(service.scrape, is_for_monitors=True)
    parts.routes |= page_routes(service)
    parts.jobs.append(service.keep_reading)
    parts.jobs.append(Delays(parts.metrics).watch)
    if path := os.environ.get("NOTIFY_SOCKET"):
        parts.jobs.append(partial(notify, path))
