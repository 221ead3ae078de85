"""One of a running daemon's drives fails, fills or hangs, or its index is damaged."""

import os
import random
import sys

import pytest

from tests.daemon.test_drives import joined, shown
from tests.support.daemon import wait_until
from tests.support.damage import small_file_system
from tests.support.kv import CHUNK, SPEC, restore, save, tokens_for

TOKENS = tokens_for(1, 9 * CHUNK)
OTHER = tokens_for(2, 9 * CHUNK)

# A file named after a fault, in a drive's folder, gives that drive the fault.
FAULTY_DAEMON = """
import errno, os, time
from kvtier.cli.serve import main
from kvtier.tiers.disk import queue
from kvtier.tiers.disk.extents import ExtentFiles

def make_faulty(name):
    real = getattr(ExtentFiles, name)
    def call(files, *arguments):
        while name == "write" and (files.folder / "hangs").exists():
            time.sleep(0.01)
        if name == "write" and (files.folder / "slow").exists():
            time.sleep(2)
        if (files.folder / "fails").exists():
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(files, *arguments)
    setattr(ExtentFiles, name, call)

for name in ("read", "write", "sync", "wipe_headers"):
    make_faulty(name)
queue._PAUSE_SECONDS = 0.2
main()
"""


@pytest.fixture
def drives(tmp_path):
    return [tmp_path / name for name in "abc"]


@pytest.fixture
def daemon(make_daemon, drives):
    """It has a session with three chunks on each drive, and none in memory."""
    daemon = make_daemon(disk_dirs=joined(drives), host_memory="2MiB", policy="lru")
    daemon.command = [sys.executable, "-c", FAULTY_DAEMON, "serve"]
    store(daemon.start(), "chat", TOKENS)
    return daemon


def store(daemon, name, tokens):
    save(daemon.cache(SPEC), name, tokens)
    daemon.move(name, "disk")


def assert_on_disk(daemon, name, tokens):
    assert restore(daemon.cache(SPEC), name, tokens).by_tier == {"disk": len(tokens)}


def chunks_that_hit(daemon, name, tokens):
    cache, starts = daemon.cache(SPEC), range(0, len(tokens), CHUNK)
    return sum(restore(cache, name, tokens, start=start).loaded > 0 for start in starts)


def test_a_drive_that_fails_costs_its_own_chunks_and_is_used_again_when_it_works(daemon, drives):
    (drives[1] / "fails").touch()
    assert chunks_that_hit(daemon, "chat", TOKENS) == 6
    store(daemon, "other", OTHER)
    assert shown(daemon, "state") == ["ok", "failing", "ok"]
    assert_on_disk(daemon, "other", OTHER)
    store(daemon, "chat", TOKENS)
    assert_on_disk(daemon, "chat", TOKENS)
    assert shown(daemon, "chunks")[1] == 0

    (drives[1] / "fails").unlink()
    seeds = iter(range(3, 1000))

    def takes_chunks():
        store(daemon, str(seed := next(seeds)), tokens_for(seed, 3 * CHUNK))
        return shown(daemon, "chunks")[1]

    wait_until(takes_chunks)
    assert shown(daemon, "state") == ["ok"] * 3
    daemon.assert_sound()


def test_a_drive_whose_files_are_emptied_under_the_daemon_costs_its_own_chunks(daemon, drives):
    for file in drives[1].iterdir():
        os.truncate(file, 0)
    assert chunks_that_hit(daemon, "chat", TOKENS) == 6
    store(daemon, "chat", TOKENS)
    assert_on_disk(daemon.restart(), "chat", TOKENS)
    daemon.assert_sound()


