"""The harness's arithmetic, and that each of its checks can fail."""

import contextlib
import errno
import mmap
import os
import sys
import time
from pathlib import Path

import pytest
from kvtier_bench import disk, files, limits, swap
from kvtier_bench.daemon import launch
from kvtier_bench.errors import BenchError
from kvtier_bench.geometries import LLAMA_8B, TINY
from kvtier_bench.limits import disk_limits
from kvtier_bench.report import Report, figures_table
from kvtier_bench.stats import Series, Span, percentile
from kvtier_bench.targets import Row, Sizes
from kvtier_bench.worker import Worker

MIB = 2**20


def test_percentiles_go_by_nearest_rank():
    assert percentile(range(200, 0, -1), 99) == 198
    assert percentile([3, 9, 1], 99) == 9


def test_a_ratio_is_the_median_of_the_pairs():
    series = Series([1.0, 2.0, 10.0], [0.5, 4.0, 2.5])
    figures = series.throughput(8 * 10**9)
    assert (figures["gb_per_second"], figures["limit_gb_per_second"]) == (4.0, 3.2)
    assert (figures["ratio"], series.time_ratio) == (0.5, 2.0)


def test_overlap():
    assert [Span(2, 6).share_within(Span(0, end)) for end in (1, 3, 9)] == [0, 0.25, 1]


@pytest.mark.parametrize(
    ("bound", "verdicts"), [("at least", [False, True, True]), ("at most", [True, True, False])]
)
def test_verdicts(bound, verdicts):
    assert [Row("", value, bound, 2, "ratio", "", {}).is_met for value in (1, 2, 3)] == verdicts


def test_the_targets_are_measured_on_512_mib_of_llama():
    sizes = Sizes()
    assert sizes.spec == LLAMA_8B
    assert swap.Case(sizes.spec, sizes.tokens).size_bytes == 512 * MIB


def test_a_restore_must_come_from_its_tier_with_its_own_bytes(cache):
    worker = Worker(cache, 300)
    ours, theirs = worker.fresh(), worker.fresh()
    worker.save(ours)
    worker.restore(ours, "host")
    with pytest.raises(BenchError, match=r"not \{'disk': 300\}"):
        worker.restore(ours, "disk")
    worker.save(theirs, worker.kv(ours))
    with pytest.raises(BenchError, match="wrong bytes"):
        worker.restore(theirs, "host")


def test_a_restore_that_writes_nothing_is_caught(cache):
    worker, elsewhere = Worker(cache, 300), Worker(cache, 300)
    context = worker.fresh()
    worker.save(context)
    worker.restore(context, "host")
    worker.poisoned(context)
    with pytest.raises(BenchError, match="wrong bytes"):
        worker.restore(context, "host", elsewhere.poisoned(context))


def test_writing_before_the_clock_starts_is_caught(disk_folder, monkeypatch):
    restore = Worker.restore

    def launch_and_flush_early(*arguments, **settings):
        with launch(*arguments, **settings) as daemon:
            monkeypatch.setattr(Worker, "restore", lambda *a: (daemon.flush(), restore(*a))[1])
            yield daemon

    monkeypatch.setattr(swap, "launch", contextlib.contextmanager(launch_and_flush_early))
    with pytest.raises(BenchError, match="before the clock started"):
        swap.run([swap.Case(TINY, 4096)], 1, disk_folder, 4 * MIB, print)


def test_files_are_made_cold_or_else_refused(disk_folder):
    (disk_folder / "empty").touch()
    (disk_folder / "data").write_bytes(os.urandom(MIB))
    with (
        (disk_folder / "data").open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped,
    ):
        assert len(mapped.read()) == MIB
        with pytest.raises(BenchError, match=r"1 MiB of .* stays in the page cache"):
            files.make_cold(disk_folder, MIB // 2)
    assert files.make_cold(disk_folder, MIB // 2) <= MIB // 2


def test_a_read_that_no_drive_served_is_not_cold(disk_folder):
    sizes = {"host_memory": "16MiB", "disk_size": "16MiB"}
    with launch(disk_folder, **sizes) as daemon, daemon.client() as client:
        worker = Worker(client.cache(TINY), 4096)
        worker.save(context := worker.fresh())
        daemon.move(context.session_id, "disk")
        with disk.cold(daemon, MIB):
            worker.restore(context, "disk")
        with pytest.raises(BenchError, match="was not cold"), disk.cold(daemon, MIB):
            worker.restore(context, "host")


def test_the_drives_limit_is_that_of_its_fastest_pattern(disk_folder, monkeypatch):
    said, sizes, real = [], [], os.preadv

    def preadv(fd, buffers, offset):
        sizes.append(len(buffers[0]))
        if sizes[-1] != MIB // 4:
            time.sleep(0.1)
        return real(fd, buffers, offset)

    monkeypatch.setattr(os, "preadv", preadv)
    monkeypatch.setattr(limits, "PATTERNS", [limits.PATTERNS[0], limits.Pattern(MIB // 4, 2)])
    with disk_limits(disk_folder, 4 * MIB, said.append) as drive:
        drive.read()
    assert said == ["the drive's preadv is fastest in 256 KiB calls, 2 deep"]
    assert sizes[-32:] == [MIB // 4] * 32


def test_usage_tells_apparent_from_allocated_size(tmp_path):
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(64 * MIB)
    apparent_bytes, allocated_bytes = files.usage(tmp_path)
    assert allocated_bytes < MIB < 64 * MIB <= apparent_bytes


def test_a_file_system_that_refuses_o_direct_is_named(tmp_path, monkeypatch):
    def refusing_open(path, flags, *arguments, real=os.open, **options):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(path, flags, *arguments, **options)

    monkeypatch.setattr(os, "open", refusing_open)
    with (
        pytest.raises(BenchError, match=r"refuses O_DIRECT.*--folder"),
        disk_limits(tmp_path, MIB, print),
    ):
        pass
    assert list(tmp_path.iterdir()) == []


def test_a_daemon_that_does_not_start_says_why(tmp_path):
    with pytest.raises(BenchError, match="disk_size"), launch(tmp_path, disk_size="lots"):
        pass
    assert list(tmp_path.iterdir()) == []


def test_nested_figures_become_rows():
    figures = {"trace": {"lru": [0.12345, 1.0], "blocks": 7}, "model": "m"}
    rows = [("trace.lru", "0.1235 1"), ("trace.blocks", "7"), ("model", "m")]
    assert figures_table(figures).rows == rows


def test_without_matplotlib_the_json_is_still_written(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    Report("swap", False, tmp_path).finish({"rows": []}, figures_table({}), Path.touch)
    assert [path.name for path in tmp_path.iterdir()] == ["swap.json"]
    assert "pip install '.[plot]'" in capsys.readouterr().err
