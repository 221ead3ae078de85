"""A daemon with several drives."""

import os
import re
import shutil
import sys
import urllib.request

import pytest

from kvtier.core.errors import StartupError
from kvtier.server.config.settings import load_settings
from tests.support.daemon import wait_until
from tests.support.kv import (
    CHUNK,
    SPEC,
    restore,
    save,
    tokens_for,
)
from tests.support.tls import free_port

TOKENS = tokens_for(1, 9 * CHUNK)


@pytest.fixture
def drives(tmp_path):
    return [tmp_path / name for name in "abc"]


def joined(drives):
    return ",".join(map(str, drives))


def shown(daemon, field):
    return [drive[field] for drive in daemon.status()["tiers"]["disk"]["drives"]]


@pytest.mark.parametrize("policy", ["learned", "lru"])
def test_a_drive_that_is_lost_at_start_costs_only_its_own_chunks(make_daemon, drives, policy):
    daemon = make_daemon(disk_dirs=joined(drives), policy=policy).start()
    cache = daemon.cache(SPEC)
    save(cache, "chat", TOKENS)
    daemon.flush()
    assert shown(daemon, "chunks") == [3, 3, 3]
    assert daemon.stop() == 0
    shutil.rmtree(drives[1])
    drives[1].touch()

    daemon.start()
    assert shown(daemon, "state") == ["ok", "lost", "ok"]
    assert f"{drives[1]} is lost" in daemon.admin("status").stdout
    hits = [restore(cache, "chat", TOKENS, start=at * CHUNK).loaded > 0 for at in range(9)]
    assert sum(hits) == 6
    daemon.assert_sound()

    before = daemon.counter("saved_bytes")
    save(cache, "chat", TOKENS)
    assert daemon.counter("saved_bytes") - before == 3 * CHUNK * 256
    daemon.move("chat", "disk")
    assert restore(cache, "chat", TOKENS).by_tier == {"disk": len(TOKENS)}
    daemon.assert_sound()
    assert cache.delete("chat")
    assert daemon.status()["chunks"] == sum(shown(daemon, "chunks")) == 0


def test_chunks_past_gaps_are_evicted_like_any_others(make_daemon, drives):
    daemon = make_daemon(disk_dirs=joined(drives), disk_size="2MiB", policy="lru").start()
    cache = daemon.cache(SPEC)
    save(cache, "chat", TOKENS)
    daemon.restart(disk_dirs=joined(drives[1:]))
    assert daemon.status()["chunks"] == 6
    is_on_root = drives[0].stat().st_dev == os.stat("/").st_dev
    assert ("is its drive mounted?" in daemon.log) == is_on_root
    for seed in range(2, 9):
        save(cache, str(seed), tokens_for(seed, 9 * CHUNK))
        daemon.flush()
    assert not any(restore(cache, "chat", TOKENS, start=at * CHUNK).loaded for at in range(9))
    daemon.assert_sound()


def test_a_drive_that_was_left_out_serves_again_but_never_what_was_deleted(make_daemon, drives):
    daemon = make_daemon(disk_dirs=joined(drives[:1])).start()
    cache = daemon.cache(SPEC)
    save(cache, "chat", TOKENS)
    daemon.restart(disk_dirs=joined(drives[1:]))
    assert cache.lookup(TOKENS) == 0
    daemon.restart(disk_dirs=joined(drives[::-1]))
    assert restore(cache, "chat", TOKENS).by_tier == {"disk": len(TOKENS)}

    daemon.restart(disk_dirs=joined(drives[1:]))
    assert cache.delete("chat")
    daemon.kill()
    daemon.start(disk_dirs=joined(drives))
    assert cache.lookup(TOKENS) == 0
    assert shown(daemon, "chunks") == [0, 0, 0]


