"""Adds the upkeep of the histories' room to the daemon: its size, its shares, and expiry."""

import contextlib
from functools import partial

from kvtier.core.errors import Unavailable
from kvtier.eventloop.periodic import REST_SECONDS, every
from kvtier.history.space import HistorySpace
from kvtier.server.parts import Parts


async def attach(parts: Parts) -> None:
    settings, sessions = parts.settings, parts.store.sessions
    space = HistorySpace(
        parts.store.journal.database,
        sessions.quota,
        settings.history_size,
        settings.data_dir / "kv",
        settings.disk_size,
        has_s3=settings.s3 is not None,
    )

    async def review() -> None:
        for share in (sessions.quota, sessions.quota.replaced):
            share.expect(parts.security.tenants)
        await space.measure()

    # The job logs it, if it lasts.
    with contextlib.suppress(Unavailable):
        await review()
    sessions.replaced.ttl_seconds = settings.replaced_ttl
    period_seconds = min(max(settings.replaced_ttl / 10, REST_SECONDS), 300.0)
    parts.jobs.append(partial(every, REST_SECONDS, review))
    parts.jobs.append(partial(every, period_seconds, sessions.replaced.expire))
