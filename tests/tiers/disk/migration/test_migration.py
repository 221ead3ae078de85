"""A format 1 tier moves whole, through kills and on a full drive. Damage costs only chunks."""

import logging
import os
import random
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from kvtier.core.errors import StartupError
from kvtier.tiers.base import TierError
from kvtier.tiers.disk import DiskTier
from kvtier.tiers.disk.folder import FORMAT, format_line
from kvtier.tiers.disk.migration import copier, format_1, migrate, old_files, prepare
from tests.support.damage import contents, flip, small_file_system
from tests.tiers.contract import KIB, MIB, read
from tests.tiers.disk.migration import sample


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(copier, "_BATCH_BYTES", 2 * MIB)
    monkeypatch.setattr(copier, "READERS", 1)


def migrated(folder, *drives, size_bytes=sample.SIZE_BYTES):
    """The last use of each chunk in the new tier. Wrong bytes fail the test."""
    prepare(folder)
    with closing(DiskTier(drives or [folder], size_bytes)) as tier:
        for path in old_files(folder, tier):
            migrate(path, tier, lambda: None)
        found = dict(tier.scan())
        assert all(read(tier, info) == sample.content(info) for info in found)
    assert not (folder / "data.mdb").exists()
    return found


def warnings(caplog):
    return " ".join(it.getMessage() for it in caplog.records if it.levelno >= logging.WARNING)


def leave_free(folder, size_bytes):
    stats = os.statvfs(folder)
    (folder / "filler").write_bytes(bytes(stats.f_bavail * stats.f_frsize - size_bytes))


