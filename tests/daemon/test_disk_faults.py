"""Kills, damaged files and full disks."""

import contextlib
import itertools
import os
import random
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lmdb
import pytest

import kvtier
from kvtier.tiers.disk.folder import FORMAT, format_line
from tests.support.daemon import wait_until
from tests.support.damage import contents, flip_chunk, flip_history, flip_row, mount_tmpfs
from tests.support.kv import (
    CHUNK,
    SPEC,
    assert_exact,
    assert_untouched,
    kv_for,
    poisoned,
    prefill_from,
    restore,
    save,
    tokens_for,
)

TOKENS = tokens_for(1, 5 * CHUNK)


def kv_file_bytes(daemon):
    """Those of the fullest drive."""
    drives = str(daemon.settings.get("disk_dirs", daemon.data_dir / "kv")).split(",")
    return max(sum(file.stat().st_size for file in Path(drive).iterdir()) for drive in drives)


def refusal(daemon):
    """What a daemon that must not start says."""
    before = daemon.log if daemon.process else ""
    assert daemon.spawn().process.wait(60) == 1
    return daemon.log.removeprefix(before)


@pytest.fixture
def stopped(make_daemon):
    """A daemon that has stored one session, and is not running."""
    daemon = make_daemon().start()
    save(daemon.cache(SPEC), "chat", TOKENS)
    assert daemon.stop() == 0
    return daemon


class Conversation:
    """Appends and edits until the daemon dies, and knows what may have been stored."""

    def __init__(self, name):
        self.name, self.rng = name, random.Random(name)
        self.version, self.acknowledged, self.sent = 0, [], []

    def talk(self, cache):
        with contextlib.suppress(kvtier.Unavailable):
            while True:
                kept = len(self.acknowledged)
                if kept > 6000 or self.rng.random() < 0.1:
                    kept = self.rng.randint(0, kept)
                more = tokens_for(self.rng.getrandbits(32), self.rng.randint(1, 700))
                self.sent = self.acknowledged[:kept] + more
                self.version = save(cache, self.name, self.sent, if_version=self.version)
                self.acknowledged = self.sent

    def check(self, cache):
        """Returns how many tokens came from disk."""
        found = cache.session(self.name)
        assert (found.version, found.tokens) in (
            (self.version, self.acknowledged),
            (self.version + 1, self.sent),
        )
        self.version, self.acknowledged = found.version, found.tokens
        return restore(cache, self.name, found.tokens).by_tier.get("disk", 0)


@pytest.mark.timeout(600)
def test_twenty_kills_in_mid_write_lose_no_acknowledged_history(make_daemon, tmp_path):
    drives = f"{tmp_path}/a,{tmp_path}/b"
    daemon = make_daemon(host_memory="2MiB", disk_size="8MiB", disk_dirs=drives, write_delay=0)
    daemon.start()
    cache, rng, from_disk = daemon.cache(SPEC), random.Random(0), 0
    talks = [Conversation(f"chat-{number}") for number in range(3)]
    for kill in range(20):
        with ThreadPoolExecutor() as threads:
            versions = [(talk, talk.version) for talk in talks]
            running = [threads.submit(talk.talk, cache) for talk in talks]
            try:
                wait_until(lambda old=versions: all(t.version > v + 2 for t, v in old), 60)
                time.sleep(rng.uniform(0, 0.1))
            finally:
                daemon.kill()
                for one in running:
                    one.result()
        daemon.start(disk_size="2MiB" if kill == 12 else "8MiB")
        assert kv_file_bytes(daemon) <= (2 if kill == 12 else 8) * 2**20
        from_disk += sum(talk.check(cache) > 0 for talk in talks)
        daemon.assert_sound()
    assert from_disk >= 20
    assert "damaged" not in daemon.log


def test_a_flipped_byte_in_a_middle_chunk_misses_once_and_can_be_rewritten(make_daemon):
    daemon = make_daemon().start()
    cache = daemon.cache(SPEC)
    save(cache, "chat", TOKENS)
    daemon.move("chat", "disk")
    flip_chunk(daemon, TOKENS, 2)

    into = poisoned(len(TOKENS))
    assert cache.restore("chat", into).by_tier == {"disk": 2 * CHUNK}
    assert_exact(into, kv_for(TOKENS), 0, 2 * CHUNK)
    assert_untouched(into, 2 * CHUNK)
    assert cache.lookup(TOKENS) == 2 * CHUNK
    # What lies past the gap serves a worker that has the gap's tokens, or can compute them.
    assert restore(cache, "chat", TOKENS, start=3 * CHUNK).ready == len(TOKENS)
    calls = []
    got = cache.restore("chat", into, prefill=prefill_from(kv_for(TOKENS), into, calls))
    assert (got.loaded, got.recomputed, calls) == (4 * CHUNK, CHUNK, [(2 * CHUNK, 3 * CHUNK)])
    assert_exact(into, kv_for(TOKENS), 0, len(TOKENS))
    assert daemon.counter("damaged_chunks.disk") == 1

    before = daemon.counter("saved_bytes")
    assert save(cache, "chat", TOKENS).stored == len(TOKENS)
    assert daemon.counter("saved_bytes") - before == CHUNK * 256
    daemon.move("chat", "disk")
    assert restore(cache, "chat", TOKENS).by_tier == {"disk": len(TOKENS)}

    # A restore that can compute may meet the damage itself, or choose not to load that chunk.
    daemon.move("chat", "disk")
    flip_chunk(daemon, TOKENS, 0)
    flip_chunk(daemon, TOKENS, 3)
    into, calls = poisoned(len(TOKENS)), []
    got = cache.restore("chat", into, prefill=prefill_from(kv_for(TOKENS), into, calls))
    assert got.ready == len(TOKENS)
    assert {0, 3 * CHUNK} <= {at for call in calls for at in range(*call)}
    assert_exact(into, kv_for(TOKENS), 0, len(TOKENS))
    daemon.verify()
    assert daemon.counter("damaged_chunks.disk") == 3
    assert restore(cache, "chat", TOKENS, start=CHUNK).ready == 3 * CHUNK
    daemon.assert_sound()