HANGING_DAEMON = """
import time
from kvtier.cli.serve import main
from kvtier.tiers.disk import queue
from kvtier.tiers.disk.extents import ExtentFiles

def read(files, *arguments, real=ExtentFiles.read):
    while (files.folder / "hangs").exists():
        time.sleep(0.01)
    return real(files, *arguments)

ExtentFiles.read, queue.READ_PATIENCE_SECONDS = read, 0.5
main()
"""


def test_a_drive_that_hangs_holds_up_no_restore_and_its_late_reads_damage_nothing(
    make_daemon, drives
):
    http = f"127.0.0.1:{free_port()}"
    daemon = make_daemon(disk_dirs=joined(drives), host_memory="4MiB", http=http)
    daemon.command = [sys.executable, "-c", HANGING_DAEMON, "serve"]
    cache, other = daemon.start().cache(SPEC, timeout=60), tokens_for(2, 50 * CHUNK)
    save(cache, "chat", TOKENS)
    daemon.move("chat", "disk")
    (drives[0] / "hangs").touch()
    assert restore(cache, "chat", TOKENS).loaded <= 2 * CHUNK
    assert shown(daemon, "state") == ["stalled", "ok", "ok"]
    with urllib.request.urlopen(f"http://{http}/metrics") as reply:
        metrics = reply.read().decode()
    assert f'kvtier_drive_state{{drive="{drives[0]}",state="stalled"}} 1' in metrics
    assert 'kvtier_tier_degraded{tier="disk"} 1' in metrics

    save(cache, "other", other)
    daemon.flush()
    assert shown(daemon, "chunks")[0] == 3
    (drives[0] / "hangs").unlink()
    wait_until(lambda: shown(daemon, "state") == ["ok"] * 3)
    assert restore(cache, "other", other).by_tier == {"host": len(other)}
    assert restore(cache, "chat", TOKENS).loaded == len(TOKENS)
    daemon.assert_sound()


COUNTING_DAEMON = """
from kvtier.cli.serve import main
from kvtier.tiers.disk import DiskTier

def write(tier, chunks, used_at, real=DiskTier.write):
    print("a batch of", len(chunks), flush=True)
    real(tier, chunks, used_at)

DiskTier.write = write
main()
"""


def test_a_batch_gives_each_drive_as_many_chunks_as_the_others(make_daemon, drives):
    """A quarter of this host tier holds seven chunks."""
    daemon = make_daemon(disk_dirs=joined(drives), host_memory="2MiB", write_delay="1h")
    daemon.command = [sys.executable, "-c", COUNTING_DAEMON, "serve"]
    save(daemon.start().cache(SPEC), "chat", tokens_for(1, 14 * CHUNK))
    daemon.flush()
    assert re.findall(r"a batch of (\d+)", daemon.log) == ["6", "6", "2"]


def test_the_write_budget_is_for_each_drive(make_daemon, drives):
    daemon = make_daemon(disk_dirs=joined(drives), disk_writes_per_day="1TB").start()
    assert daemon.status()["tiers"]["disk"]["write_budget"]["bytes_per_day"] == 3 * 10**12


def test_drives_are_a_list_in_a_file_and_have_commas_elsewhere(tmp_path, drives, monkeypatch):
    (file := tmp_path / "kvtier.toml").write_text(f"disk_dirs = {[str(one) for one in drives]}")
    assert list(load_settings(file, {}).drives) == drives
    monkeypatch.setenv("KVTIER_DISK_DIRS", f"{drives[2]}, {drives[0]}/,")
    assert list(load_settings(file, {}).drives) == [drives[2], drives[0]]


@pytest.mark.parametrize(
    ("value", "reason"), [("a,,b", "not a path"), ("", "not a path"), ("a,.", "histories' own")]
)
def test_a_wrong_drive_is_refused_by_name(value, reason):
    with pytest.raises(StartupError, match=f"--disk-dirs.*{reason}"):
        load_settings(None, {"disk_dirs": value, "data_dir": "."})
