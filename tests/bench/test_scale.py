"""`kvtier-bench scale` at a tiny size. Structure and arithmetic are checked, and speed never."""

import asyncio
import json
import statistics
import time

from kvtier_bench import stopwatch

from tests.bench.test_commands import bench


def test_each_figure_is_judged_by_its_target_and_the_store_is_kept(disk_folder):
    def rows(*flags):
        places = "--folder", disk_folder, "--keep", disk_folder / "kept"
        done = bench("scale", "--smoke", "--json", *places, *flags)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["rows"]

    found = rows()
    assert [(row["name"], row["target"]) for row in found] == [
        *[("restart", 3)] * 3,
        ("restart", 1024),
        *[("calls", 1.5)] * 3,
        ("clients", 0.8),
        ("clients", 0.1),
        *[("admin", 0.1)] * 4,
        ("verify", 0.1),
        ("verify", 0.7),
        *[("pressure", target) for target in (0.1, 1024, 0.1, 0.1)],
        ("invalidate", 0.1),
        ("expiry", 0.1),
    ]
    for row in found:
        detail, measured = row["detail"], row["measured"]
        target = row["target"]
        is_met = measured >= target if row["bound"] == "at least" else measured <= target
        assert row["met"] == is_met
        if "stop_seconds" in detail:
            assert measured == detail["stop_seconds"] + detail["start_seconds"]
        if "many" in detail:
            assert measured == statistics.median(detail["many"]) / statistics.median(detail["few"])
    assert [path.name for path in disk_folder.iterdir()] == ["kept"]
    filled_at = (disk_folder / "kept/200.filled").stat().st_mtime_ns
    assert len(rows("--only", "verify")) == 2
    assert (disk_folder / "kept/200.filled").stat().st_mtime_ns == filled_at


def test_the_stopwatch_tells_work_from_waiting(tmp_path):
    async def stall():
        stopwatch.start(tmp_path / "gaps")
        until = time.thread_time() + 0.1
        while time.thread_time() < until:
            pass
        await asyncio.sleep(0.02)
        time.sleep(0.1)
        await asyncio.sleep(0.02)

    asyncio.run(stall())
    gaps = stopwatch.read_gaps(tmp_path / "gaps")
    (working,) = (gap for gap in gaps if gap.cpu_seconds >= 0.1)
    assert working.seconds >= 0.1
    assert any(gap.seconds - gap.cpu_seconds >= 0.09 for gap in gaps[gaps.index(working) + 1 :])
