"""`verify` on several drives: what it finds, what it leaves alone, and how it shows progress."""

import asyncio
import dataclasses
import shutil
import threading
import time

import pytest

from kvtier.cli import progress
from kvtier.server.config.settings import Settings
from kvtier.server.maintenance import verify as verifying
from kvtier.server.maintenance.accounts import Findings
from kvtier.tiers.base import TierError
from kvtier.tiers.disk.tier import Checked
from tests.support.admin import Admin
from tests.support.core import in_core
from tests.support.daemon import Daemon
from tests.support.damage import flip
from tests.support.kv import SPEC, kv_for, save, tokens_for

SMALL = dataclasses.replace(SPEC, chunk_tokens=4)
LARGE_TOKENS, SMALL_TOKENS = tokens_for(1, 1024), tokens_for(2, 40)
CHUNKS, STORED_BYTES = 4 + 10, (1024 + 40) * 256


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A daemon that has restarted, with chunks in the extents and the indexes of two drives."""
    drives = [tmp_path_factory.mktemp("drives") / name for name in "ab"]
    daemon = Daemon(disk_dirs=",".join(map(str, drives)), disk_compression="off").start()
    save(daemon.cache(SPEC), "large", LARGE_TOKENS)
    save(daemon.cache(SMALL), "small", SMALL_TOKENS)
    assert daemon.stop() == 0
    yield daemon.start(), drives
    daemon.close()


@pytest.fixture
def with_core(filled, tmp_path):
    """Runs a coroutine function on a copy of that daemon's files."""
    daemon, drives = filled
    for folder in drives:
        shutil.copytree(folder, tmp_path / folder.name)
    shutil.copytree(daemon.data_dir, tmp_path / "data")
    sizes = {"host_memory": "16MiB", "disk_size": "128MiB"}
    settings = Settings(data_dir=tmp_path / "data", disk_dirs=f"{tmp_path}/a,{tmp_path}/b", **sizes)
    return lambda work: in_core(settings, work)


async def verify(core, findings=None):
    findings = findings or Findings()
    await verifying.verify(core.sessions, core.cache, core.leases, core.chunks.refs, findings)
    return findings


def test_every_byte_is_read_and_none_enters_the_host_tier(with_core):
    async def work(core):
        counts = {"sessions": 2, "chunks": CHUNKS, "read_bytes": STORED_BYTES}
        assert await verify(core) == Findings(total_sessions=2, total_chunks=CHUNKS, **counts)
        assert core.cache.host.state.chunks == 0

    with_core(work)


@pytest.mark.parametrize(
    ("name", "tokens", "spec"),
    [("extents.0", LARGE_TOKENS, SPEC), ("index.mdb", SMALL_TOKENS, SMALL)],
)
def test_a_damaged_chunk_is_named_and_dropped(with_core, tmp_path, name, tokens, spec):
    needle = kv_for(tokens, spec)[0][0][0, 1].tobytes()

    async def work(core):
        (file,) = (file for file in tmp_path.glob(f"*/{name}") if needle in file.read_bytes())
        flip(file, needle)
        (problem,) = (await verify(core)).problems
        assert "in the disk tier is damaged" in problem
        again = await verify(core)
        assert (again.problems, again.total_chunks) == ([], CHUNKS - 1)

    with_core(work)


def test_a_chunk_that_no_drive_has_is_named_and_dropped(with_core):
    async def work(core):
        key = next(iter(core.cache.index)).info.key
        core.tiers.disk.delete([key])
        (problem,) = (await verify(core)).problems
        assert key.hex()[:16] in problem
        assert core.cache.index.stored(key) is None

    with_core(work)


def test_a_suspect_that_reads_back_is_kept_and_a_drive_that_hangs_is_named(with_core, monkeypatch):
    async def work(core):
        def check():
            yield Checked(1, 1, [next(iter(core.cache.index)).info.key, bytes(32)])
            raise TierError("the drive does not answer")

        monkeypatch.setattr(verifying, "_STEP_SECONDS", 0)
        monkeypatch.setattr(core.tiers.disk, "verify", check)
        (problem,) = (await verify(core)).problems
        assert problem == "the disk tier was not read to its end: the drive does not answer"
        assert core.cache.backends[0].state.chunks == CHUNKS

    with_core(work)


def test_it_waits_for_restores_and_ends_when_cancelled(with_core, monkeypatch):
    async def work(core):
        steps, findings = threading.Semaphore(0), Findings()

        def check():
            while True:
                assert steps.acquire(timeout=20)
                yield Checked(1, 1, [])

        monkeypatch.setattr(verifying, "_STEP_SECONDS", 0)
        monkeypatch.setattr(verifying, "_YIELD_SECONDS", 3600)
        monkeypatch.setattr(core.tiers.disk, "verify", check)
        task = asyncio.create_task(verify(core, findings))
        steps.release(3)
        while findings.chunks < 3:
            await asyncio.sleep(0.01)
        monkeypatch.setattr(core.cache.backends[0], "_read_at", time.monotonic() + 3600)
        steps.release(100)
        while findings.chunks < 4:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        assert task.cancel() and findings.chunks == 4
        await asyncio.wait([task])

    with_core(work)


def test_progress_goes_to_standard_error(filled, monkeypatch, capsys):
    admin = Admin(filled[0].address, monkeypatch, capsys)
    monkeypatch.setattr(progress, "_EVERY_SECONDS", 0)
    assert admin.json("verify")["chunks"] == CHUNKS
    assert admin.errors.endswith("Read 2 of 2 histories, and 14 of 14 chunks.\n")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert admin.json("verify")["problems"] == []
    assert "━" in admin.errors and "14/14" in admin.errors and "266 KiB" in admin.errors
