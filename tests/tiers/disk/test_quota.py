"""The files stay within the quota, however it is churned, filled or lowered."""

import os
import random
import resource
from contextlib import contextmanager
from itertools import compress
from types import SimpleNamespace

import pytest

from kvtier.tiers.base import TierFull
from kvtier.tiers.disk.extents import files
from kvtier.tiers.disk.index import MIN_INDEX_BYTES
from tests.tiers.contract import KIB, MIB, chunk, is_exact, write
from tests.tiers.disk.files import files_bytes, listed, opened, stored_keys


@pytest.mark.parametrize(
    ("size_bytes", "sizes"),
    [
        (2 * MIB, [100, 2 * KIB, 70 * KIB, 600 * KIB]),
        (8 * MIB, [2 * KIB, 2 * KIB, 30 * KIB, 200 * KIB, MIB, 3 * MIB + 7]),
        (48 * MIB, [2 * KIB] * 8 + [100 * KIB] * 3 + [MIB, 5 * MIB + 1, 32 * MIB]),
    ],
)
def test_churn_stays_within_the_quota_and_is_never_refused(tmp_path, size_bytes, sizes):
    dice, live, used, written = random.Random(1), [], 0, 0
    with opened(tmp_path, size_bytes) as tier:
        while written < 20 * size_bytes:
            size = dice.choice(sizes)
            batch = [chunk((written, n), size) for n in range(min(32, 128 * KIB // size) or 1)]
            used += len(batch) * tier.footprint(size)
            evicted = []
            while used > tier.capacity_bytes:
                evicted.append(live.pop(dice.randrange(len(live))))
                used -= tier.footprint(evicted[-1].size_bytes)
            tier.delete([info.key for info in evicted])
            write(tier, *batch)
            live += batch
            written += len(batch) * size
            assert files_bytes(tmp_path) <= size_bytes
        assert all(is_exact(tier, info) for info in live)
    assert stored_keys(tmp_path) == {info.key for info in live}


def fill(tier, size_bytes, name):
    infos = []
    with pytest.raises(TierFull):
        while True:
            count = min(128, 400 * KIB // size_bytes)
            batch = [chunk((name, len(infos) + n), size_bytes) for n in range(count)]
            infos += batch
            write(tier, *batch)
    return list(compress(infos, tier.holds([info.key for info in infos])))


@contextmanager
def file_size_limit(size_bytes):
    """The kernel then refuses to grow a file, much as on a full file system."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("size_bytes", [4 * MIB, 400 * MIB], ids=["quota", "file system"])
def test_a_full_tier_refuses_writes_and_still_deletes(tmp_path, size_bytes):
    with opened(tmp_path, size_bytes) as tier, file_size_limit(4 * MIB):
        live = []
        for turn, size in enumerate([2 * KIB, 90 * KIB, 100, 20 * KIB, 2 * KIB]):
            live += fill(tier, size, turn)
            tier.touch([info.key for info in live], 2.0 + turn)
            tier.delete([info.key for info in live[::2]])
            live = live[1::2]
        assert len(live) > 20
        assert all(is_exact(tier, info) for info in live[:: len(live) // 20])
        assert not any(step.damaged for step in tier.verify())
    assert stored_keys(tmp_path) == {info.key for info in live}


def test_a_refused_chunk_leaves_nothing(tmp_path):
    with opened(tmp_path, 24 * MIB) as tier, pytest.raises(TierFull):
        write(tier, chunk("a", 32 * MIB))
    assert stored_keys(tmp_path) == set()


def test_a_smaller_quota_keeps_recent_chunks_and_heads(tmp_path):
    chain = [chunk(0, MIB)]
    for n in range(1, 10):
        chain.append(chunk(n, MIB, after=chain[-1]))
    with opened(tmp_path, 32 * MIB) as tier:
        write(tier, *chain, used_at=1.0)
        write(tier, *(chunk(("other", n), MIB) for n in range(10)), used_at=2.0)
        tier.touch([chain[-1].key], 3.0)
    with opened(tmp_path, 8 * MIB) as tier:
        kept = {info for info, _ in tier.scan()}
        assert kept == set(chain[: tier.capacity_bytes // tier.footprint(MIB)])
        assert all(is_exact(tier, info) for info in kept)
    assert files_bytes(tmp_path) <= 8 * MIB


def test_a_smaller_quota_gives_back_unused_room(tmp_path):
    info = chunk("a", MIB)
    with opened(tmp_path, 64 * MIB) as tier:
        write(tier, info)
    with opened(tmp_path, 4 * MIB) as tier:
        assert is_exact(tier, info)
    assert files_bytes(tmp_path) <= 4 * MIB


def test_a_smaller_quota_shrinks_an_index_of_small_chunks(tmp_path):
    old, recent = ([chunk((name, n), 2 * KIB) for n in range(300)] for name in "ab")
    with opened(tmp_path, 128 * MIB) as tier:
        write(tier, *old, used_at=1.0)
        write(tier, *recent, used_at=2.0)
    with opened(tmp_path, 2 * MIB) as tier:
        assert all(is_exact(tier, info) for info in recent)
        assert len(listed(tier)) == tier.capacity_bytes // tier.footprint(2 * KIB)
    assert files_bytes(tmp_path) <= 2 * MIB


def test_a_large_chunk_fits_into_the_smallest_holes(tmp_path):
    with opened(tmp_path, 10 * MIB) as tier:
        small = [chunk(n, 5 * KIB) for n in range(tier.capacity_bytes // tier.footprint(5 * KIB))]
        write(tier, *small)
        tier.delete([info.key for info in small[::2]])
        large = chunk("large", len(small[::2]) * tier.footprint(5 * KIB) - 5000)
        write(tier, large)
    with opened(tmp_path, 10 * MIB) as tier:
        assert all(is_exact(tier, info) for info in [large, *small[1::50]])
        assert not any(step.damaged for step in tier.verify())


def test_scattered_survivors_do_not_fill_the_index(tmp_path):
    with opened(tmp_path, 8 * MIB) as tier:
        room = tier.capacity_bytes // tier.footprint(2 * KIB)
        for turn in range(4):
            batch = [chunk((turn, n), 2 * KIB) for n in range(room)]
            tier.write([(info, [memoryview(bytes(2 * KIB))]) for info in batch], 1.0)
            tier.delete([info.key for at, info in enumerate(batch) if at % 11])
            room -= len(batch[::11])
        assert tier.status()[0].state == "ok"


def test_a_chunk_may_span_extent_files(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "FILE_BLOCKS", 100)
    infos = [chunk(n, 300 * KIB * n + 5000) for n in range(5)]
    with opened(tmp_path, 8 * MIB) as tier:
        write(tier, *infos)
    assert max(file.stat().st_size for file in tmp_path.glob("extents.*")) == 400 * KIB
    (tmp_path / "index.mdb").unlink()
    with opened(tmp_path, 4 * MIB) as tier:
        assert all(is_exact(tier, info) for info in infos)
    assert files_bytes(tmp_path) <= 4 * MIB


@pytest.mark.parametrize(("free_mib", "most_mib"), [(12, 6), (40, 30)])
def test_the_tier_leaves_histories_room_on_a_small_file_system(
    tmp_path, monkeypatch, free_mib, most_mib
):
    def fstatvfs(fd):
        free_bytes = free_mib * MIB - files_bytes(tmp_path)
        return SimpleNamespace(f_frsize=1, f_blocks=100 * MIB, f_bavail=free_bytes)

    monkeypatch.setattr(os, "fstatvfs", fstatvfs)
    with opened(tmp_path, 400 * MIB) as tier:
        assert all(is_exact(tier, info) for info in fill(tier, 90 * KIB, 0))
    assert (most_mib - 2) * MIB < files_bytes(tmp_path) <= most_mib * MIB + MIN_INDEX_BYTES
