"""Several drives share the work, and one that fails costs only its own chunks."""

import errno
import mmap
import os
import shutil
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from kvtier.core.errors import StartupError
from kvtier.tiers.base import TierError, TierFull
from kvtier.tiers.disk import opening, queue
from kvtier.tiers.disk.extents import ExtentFiles
from kvtier.tiers.disk.index import Index
from tests.support.daemon import wait_until
from tests.tiers.contract import KIB, MIB, content, is_exact, is_lost, write
from tests.tiers.disk.files import conversation, flip, listed, opened, stored_keys

INFOS = conversation("chat", [64 * KIB] * 12)
MORE = conversation("more", [64 * KIB] * 12)


@pytest.fixture
def paths(tmp_path):
    return [tmp_path / name for name in "abc"]


@pytest.fixture
def roster(tmp_path):
    return tmp_path / "drives.json"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(queue, "READ_PATIENCE_SECONDS", 0.5)
    monkeypatch.setattr(queue, "CHANGE_PATIENCE_SECONDS", 1.0)


@contextmanager
def before(owner, method, path, act):
    """Calls `act` before each call of the method on one drive, or on all."""
    real = getattr(owner, method)

    def call(self, *arguments, **options):
        if path in (None, self.folder if owner is ExtentFiles else self.path.parent):
            act()
        return real(self, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, call)
        yield


def failing(code):
    def fail():
        raise OSError(code, "a planted fault")

    return fail


def states(tier):
    return [drive.state for drive in tier.status()]


def counts(tier):
    return [drive.chunks for drive in tier.status()]


def start_reads(tier, infos):
    return tier.start_reads([(one, [memoryview(mmap.mmap(-1, one.size_bytes))]) for one in infos])


def test_conversations_that_take_turns_each_lie_on_all_drives(paths):
    talks = [conversation(name, [64 * KIB] * 6) for name in "xyz"]
    with opened(paths) as tier:
        for turn in zip(*talks, strict=True):
            for info in turn:
                write(tier, info)
    for path in paths:
        assert [len(stored_keys(path) & {info.key for info in talk}) for talk in talks] == [2] * 3


def test_all_drives_write_at_once_and_read_at_once(paths):
    together = threading.Barrier(len(paths), timeout=30).wait
    with opened(paths) as tier:
        with before(ExtentFiles, "write", None, together):
            write(tier, *INFOS)
        with before(ExtentFiles, "read", None, together):
            groups = start_reads(tier, INFOS)
            assert [reading.result() for _, reading in groups] == [[None] * 4] * 3
    assert sorted(at for positions, _ in groups for at in positions) == list(range(12))


def test_drives_may_be_added_and_given_in_another_order(paths, roster):
    with opened(paths[:2], roster=roster) as tier:
        write(tier, *INFOS)
    with opened(paths[::-1], roster=roster) as tier:
        assert all(is_exact(tier, info) for info in INFOS)
        write(tier, *MORE)
        assert counts(tier) == [4, 10, 10]


def test_a_drive_that_does_not_open_costs_its_own_chunks(paths):
    with opened(paths) as tier:
        write(tier, *INFOS)
        whole_bytes = tier.capacity_bytes
    lost = stored_keys(paths[1])
    shutil.rmtree(paths[1])
    paths[1].touch()
    with opened(paths) as tier:
        assert states(tier) == ["ok", "lost", "ok"]
        assert tier.capacity_bytes == whole_bytes // 3 * 2
        assert {info.key for info in INFOS if is_lost(tier, info)} == lost


def test_a_drive_that_hangs_at_start_is_left_out(paths, monkeypatch):
    monkeypatch.setattr(opening, "PATIENCE_SECONDS", 0.2)
    resumed = threading.Event()
    with before(ExtentFiles, "open", paths[0], resumed.wait), opened(paths[:2]) as tier:
        assert states(tier) == ["lost", "ok"]
        resumed.set()


