"""Fits the histories' quota to the disk, and warns long before they reach it."""

import asyncio
import contextlib
import logging
import math
import shutil
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kvtier.core.errors import Unavailable
from kvtier.core.units import format_duration
from kvtier.history.database import Database
from kvtier.history.quota.limits import HistoryQuota

log = logging.getLogger(__name__)

WARNING_LEVEL = 0.8
_WARNING_SECONDS = 14 * 86400.0
# Kubernetes evicts pods from a node that has less than 15% of its disk free.
_RESERVE_SHARE = 0.2
_MIN_RESERVE_BYTES = 2**30
_BEFORE_KV_BYTES = 4 * 2**30
# Until this much is stored, a counted byte is taken to cost one and a half on the disk.
_PRIOR_BYTES = 2**20
_SAMPLE_SECONDS = 60.0
_IDLE_SECONDS = 5.0
_MIN_SAMPLES, _MAX_SAMPLES = 60, 24 * 60


class Disk(NamedTuple):
    total_bytes: int
    free_bytes: int
    allocated_bytes: int
    """What the session database has already."""
    owed_bytes: int
    """What the disk tier has yet to take of its quota."""

    @property
    def history_bytes(self) -> int:
        """How large the database may get. A small or crowded disk still gives it half."""
        open_bytes = self.free_bytes + self.allocated_bytes
        after_kv_bytes = open_bytes - self.owed_bytes
        reserve_bytes = max(int(self.total_bytes * _RESERVE_SHARE), _MIN_RESERVE_BYTES)
        return max(
            after_kv_bytes - reserve_bytes,
            after_kv_bytes // 2,
            min(open_bytes // 2, _BEFORE_KV_BYTES),
        )


class Trend:
    """The level's rise over the last day, or since the start if that is an hour ago or more."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, float]] = deque(maxlen=_MAX_SAMPLES)

    def full_in_seconds(self, now: float, level: float) -> float:
        if not self._samples or now - self._samples[-1][0] >= _SAMPLE_SECONDS:
            self._samples.append((now, level))
        then, was = self._samples[0]
        if len(self._samples) < _MIN_SAMPLES or level <= was:
            return math.inf
        return (1 - level) * (now - then) / (level - was)


class HistorySpace:
    def __init__(
        self,
        database: Database,
        quota: HistoryQuota,
        size_bytes: int | None,
        kv_folders: Sequence[Path],
        kv_bytes: int,
        *,
        has_s3: bool,
    ) -> None:
        self._database = database
        self._quota = quota
        self._size_bytes = size_bytes
        self._kv_folders, self._kv_bytes = kv_folders, kv_bytes
        """The disk tier's folders on the histories' file system, and the quota of each."""
        # With S3 a rise is no news, up to the level from which cold histories leave the disk.
        self._quiet_level = 0.7 if has_s3 else 0.1
        self._trend = Trend()
        self._logged_level = 0.0
        self._measured: tuple[int, int, float] | None = None

    async def measure_if_due(self) -> None:
        """While the histories stand still, only other programs change the room."""
        quota = self._quota
        state = quota.used_bytes, quota.replaced.used_bytes, time.monotonic() // _IDLE_SECONDS
        if state != self._measured:
            await self.measure()
            self._measured = state

    async def measure(self) -> None:
        quota = self._quota
        # Saves go on meanwhile. Counts from before them leave the room on the safe side.
        live_bytes, replaced_bytes = quota.used_bytes, quota.replaced.used_bytes
        disk, filled_bytes = await asyncio.to_thread(self._read)
        cost = (filled_bytes + 1.5 * _PRIOR_BYTES) / (live_bytes + replaced_bytes + _PRIOR_BYTES)
        cost = min(max(cost, 1.0), 4.0)
        limit_bytes = min(disk.history_bytes, self._database.map_bytes // 2)
        all_bytes = live_bytes + replaced_bytes + int((limit_bytes - filled_bytes) / cost)
        on_disk_bytes = max(1, all_bytes - replaced_bytes)
        quota.capacity_bytes = self._size_bytes or on_disk_bytes
        quota.replaced.capacity_bytes = max(1, min(all_bytes - live_bytes, all_bytes // 2))
        if self._size_bytes is None:
            # A tenant that finds the room taken gets its part out of the file system's reserve.
            spare_bytes = (disk.free_bytes + disk.allocated_bytes - limit_bytes) / cost
            quota.overdraft_bytes = int(min(spare_bytes, on_disk_bytes)) // 2
        else:
            quota.replaced.capacity_bytes = min(quota.replaced.capacity_bytes, self._size_bytes)
        quota.replaced.overdraft_bytes = quota.overdraft_bytes // 2
        quota.disk_level = min(1.0, (live_bytes + replaced_bytes) / max(1, all_bytes))
        self._warn()

    def _read(self) -> tuple[Disk, int]:
        filled_bytes, allocated_bytes = self._database.usage()
        path = self._database.path
        try:
            total_bytes, _, free_bytes = shutil.disk_usage(path)
        except OSError as error:
            raise Unavailable(f"the free space under {path} can't be measured: {error}") from None
        owed_bytes = sum(map(self._owed_bytes, self._kv_folders))
        return Disk(total_bytes, free_bytes, allocated_bytes, owed_bytes), filled_bytes

    def _owed_bytes(self, folder: Path) -> int:
        with contextlib.suppress(OSError):  # A file may go while the folder is listed.
            return max(
                0, self._kv_bytes - sum(it.stat().st_blocks * 512 for it in folder.iterdir())
            )
        return self._kv_bytes

    def _warn(self) -> None:
        quota, level = self._quota, self._quota.level
        seconds = self._trend.full_in_seconds(time.monotonic(), level)
        quota.full_in_seconds = seconds if level > self._quiet_level else math.inf
        is_soon = quota.full_in_seconds < _WARNING_SECONDS
        if level < WARNING_LEVEL and not is_soon:
            quota.note = ""
            # A level that hovers at a threshold is logged once.
            self._logged_level = min(self._logged_level, level + 0.05)
            return
        what, remedy = "histories", quota.remedy
        if level == quota.disk_level and level > quota.fill and not quota.follows_disk:
            remedy = "delete sessions, set history_ttl, or free space under data_dir"
        elif level == quota.replaced.fill and level > quota.fill:
            what, remedy = "replaced histories", f"lower replaced_ttl, or {remedy}"
        elif level == quota.fill > quota.used_bytes / max(quota.capacity_bytes, 1):
            ((tenant, _),) = quota.tenant_bytes.most_common(1)
            remedy = f"the rest is kept for tenants other than {tenant!r}; {remedy}"
        when = f", and at this rate all in {format_duration(seconds)}" if is_soon else ""
        quota.note = f"{what} fill {level:.0%} of their room{when}; {remedy}"
        if level >= min(self._logged_level + 0.05, 1.0) > self._logged_level:
            log.warning("%s", quota.note)
            self._logged_level = level
