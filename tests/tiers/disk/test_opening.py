"""What a start finds or refuses, and what a stop gives back."""

import errno
import os
import threading

import psutil
import pytest

from kvtier.core.errors import StartupError
from kvtier.tiers.disk import DiskTier
from kvtier.tiers.disk.folder import format_line
from tests.tiers.contract import KIB, MIB, chunk, is_exact, write
from tests.tiers.disk.files import conversation, files_bytes, opened


def test_a_restart_finds_each_chunk_and_its_last_use(tmp_path):
    head = chunk("head", 2 * MIB + 1)
    tail, gone = chunk("tail", 100, after=head), chunk("gone", 100)
    with opened(tmp_path) as tier:
        write(tier, head, tail, gone, used_at=10.0)
        tier.touch([head.key], 20.0)
        tier.touch([head.key], 15.0)
        tier.delete([gone.key])
    with opened(tmp_path) as tier:
        assert dict(tier.scan()) == {head: 20.0, tail: 10.0}
        assert is_exact(tier, head) and is_exact(tier, tail)


def test_a_scan_gives_parents_first_however_they_were_written(tmp_path):
    first, second = (conversation(name, [5 * KIB] * 6) for name in "ab")
    with opened([tmp_path / "a", tmp_path / "b"]) as tier:
        write(tier, *first[3:], second[5], *second[:2])
        write(tier, second[4], second[2], *first[:3], second[3])
        order = [info for info, _ in tier.scan()]
    for infos in (first, second):
        assert [info for info in order if info in infos] == infos


def test_closing_returns_every_descriptor_thread_and_process(tmp_path):
    def resources():
        process = psutil.Process()
        return process.num_fds(), set(threading.enumerate()), set(process.children())

    fds, threads, children = resources()
    with opened([tmp_path / "a", tmp_path / "b"], 64 * MIB) as tier:
        infos = conversation("a", [5 * MIB] * 4)
        write(tier, *infos)
        assert all(is_exact(tier, info) for info in infos)
    after = resources()
    assert after[0] <= fds and after[1] <= threads and after[2] <= children


def test_a_file_system_may_refuse_direct_io(tmp_path, monkeypatch):
    def refusing(path, flags, *rest, real=os.open):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "no O_DIRECT")
        return real(path, flags, *rest)

    monkeypatch.setattr(os, "open", refusing)
    with opened(tmp_path) as tier:
        write(tier, info := chunk("a", MIB + 5))
        assert is_exact(tier, info)


def test_a_start_allocates_nothing_in_proportion_to_the_size(tmp_path):
    with opened(tmp_path, 30 * 2**40):
        assert files_bytes(tmp_path) < MIB


@pytest.mark.parametrize("second", ["a", "a/", "b/../a", "link"])
def test_the_same_folder_twice_is_refused(tmp_path, second):
    (tmp_path / "link").symlink_to("a")
    with pytest.raises(StartupError, match="same folder twice"):
        DiskTier([tmp_path / "a", tmp_path / second], 16 * MIB)


def test_a_drive_in_use_stops_the_start_and_frees_the_others(tmp_path):
    with opened(tmp_path / "b"), pytest.raises(StartupError, match=r"another daemon.*/b"):
        DiskTier([tmp_path / "a", tmp_path / "b"], 16 * MIB)
    with opened([tmp_path / "a", tmp_path / "b"]) as tier:
        assert [drive.state for drive in tier.status()] == ["ok", "ok"]


def test_a_size_too_small_is_refused(tmp_path):
    with pytest.raises(StartupError, match="disk_size"):
        DiskTier([tmp_path], MIB)


def test_a_second_tier_on_the_folder_is_refused(tmp_path):
    with opened(tmp_path), pytest.raises(StartupError, match="another daemon"):
        DiskTier([tmp_path], 16 * MIB)


def test_a_path_that_is_no_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match="data_dir"):
        DiskTier([tmp_path / "file"], 16 * MIB)


def test_a_newer_format_is_refused_and_untouched(tmp_path):
    with opened(tmp_path) as tier:
        write(tier, chunk("a", 5 * MIB))
    (tmp_path / "format").write_bytes(format_line(3))
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(StartupError, match="format 3"):
        DiskTier([tmp_path], 4 * MIB)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