def test_a_slow_drive_is_spared_writes_and_keeps_its_chunks_through_a_restart(daemon, drives):
    store(daemon, "deleted", tokens_for(3, 3 * CHUNK))
    (drives[1] / "slow").touch()
    store(daemon, "other", OTHER)
    assert shown(daemon, "state") == ["ok", "slow", "ok"]
    before = shown(daemon, "chunks")[1]
    store(daemon, "later", tokens_for(4, 6 * CHUNK))
    assert shown(daemon, "chunks")[1] == before
    assert daemon.cache(SPEC).delete("deleted")

    daemon.restart()
    assert_on_disk(daemon, "chat", TOKENS)
    assert daemon.cache(SPEC).lookup(tokens_for(3, 3 * CHUNK)) == 0
    daemon.assert_sound()


def test_a_write_that_hangs_goes_to_the_other_drives_and_leaves_nothing_when_it_ends(
    daemon, drives
):
    (drives[1] / "hangs").touch()
    store(daemon, "other", OTHER)
    assert shown(daemon, "state") == ["ok", "stalled", "ok"]
    store(daemon, "churn", tokens_for(3, 40 * CHUNK))  # It reuses the pages of the hung write.
    (drives[1] / "hangs").unlink()
    wait_until(lambda: shown(daemon, "state")[1] != "stalled")
    assert daemon.stop() == 0
    (drives[1] / "index.mdb").unlink()

    assert shown(daemon.start(), "chunks")[1] == 3
    assert_on_disk(daemon, "other", OTHER)
    assert_on_disk(daemon, "chat", TOKENS)
    daemon.assert_sound()


def test_a_drive_whose_file_system_fills_leaves_the_rest_to_the_others(make_daemon, drives):
    drives[0].mkdir()
    with small_file_system(drives[0], "2m") as small:
        daemon, tokens = make_daemon(disk_dirs=joined([small, *drives[1:]])), tokens_for(1, 30_000)
        store(daemon.start(), "chat", tokens)
        store(daemon, "other", OTHER)
        assert shown(daemon, "state")[1:] == ["ok", "ok"]
        assert shown(daemon, "used_bytes")[0] < 2 * 2**20 < shown(daemon, "used_bytes")[1]
        assert daemon.counter("evicted_chunks.disk") == daemon.counter("failed_writes.disk") == 0
        assert_on_disk(daemon.restart(), "chat", tokens)
        daemon.assert_sound()


def test_drives_may_be_added_reordered_and_mounted_elsewhere(daemon, drives, tmp_path):
    assert daemon.stop() == 0
    moved = drives[0].rename(tmp_path / "moved")
    daemon.start(disk_dirs=joined([tmp_path / "new", drives[2], moved, drives[1]]))
    assert_on_disk(daemon, "chat", TOKENS)
    store(daemon, "other", OTHER[: 8 * CHUNK])
    assert shown(daemon, "chunks") == [2, 5, 5, 5]
    assert_on_disk(daemon, "other", OTHER[: 8 * CHUNK])
    daemon.assert_sound()


def flip_every_page(index):
    with index.open("r+b", buffering=0) as file:
        rng = random.Random(0)
        for page in range(0, index.stat().st_size, 4096):
            at = page + rng.randrange(3900, 4096)  # LMDB fills a page from its end.
            os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 4]), at)


DAMAGE = [flip_every_page, lambda index: os.truncate(index, 9000), os.unlink]


@pytest.mark.parametrize("is_running", [False, True], ids=["stopped", "running"])
def test_a_flipped_a_truncated_and_a_deleted_index_lose_no_chunk(daemon, drives, is_running):
    deleted = tokens_for(3, 6 * CHUNK)
    store(daemon, "deleted", deleted)
    assert daemon.cache(SPEC).delete("deleted")
    if not is_running:
        assert daemon.stop() == 0
    for drive, damage in zip(drives, DAMAGE, strict=True):
        damage(drive / "index.mdb")
    if not is_running:
        daemon.start()
    assert_on_disk(daemon, "chat", TOKENS)
    store(daemon, "other", OTHER)

    daemon.restart()
    assert all(f"The index in {drive} is damaged" in daemon.log for drive in drives)
    assert_on_disk(daemon, "chat", TOKENS)
    assert_on_disk(daemon, "other", OTHER)
    assert daemon.cache(SPEC).lookup(deleted) == 0
    daemon.assert_sound()