def test_a_full_tier_keeps_every_chunk_and_its_last_use(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(copier, "_LOG_SECONDS", 0)
    monkeypatch.setattr(copier, "READERS", format_1.READERS)
    caplog.set_level(logging.INFO)
    expected = sample.unpack(tmp_path)
    (tmp_path / "draft.mdb").write_bytes(b"left by a crash")
    assert migrated(tmp_path) == expected
    assert not (tmp_path / "draft.mdb").exists() and not warnings(caplog)
    assert "to go" in caplog.text and f"migrated {len(expected)} of {len(expected)}" in caplog.text


@pytest.mark.parametrize("size_bytes", [2 * MIB, 16 * MIB, 2**30])
def test_the_capacity_holds_any_full_tier_of_format_1(tmp_path, size_bytes):
    pages = (size_bytes - 64 * KIB) // 4096
    old_capacity_bytes = (pages - max(128, pages // 128)) * 9 // 10 * 4096
    with closing(DiskTier([tmp_path], size_bytes)) as tier:
        # A whole chunk has 256 tokens.
        for chunk_bytes in (*range(256, 300_000, 256), MIB, 80 * MIB):
            count = old_capacity_bytes // (-(-chunk_bytes // 4080) * 4224 + 512)
            assert count * tier.footprint(chunk_bytes) <= tier.capacity_bytes, chunk_bytes


def test_the_chunks_spread_over_new_drives(tmp_path):
    expected, drives = sample.unpack(tmp_path / "kv"), [tmp_path / name for name in "ab"]
    assert migrated(tmp_path / "kv", *drives, size_bytes=10 * MIB) == expected
    with closing(DiskTier(drives, 10 * MIB)) as tier:
        assert all(drive.chunks > len(expected) / 3 for drive in tier.status())
    assert contents(tmp_path / "kv") == {"format": format_line(FORMAT)}


def test_an_old_folder_that_was_moved_to_a_drive_or_linked_there_migrates(tmp_path):
    expected = sample.unpack(tmp_path / "drive")
    (tmp_path / "kv").symlink_to(tmp_path / "drive")
    assert migrated(tmp_path / "kv", tmp_path / "drive") == expected


def test_a_smaller_disk_size_keeps_the_most_recently_used_with_their_parents(tmp_path, caplog):
    expected = sample.unpack(tmp_path)
    found = migrated(tmp_path, size_bytes=12 * MIB)
    lost = expected.keys() - found.keys()
    assert {info for info, used_at in expected.items() if used_at > 5000} <= found.keys()
    assert lost and not {info.key for info in lost} & {info.parent for info in found}
    assert f"{len(lost)} least recently used" in warnings(caplog)


KILLED = """
import os, pathlib, signal, sys
from kvtier.tiers.disk import DiskTier
from kvtier.tiers.disk.extents import ExtentFiles
from kvtier.tiers.disk.migration import copier, format_1, migrate

folder, name, calls = pathlib.Path(sys.argv[1]), sys.argv[2], [int(sys.argv[3])]
owner = {"store": DiskTier, "sync": ExtentFiles, "_fallocate": format_1, "_report": copier._Copier}
owner = owner.get(name, os)
real = getattr(owner, name)

def call(*arguments, **options):
    result = real(*arguments, **options)
    calls[0] -= 1
    if not calls[0]:
        os.kill(os.getpid(), signal.SIGKILL)
    return result

copier._BATCH_BYTES, copier.READERS = 2 * 2**20, 1
tier = DiskTier([folder], 16 * 2**20)
setattr(owner, name, call)
migrate(folder / "data.mdb", tier, lambda: None)
"""


def kill_after(folder, name, calls):
    done = subprocess.run([sys.executable, "-c", KILLED, folder, name, str(calls)], check=False)
    assert done.returncode == -signal.SIGKILL, (name, calls)


def test_kills_after_each_kind_of_step_lose_nothing_on_a_nearly_full_drive(tmp_path, caplog):
    with small_file_system(tmp_path, "24m") as folder:
        expected = sample.unpack(folder)
        leave_free(folder, 2 * MIB)
        for name, calls in [
            ("ftruncate", 1),
            ("sync", 1),
            ("store", 1),
            ("_fallocate", 1),
            ("store", 2),
            ("store", 1),
            ("_report", 1),
        ]:
            kill_after(folder, name, calls)
        assert migrated(folder) == expected
    assert not warnings(caplog)


def test_a_drive_with_less_room_than_one_chunk_loses_nothing(tmp_path):
    with small_file_system(tmp_path, "24m") as folder:
        expected = sample.unpack(folder)
        leave_free(folder, 0)
        assert migrated(folder) == expected


@pytest.mark.parametrize("free_bytes", [20 * MIB, 8 * MIB])
def test_without_holes_it_takes_as_much_as_a_copy_has_room_for(
    tmp_path, monkeypatch, caplog, free_bytes
):
    monkeypatch.setattr(format_1, "_fallocate", lambda *_: -1)
    with small_file_system(tmp_path, "40m") as folder:
        expected = sample.unpack(folder)
        leave_free(folder, free_bytes)
        found = migrated(folder)
    assert max(expected, key=expected.get) in found and len(found) > len(expected) / 4
    assert (found == expected) == (not warnings(caplog)) == (free_bytes == 20 * MIB)


def test_a_flipped_byte_loses_one_chunk(tmp_path, caplog):
    expected = sample.unpack(tmp_path)
    in_payload = max(expected, key=expected.get)
    in_record = min(expected, key=expected.get)
    flip(tmp_path / "data.mdb", sample.content(in_payload)[:64])
    flip(tmp_path / "data.mdb", in_record.parent + in_record.namespace)
    assert migrated(tmp_path).keys() == expected.keys() - {in_payload, in_record}
    assert "damaged" in warnings(caplog)


@pytest.mark.parametrize(("size_bytes", "at_least"), [(0, 0), (8192, 0), (15_000_000, 80)])
def test_a_truncated_file_loses_what_was_cut_off(tmp_path, caplog, size_bytes, at_least):
    expected = sample.unpack(tmp_path)
    os.truncate(tmp_path / "data.mdb", size_bytes)
    assert at_least <= len(migrated(tmp_path)) < len(expected)
    assert "damaged" in warnings(caplog)


def test_a_file_that_crashes_lmdb_costs_only_chunks(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(format_1, "_MAX_CRASHES", 9)
    expected = sample.unpack(tmp_path)
    os.truncate(tmp_path / "data.mdb", 12_000_000)
    assert 0 < len(migrated(tmp_path)) < len(expected)
    assert "Assertion" in capfd.readouterr().err


def test_random_bytes_are_no_chunks(tmp_path):
    (tmp_path / "data.mdb").write_bytes(random.Random(0).randbytes(MIB))
    assert migrated(tmp_path) == {}


@pytest.mark.parametrize("fault", ["reader killed", "drive failed"])
def test_a_fault_outside_the_file_stops_the_start_and_loses_nothing(tmp_path, monkeypatch, fault):
    def kill_first(process, request, ask=format_1._LocatorProcess.ask):
        if request.startswith(b"S"):
            process._process.kill()
        return ask(process, request)

    def fail(*_, **__):
        raise TierError("the drive failed")

    expected = sample.unpack(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(StartupError, match=r"migrate.*data\.mdb"):
        if fault == "reader killed":
            patch.setattr(format_1._LocatorProcess, "ask", kill_first)
        else:
            patch.setattr(DiskTier, "store", fail)
        migrated(tmp_path)
    assert migrated(tmp_path) == expected