@pytest.mark.parametrize(("code", "state"), [(errno.EIO, "failing"), (errno.ENOSPC, "full")])
@pytest.mark.parametrize("step", [(ExtentFiles, "write"), (ExtentFiles, "sync"), (Index, "put")])
def test_the_other_drives_take_a_write_that_one_refuses(paths, step, code, state):
    with opened(paths) as tier:
        with before(*step, paths[0], failing(code)):
            write(tier, *INFOS)
        assert states(tier) == [state, "ok", "ok"]
        assert all(is_exact(tier, info) for info in INFOS)
    (paths[0] / "index.mdb").unlink()
    with opened(paths[0]) as tier:
        assert listed(tier) == set()


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC])
def test_a_write_fails_when_all_drives_refuse_it_and_works_when_they_are_back(paths, code):
    with opened(paths) as tier:
        with before(ExtentFiles, "write", None, failing(code)), pytest.raises(TierError) as caught:
            write(tier, *INFOS)
        assert isinstance(caught.value, TierFull) == (code == errno.ENOSPC)
        write(tier, *INFOS)
        assert states(tier) == ["ok"] * 3 and counts(tier) == [4] * 3


def test_a_drive_that_fails_reads_costs_its_own_chunks(paths, caplog):
    with opened(paths) as tier:
        write(tier, *INFOS)
        with before(ExtentFiles, "read", paths[2], failing(errno.EIO)):
            lost = {info.key for info in INFOS if is_lost(tier, info)}
        assert states(tier) == ["ok", "ok", "failing"]
    assert lost == stored_keys(paths[2])
    assert caplog.text.count(f"the drive at {paths[2]} fails: a read failed") == 1


def test_a_slow_drive_is_spared_writes(paths):
    with opened(paths) as tier:
        with before(ExtentFiles, "write", paths[0], lambda: time.sleep(1.5)):
            write(tier, *INFOS)
            write(tier, *MORE)
        assert states(tier)[0] == "slow" and counts(tier)[0] == 4
        assert all(is_exact(tier, info) for info in INFOS + MORE)


@pytest.mark.parametrize("step", [(ExtentFiles, "write"), (Index, "put")])
def test_a_write_that_hangs_goes_elsewhere_and_never_counts(paths, impatient, step):
    resumed = threading.Event()
    with opened(paths) as tier, before(*step, paths[0], resumed.wait):
        write(tier, *INFOS)
        assert states(tier)[0] == "stalled"
        assert all(is_exact(tier, info) for info in INFOS)
        resumed.set()
        wait_until(lambda: states(tier)[0] != "stalled")
    assert stored_keys(paths[0]) == set()


@pytest.mark.parametrize("size_bytes", [64 * KIB, 5 * MIB])
def test_a_late_write_leaves_no_header_for_bytes_that_were_reused(paths, impatient, size_bytes):
    infos, resumed = conversation("chat", [size_bytes] * 2), threading.Event()
    buffers = [memoryview(bytearray(content(info))) for info in infos]
    with (
        before(ExtentFiles, "write", paths[0], resumed.wait),
        before(ExtentFiles, "wipe_headers", paths[0], failing(errno.EIO)),
        opened(paths[:2]) as tier,
    ):
        tier.write([(info, [one]) for info, one in zip(infos, buffers, strict=True)], 1.0)
        for buffer in buffers:
            buffer[:] = bytes(size_bytes)
        resumed.set()
        wait_until(lambda: states(tier)[0] != "stalled")
    (paths[0] / "index.mdb").unlink()
    with opened(paths[0]) as tier:
        assert listed(tier) == set()


def test_reads_of_a_drive_that_hangs_fail_at_once(paths, impatient, caplog):
    resumed = threading.Event()
    with opened(paths) as tier, before(ExtentFiles, "read", paths[0], resumed.wait):
        write(tier, *INFOS)
        start_reads(tier, INFOS)
        wait_until(lambda: states(tier)[0] == "stalled")
        errors = [error for _, one in start_reads(tier, INFOS) for error in one.result(30)]
        assert [type(error) for error in errors if error] == [TierError] * 4
        assert f"the drive at {paths[0]} fails: it does not answer" in caplog.text
        with pytest.raises(TierError, match="does not answer"):
            list(tier.verify())
        resumed.set()
        wait_until(lambda: states(tier)[0] == "ok")
        assert all(is_exact(tier, info) for info in INFOS)