def test_a_flipped_byte_in_a_history_is_an_error_that_the_caller_can_mend(stopped):
    flip_history(stopped, "chat", segment=1)
    cache = stopped.start().cache(SPEC)
    for call in (
        lambda: cache.history("chat"),
        lambda: restore(cache, "chat", TOKENS),
        lambda: save(cache, "chat", [*TOKENS, 1]),
    ):
        with pytest.raises(kvtier.Error, match=r"'chat' is damaged.*replace=True"):
            call()
    (problem,) = stopped.verify()["problems"]
    assert "'chat'" in problem
    assert restore(cache, "chat", TOKENS, tokens=TOKENS).by_tier == {"disk": len(TOKENS)}
    save(cache, "chat", TOKENS, replace=True)
    assert cache.history("chat") == TOKENS
    assert stopped.status()["history"]["sessions"] == 1
    stopped.assert_sound()


@pytest.mark.parametrize("remedy", ["delete", "replace"])
@pytest.mark.parametrize("table", ["sessions", "tokens", "attachments"])
def test_the_kv_of_a_damaged_session_goes_with_it_except_what_is_shared(make_daemon, table, remedy):
    daemon, tokens, shared = make_daemon().start(), TOKENS[:-9], TOKENS[: 2 * CHUNK]
    cache = daemon.cache(SPEC)
    cache.save("chat", tokens, kv_for(tokens[:-1]), media=[(600, 700, "cat")])
    save(cache, "other", shared)
    assert daemon.stop() == 0
    flip_row(daemon, table, "default", "chat")
    assert daemon.start().status()["chunks"] == 5
    if remedy == "delete":
        assert cache.delete("chat")
    else:
        cache.save("chat", [1], replace=True)
    assert daemon.status()["chunks"] == 2
    assert restore(cache, "other", shared).by_tier == {"disk": len(shared)}
    daemon.assert_sound()


def test_a_truncated_kv_file_costs_only_kv(stopped):
    os.truncate(stopped.data_dir / "kv/extents.0", 100_000)
    cache = stopped.start().cache(SPEC)
    assert "damaged" in stopped.log
    assert cache.history("chat") == TOKENS
    assert restore(cache, "chat", TOKENS).by_tier == {"disk": CHUNK}

    save(cache, "chat", TOKENS)
    stopped.move("chat", "disk")
    os.truncate(stopped.data_dir / "kv/extents.0", 8192)
    assert restore(cache, "chat", TOKENS).ready == 0

    def is_stored_again():
        save(cache, "chat", TOKENS)
        with contextlib.suppress(kvtier.Unavailable):
            stopped.move("chat", "disk")
        return restore(cache, "chat", TOKENS).by_tier == {"disk": len(TOKENS)}

    wait_until(is_stored_again)
    stopped.assert_sound()


def test_a_truncated_session_file_stops_the_daemon_and_is_left_alone(stopped):
    file, kv = stopped.data_dir / "sessions/data.mdb", contents(stopped.data_dir / "kv")
    whole = file.read_bytes()
    for size_bytes in (20_000, 100, 0):
        os.truncate(file, size_bytes)
        message = refusal(stopped)
        assert "damaged" in message and str(file.parent) in message
        assert file.read_bytes() == whole[:size_bytes]
    assert contents(stopped.data_dir / "kv") == kv
    file.write_bytes(whole)
    assert restore(stopped.start().cache(SPEC), "chat", TOKENS).by_tier == {"disk": len(TOKENS)}


@pytest.mark.parametrize("part", ["sessions", "kv"])
def test_a_newer_format_is_refused_and_left_alone(stopped, part):
    folder = stopped.data_dir / part
    if part == "kv":
        (folder / "format").write_bytes(format_line(FORMAT + 1))
    else:
        with lmdb.open(str(folder), lib_version=0) as env, env.begin(write=True) as transaction:
            transaction.put(b"format", b"999")
    before = contents(folder)
    message = refusal(stopped)
    assert "upgrade kvtier" in message and str(folder) in message
    assert contents(folder) == before


