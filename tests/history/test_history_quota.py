"""The histories' room: each tenant's share of it, its size on a disk, and the warnings."""

import asyncio
import contextlib
import math
import random
import time

import pytest

from kvtier.core.errors import Overloaded
from kvtier.history.database import Database
from kvtier.history.quota.limits import HistoryQuota
from kvtier.history.quota.space import Disk, HistorySpace, Trend

GIB, DAY = 2**30, 86400


def fill(quota, tenant):
    with contextlib.suppress(Overloaded):
        while True:
            quota.check(tenant, 10, is_save=True)
            quota.charge(tenant, 10)
    return quota.tenant_bytes[tenant]


def test_a_tenant_that_is_alone_has_all_and_those_that_follow_their_part():
    quota = HistoryQuota(1200)
    assert [fill(quota, tenant) for tenant in "abcde"] == [1200, 300, 200, 100, 0]
    quota.charge("a", -1200)
    assert fill(quota, "e") == 550


def test_room_is_kept_for_tenants_that_are_expected():
    quota = HistoryQuota(1200)
    quota.expect("abc")
    assert fill(quota, "a") == 800
    assert quota.fill == 1
    with pytest.raises(Overloaded, match="'a' fill its share"):
        quota.check("a", 1, is_save=True)
    quota.check("a", 1, is_save=False)
    assert [fill(quota, tenant) for tenant in "bc"] == [200, 200]


def test_a_plan_takes_the_place_of_the_share():
    quota = HistoryQuota(1200, {"a": 1100, "b": 500}.get)
    quota.expect("ab")
    assert [fill(quota, tenant) for tenant in "ab"] == [1100, 100]


def test_no_order_of_saves_and_deletes_costs_a_tenant_its_part():
    rng, quota = random.Random(0), HistoryQuota(8000)
    quota.expect("abcd")
    for _ in range(500):
        tenant = rng.choice("abcd")
        if rng.random() < 0.5:
            quota.charge(tenant, -10 * rng.randrange(quota.tenant_bytes[tenant] // 10 + 1))
        else:
            assert fill(quota, tenant) >= 1000
        assert quota.used_bytes <= 8000


@pytest.mark.parametrize(
    ("total", "free", "owed", "expected"),
    [(4000, 3900, 1000, 2100), (4000, 300, 16, 142), (40, 20, 16, 4), (2, 2, 16, 1)],
    ids=["a large drive", "a crowded one", "a small one", "smaller than disk_size"],
)
def test_histories_leave_the_disk_tier_its_quota_and_the_disk_a_reserve(
    total, free, owed, expected
):
    for taken in (0, 1):
        disk = Disk(total * GIB, (free - taken) * GIB, taken * GIB, owed * GIB)
        assert disk.history_bytes == expected * GIB


def test_the_trend_needs_an_hour_and_forgets_after_a_day():
    trend = Trend()
    found = [trend.full_in_seconds(at, min(at, DAY) / DAY / 10) for at in range(0, 2 * DAY + 1, 30)]
    assert found[100] == found[-1] == math.inf
    assert found[DAY // 30] == pytest.approx(9 * DAY)


def test_a_warning_comes_by_rate_and_by_level_and_is_logged_seldom(tmp_path, caplog):
    quota = HistoryQuota(1000)
    with contextlib.closing(Database(tmp_path / "sessions")) as database:
        space = HistorySpace(database, quota, 1000, [], 0, has_s3=False)

        def note(size_bytes):
            quota.charge("a", size_bytes - quota.used_bytes)
            asyncio.run(space.measure())
            return quota.note

        assert note(790) == ""
        assert [note(size)[:18] for size in (800, 799, 810)] == [
            "histories fill 80%",
            "",
            "histories fill 81%",
        ]
        assert len(caplog.messages) == 1

        space = HistorySpace(database, quota, 1000, [], 0, has_s3=False)
        for minute in range(-120, 0):
            space._trend.full_in_seconds(time.monotonic() + 60 * minute, 0.19)
        assert "fill 20% of their room, and at this rate all in 6" in note(200)
        assert quota.full_in_seconds == pytest.approx(160 * 3600, rel=0.05)
        assert caplog.messages[1:] == [quota.note]


@pytest.mark.parametrize("tenants", ["a", "ab"])
def test_a_warning_names_the_tenant_whose_share_is_the_limit(tmp_path, tenants):
    quota = HistoryQuota(1000)
    quota.expect(tenants)
    fill(quota, "a")
    with contextlib.closing(Database(tmp_path / "sessions")) as database:
        asyncio.run(HistorySpace(database, quota, 1000, [], 0, has_s3=False).measure())
    assert "fill 100%" in quota.note
    assert ("kept for tenants other than 'a'" in quota.note) == (tenants == "ab")