@pytest.mark.parametrize("is_erased", [False, True])
def test_a_drive_that_was_left_out_keeps_its_chunks_unless_it_missed_an_erase(
    paths, roster, is_erased
):
    with opened(paths, roster=roster) as tier:
        write(tier, *INFOS, *MORE)
    with opened(paths[1:], roster=roster) as tier:
        tier.delete(keys := [info.key for info in INFOS], keys if is_erased else ())
    with opened(paths, roster=roster) as tier:
        assert counts(tier) == [0 if is_erased else 8, 4, 4]
        write(tier, *INFOS)
    with opened(paths, roster=roster) as tier:
        assert all(is_exact(tier, info) for info in INFOS)


@pytest.mark.parametrize(
    ("is_erased", "catches_up", "kept"), [(True, False, 0), (True, True, 4), (False, False, 8)]
)
def test_a_drive_that_fails_a_delete_never_brings_erased_chunks_back(
    paths, roster, is_erased, catches_up, kept
):
    with ExitStack() as fault, opened(paths, roster=roster) as tier:
        write(tier, *INFOS, *MORE)
        fault.enter_context(before(Index, "delete", paths[0], failing(errno.EIO)))
        tier.delete(keys := [info.key for info in INFOS], keys if is_erased else ())
        assert all(is_lost(tier, info) for info in INFOS)
        assert tier.trusts_unseen_chunks != is_erased
        if catches_up:
            fault.close()
    with opened(paths, roster=roster) as tier:
        assert counts(tier) == [kept, 4, 4]


def put_back(copy, path):
    shutil.rmtree(path)
    copy.rename(path)


@pytest.mark.parametrize("deletes_before", [0, 2])
@pytest.mark.parametrize("is_erased", [True, False])
def test_an_old_copy_of_a_folder_starts_empty(paths, roster, caplog, deletes_before, is_erased):
    """What was only evicted may be deleted later, when the tier is no longer told of it."""
    path, copy, _ = paths
    with opened(path, roster=roster) as tier:
        write(tier, *INFOS, *MORE)
        for one in MORE[:deletes_before]:
            tier.delete([one.key])
    shutil.copytree(path, copy)
    with opened(path, roster=roster) as tier:
        keys = [INFOS[-1].key]
        tier.delete(keys, keys if is_erased else [])
    put_back(copy, path)
    with opened(path, roster=roster) as tier:
        assert not listed(tier)
        assert "is an old copy" in caplog.text
        write(tier, *MORE)
    with opened(path, roster=roster) as tier:
        assert listed(tier) == set(MORE)


@pytest.mark.parametrize("is_erased", [True, False])
def test_an_old_copy_is_known_after_a_power_cut_right_after_a_delete(
    paths, roster, is_erased, monkeypatch
):
    path, copy, _ = paths
    sync, synced = os.fdatasync, {}

    def note_sync(fd):
        sync(fd)
        if (file := Path(os.readlink(f"/proc/self/fd/{fd}"))).name.endswith("deletes"):
            synced[file] = file.read_bytes()

    monkeypatch.setattr(os, "fdatasync", note_sync)
    with opened(path, roster=roster) as tier:
        write(tier, *INFOS)
        tier.delete([INFOS[-2].key])
        shutil.copytree(path, copy)
        tier.delete(keys := [INFOS[-1].key], keys if is_erased else [])
        at_cut = dict(synced)
    # The drive's own comes first, or a cut between the two would make it look old.
    assert [file.parent for file in at_cut] == [path, roster.parent]
    for file, line in at_cut.items():
        file.write_bytes(line)
    put_back(copy, path)
    with opened(path, roster=roster) as tier:
        assert not listed(tier)


