"""Checks the bucket and the directory, as a daemon does at its start."""

import asyncio
import contextlib
import time

from kvtier.cli.doctor.finding import Outcomes
from kvtier.core.errors import Unavailable
from kvtier.remote.fleet.url import DirectoryUrl
from kvtier.server.config.settings import Settings
from kvtier.server.fleet.joining import check_fleet, directory_url
from kvtier.wire.deadline import Deadline

_ANSWER_SECONDS = 5.0
# Idle times and the order of use in the bucket go by each node's own clock.
_NOTABLE_SKEW_SECONDS = 5.0


def check_bucket(settings: Settings) -> Outcomes:
    if not settings.s3:
        yield "skip", "these settings have no s3"
        return
    from kvtier.tiers.bucket import Bucket

    with contextlib.closing(Bucket(settings.s3, settings.s3_endpoint)) as bucket:
        if not bucket.check():
            raise Unavailable(f"{bucket.url} does not answer; check s3_endpoint and the network")
        yield "ok", f"{bucket.url} lists, writes, deletes, and honours conditional writes"


def check_directory(settings: Settings) -> Outcomes:
    if settings.directory is None:
        yield "skip", "these settings have no directory"
        return
    check_fleet(settings)
    url = directory_url(settings)
    skew_seconds = abs(asyncio.run(_ask_time(url)) - time.time())
    yield "ok", f"{url.address} answers, and takes these credentials"
    if skew_seconds > _NOTABLE_SKEW_SECONDS:
        yield "warn", f"its clock and this machine's differ by {skew_seconds:,.0f} s; run NTP"


async def _ask_time(url: DirectoryUrl) -> float:
    from kvtier.remote.fleet.directory import Directory

    directory = Directory(url)
    try:
        if (now := await directory.check(Deadline.after(_ANSWER_SECONDS))) is None:
            raise Unavailable(f"{url.address} does not answer; check directory and the network")
        return now
    finally:
        await directory.close()