def test_a_second_daemon_on_the_same_folder_or_socket_refuses(make_daemon):
    first = make_daemon().start()
    cache = first.cache(SPEC)
    save(cache, "chat", TOKENS)
    for key in ("data_dir", "listen"):
        message = refusal(make_daemon(**{key: first.settings[key]}))
        assert f"pid {first.process.pid}" in message and key in message
    assert restore(first.cache(SPEC), "chat", TOKENS).by_tier == {"host": len(TOKENS)}


def test_a_full_disk_costs_kv_but_no_acknowledged_history(make_daemon):
    daemon = make_daemon(host_memory="2MiB", disk_size="1GiB", write_delay=0)
    daemon.data_dir.mkdir()
    mount_tmpfs(daemon, daemon.data_dir, "16m")
    cache = daemon.start().cache(SPEC, timeout=60)
    for seed in range(30):
        tokens = tokens_for(seed, 12 * CHUNK)
        save(cache, str(seed), tokens)
    assert restore(cache, "29", tokens).ready == len(tokens)
    assert daemon.counter("evicted_chunks.disk") > 0

    with pytest.raises(kvtier.Unavailable, match="history could not be written"):
        cache.save("0", tokens_for(0, 4000), metadata=bytes(16 * 2**20))
    for seed in range(30):
        assert cache.history(str(seed)) == tokens_for(seed, 12 * CHUNK)
    assert cache.save("0", tokens_for(0, 4000)) == 2
    daemon.assert_sound()


def test_writes_fail_for_a_while_and_then_catch_up(make_daemon):
    daemon = make_daemon(write_delay="1h").start()
    cache, pid = daemon.cache(SPEC), daemon.process.pid
    save(cache, "chat", TOKENS[:600])
    limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (8192, limits[1]))

    for call in (lambda: save(cache, "chat", TOKENS), lambda: cache.delete("chat"), daemon.flush):
        with pytest.raises(kvtier.Unavailable):
            call()
    assert cache.history("chat") == TOKENS[:600]
    assert restore(cache, "chat", TOKENS[:600]).by_tier == {"host": 600}

    resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)
    assert save(cache, "chat", TOKENS) == 2
    daemon.restart()
    assert restore(cache, "chat", TOKENS).by_tier == {"disk": len(TOKENS)}
    daemon.assert_sound()


FAILING_DAEMON = """
import sys
from pathlib import Path
from kvtier.cli.serve import main
from kvtier.tiers.base import TierError
from kvtier.tiers.disk import DiskTier

def fail_on_demand(name, flag=Path(sys.argv.pop())):
    real = getattr(DiskTier, name)
    def call(*arguments):
        if flag.with_suffix("." + name).exists():
            raise TierError(f"no {name} works")
        return real(*arguments)
    setattr(DiskTier, name, call)

fail_on_demand("write")
fail_on_demand("delete")
main()
"""


@pytest.mark.parametrize("forget", ["drop", "delete"])
def test_forgetting_fails_with_the_disks_deletes_and_not_with_its_writes(make_daemon, forget):
    daemon = make_daemon(write_delay=0, policy="lru")
    daemon.command = [sys.executable, "-c", FAILING_DAEMON, "serve", daemon.folder / "fail"]
    cache = daemon.start().cache(SPEC, timeout=60)
    first, second, unwritten = (tokens_for(seed, 2 * CHUNK) for seed in range(3))
    save(cache, "first", first)
    save(cache, "second", second)
    daemon.flush()
    (daemon.folder / "fail.write").touch()
    save(cache, "unwritten", unwritten)
    wait_until(lambda: daemon.counter("failed_writes.disk"))

    assert getattr(cache, forget)("first")
    (daemon.folder / "fail.delete").touch()
    with pytest.raises(kvtier.Unavailable, match="no delete works"):
        getattr(cache, forget)("second")

    daemon.kill()
    (daemon.folder / "fail.delete").unlink()
    daemon.start()
    assert daemon.cache(SPEC).lookup(first) == 0


def test_twenty_turnovers_in_mixed_sizes_stay_within_the_quota(make_daemon):
    daemon, quota_bytes = make_daemon(host_memory="4MiB", disk_size="8MiB").start(), 8 * 2**20
    client, rng = daemon.client(), random.Random(0)
    shapes = [(1, 1, 3), (2, 2, 16), (3, 3, 40), (5, 4, 32)]
    caches = [client.cache(kvtier.ModelSpec("test/model", *shape, "float16")) for shape in shapes]
    for seed in itertools.count():
        cache, tokens = rng.choice(caches), tokens_for(seed, rng.randint(1, 1200))
        assert save(cache, str(seed), tokens).stored == len(tokens)
        daemon.move(str(seed), "disk")
        assert kv_file_bytes(daemon) <= quota_bytes
        if daemon.counter("written_bytes.disk") > 20 * quota_bytes:
            break
    assert restore(cache, str(seed), tokens).by_tier == {"disk": len(tokens)}
    assert daemon.status()["tiers"]["disk"]["used_bytes"] > quota_bytes / 2
    daemon.assert_sound()