@pytest.mark.parametrize("change", ["copied", "old roster", "bad roster", "damaged", "no index"])
def test_a_sound_drive_is_not_taken_for_an_old_copy(paths, roster, change):
    path, copy, _ = paths
    with opened(path, roster=roster) as tier:
        write(tier, *INFOS)
        tier.delete([INFOS[-1].key])
        (known,) = roster.parent.glob("*.deletes")
        earlier = known.read_bytes()
        tier.delete([INFOS[-2].key])
    if change == "old roster":
        known.write_bytes(earlier)
    elif change == "bad roster":
        flip(known, 14, 0x02)
    elif change == "copied":
        put_back(shutil.copytree(path, copy), path)
    elif change == "damaged":
        flip(path / "deletes", 15, 0x02)
    elif change == "no index":
        (path / "index.mdb").unlink()
    for _ in range(2):
        with opened(path, roster=roster) as tier:
            assert listed(tier) == set(INFOS[:-2])


def test_a_drive_whose_mount_is_gone_is_not_made_anew_underneath(paths, roster, monkeypatch):
    def ismount(path, real=os.path.ismount):
        return real(path) or (Path(path) == paths[0] and paths[0].exists())

    monkeypatch.setattr(os.path, "ismount", ismount)
    with opened(paths, roster=roster):
        pass
    paths[0].rename(away := paths[0].with_name("away"))
    for _ in range(2):
        with opened(paths, roster=roster) as tier:
            assert "nothing is mounted" in tier.status()[0].note and not paths[0].exists()
    away.rename(paths[0])
    with opened(paths, roster=roster) as tier:
        assert states(tier) == ["ok"] * 3


def test_two_copies_of_one_folder_are_refused(paths):
    with opened(paths[0]) as tier:
        write(tier, *INFOS)
    shutil.copytree(paths[0], paths[1])
    with pytest.raises(StartupError, match="copies of one"):
        opened(paths)
    with opened(paths[1]) as tier:
        assert all(is_exact(tier, info) for info in INFOS)


def test_a_folder_that_is_removed_meanwhile_shows_and_gets_no_more_chunks(paths):
    with opened(paths) as tier:
        shutil.rmtree(paths[0])
        write(tier, *INFOS)
        assert states(tier)[0] == "failing" and counts(tier)[0] == 0


def test_a_delete_that_is_cut_short_leaves_chunks_whole_but_none_to_recover(paths):
    infos = conversation("chat", [64 * KIB, 64 * KIB + 100, 8 * KIB - 1])
    with before(Index, "delete", None, failing(errno.EIO)), opened(paths[0]) as tier:
        write(tier, *infos)
        with pytest.raises(TierError):
            tier.delete([info.key for info in infos])
    with opened(paths[0]) as tier:
        assert all(is_exact(tier, info) for info in infos)
    (paths[0] / "index.mdb").unlink()
    with opened(paths[0]) as tier:
        assert listed(tier) == set()


def test_a_chunk_that_two_drives_hold_is_listed_once(paths):
    with opened(paths[:2]) as tier:
        write(tier, *INFOS)
    with opened(paths[1]) as tier:
        write(tier, *INFOS, version=1)
    with opened(paths[:2]) as tier:
        assert [info for info, _ in tier.scan()] == INFOS
        assert all(is_exact(tier, info, version=1) for info in INFOS)


def test_a_smaller_quota_counts_a_use_on_one_drive_for_the_chunks_on_the_others(paths):
    recent, other = (conversation(name, [MIB] * 9) for name in "ab")
    with opened(paths) as tier:
        write(tier, *other, used_at=2.0)
        write(tier, *recent, used_at=1.0)
        tier.touch([recent[-1].key], 3.0)
    with opened(paths, 4 * MIB) as tier:
        assert listed(tier) == set(recent)
        assert all(is_exact(tier, info) for info in recent)
