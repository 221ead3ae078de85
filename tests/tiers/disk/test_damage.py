"""Damage and crashes cost chunks, and never give a wrong byte."""

import os
import random
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from kvtier.tiers.base import ChunkLost
from tests.tiers.contract import KIB, MIB, chunk, content, is_exact, is_lost, read, write
from tests.tiers.disk.files import (
    PAGE,
    conversation,
    files_bytes,
    flip,
    flip_everywhere,
    listed,
    opened,
    stored_keys,
)

LARGE = conversation("large", [3 * MIB, 4 * KIB, 70_001, MIB - 1, 8 * KIB - 1])
INDEX_DAMAGE = {
    "missing": lambda file: file.unlink(),
    "emptied": lambda file: os.truncate(file, 0),
    "cut after the headers": lambda file: os.truncate(file, 2 * PAGE),
    "overwritten": lambda file: file.write_bytes(os.urandom(MIB)),
    "a record flipped": lambda file: flip_everywhere(file, LARGE[2].key),
}


@pytest.mark.parametrize("is_running", [False, True], ids=["stopped", "running"])
@pytest.mark.parametrize("damage", INDEX_DAMAGE)
def test_a_damaged_index_is_mended_from_the_headers(tmp_path, caplog, damage, is_running):
    gone, later = chunk("gone", MIB), chunk("later", MIB)
    with opened(tmp_path) as tier:
        write(tier, LARGE[0], gone, *LARGE[1:])
        tier.delete([gone.key])
        if is_running:
            INDEX_DAMAGE[damage](tmp_path / "index.mdb")
        write(tier, later)
        assert all(is_exact(tier, info) for info in LARGE)
    if not is_running:
        INDEX_DAMAGE[damage](tmp_path / "index.mdb")
    with opened(tmp_path) as tier:
        assert listed(tier) == {*LARGE, later}
        assert all(is_exact(tier, info) for info in [*LARGE, later])
    assert caplog.text.count("mending it") == 1
    assert len(stored_keys(tmp_path)) == len(LARGE) + 1
    assert files_bytes(tmp_path) <= 16 * MIB


@pytest.mark.parametrize(
    "offset", [2, 16, 24, 39, 47], ids=["name", "branch", "leaf", "rows", "root"]
)
def test_a_flip_in_what_lmdb_knows_of_a_table_loses_nothing(tmp_path, offset):
    infos = [chunk(n, 64 * KIB) for n in range(6)]
    with opened(tmp_path, 2 * MIB) as tier:
        for info in infos:
            write(tier, info)
    for name in re.finditer(b"records", (tmp_path / "index.mdb").read_bytes()):
        flip(tmp_path / "index.mdb", name.start() + offset, 4)
    with opened(tmp_path, 2 * MIB) as tier:
        write(tier, later := chunk("later", 64 * KIB))
        assert listed(tier) == {*infos, later}


def test_a_chunk_in_many_extents_is_mended_too(tmp_path):
    infos = [chunk(n, 60 * KIB) for n in range(100)]
    with opened(tmp_path, 8 * MIB) as tier:
        write(tier, *infos)
        tier.delete([info.key for info in infos[::2]])
        write(tier, large := chunk("large", 3 * MIB))
    (tmp_path / "index.mdb").unlink()
    with opened(tmp_path, 8 * MIB) as tier:
        assert listed(tier) == {large, *infos[1::2]}
        assert is_exact(tier, large)


def test_a_payload_that_looks_like_a_header_is_not_taken_for_one(tmp_path):
    """The payload is another drive's file, and comes to lie at the same blocks."""
    first, second = chunk("first", 4 * KIB), chunk("second", 8 * KIB)
    with opened(tmp_path / "other") as tier:
        write(tier, first, second)
    payload = (tmp_path / "other/extents.0").read_bytes()[PAGE : 8 * PAGE]
    with opened(tmp_path / "ours") as tier:
        tier.write([(info := chunk("outer", len(payload)), [memoryview(payload)])], 1.0)
        tier.delete([info.key])
    (tmp_path / "ours/index.mdb").unlink()
    with opened(tmp_path / "ours") as tier:
        assert listed(tier) == set()


@pytest.mark.parametrize("name", ["format", "id"])
@pytest.mark.parametrize("damage", [os.unlink, lambda file: flip(file, 12, 0x42)])
def test_damage_to_a_small_file_loses_nothing(tmp_path, name, damage):
    with opened(tmp_path) as tier:
        write(tier, *LARGE)
    damage(tmp_path / name)
    with opened(tmp_path) as tier:
        assert all(is_exact(tier, info) for info in LARGE)


@pytest.mark.parametrize("is_running", [False, True], ids=["stopped", "running"])
def test_a_cut_extent_file_loses_what_was_cut_off(tmp_path, is_running):
    infos = [chunk(n, MIB) for n in range(4)]

    def check(tier):
        assert [is_lost(tier, info) for info in infos] == [False, False, True, True]
        write(tier, *infos[2:])
        assert all(is_exact(tier, info) for info in infos)

    with opened(tmp_path) as tier:
        write(tier, *infos)
        os.truncate(tmp_path / "extents.0", 3 * MIB + 5)
        if is_running:
            check(tier)
    if not is_running:
        with opened(tmp_path) as tier:
            check(tier)


@pytest.mark.parametrize(
    ("size_bytes", "file", "offset"),
    [
        (MIB + 100, "extents.0", 9000),
        (MIB + 100, "extents.0", MIB + 60),
        (5 * MIB + 100, "extents.0", 5 * MIB - 40),
        (900, "index.mdb", 5),
    ],
    ids=["body", "tail", "large", "small"],
)
def test_a_flipped_byte_loses_one_chunk_which_can_be_rewritten(tmp_path, size_bytes, file, offset):
    good, bad = chunk("good", size_bytes), chunk("bad", size_bytes)
    with opened(tmp_path) as tier:
        write(tier, good, bad)
        flip_everywhere(tmp_path / file, content(bad)[offset : offset + 32])
        steps = list(tier.verify())
        assert sum(step.chunks for step in steps) == 2
        assert sum(step.size_bytes for step in steps) == 2 * size_bytes
        assert [key for step in steps for key in step.damaged] == [bad.key]
        assert is_lost(tier, bad)
        write(tier, bad)
        assert is_exact(tier, good) and is_exact(tier, bad)
    assert stored_keys(tmp_path) == {good.key, bad.key}


@pytest.mark.parametrize("cuts", [(MIB, 8 * MIB, 9 * MIB), (4099,)], ids=["aligned", "staged"])
def test_each_part_of_a_chunk_that_takes_several_calls_is_checked(tmp_path, cuts):
    info = chunk("snapshot", 17 * MIB + 100)
    with opened(tmp_path, 24 * MIB) as tier:
        for offset in (0, 8 * MIB - 4 * KIB, 17 * MIB - 32, 17 * MIB + 60):
            write(tier, info)
            assert read(tier, info, cuts) == content(info)
            flip_everywhere(tmp_path / "extents.0", content(info)[offset : offset + 32])
            with pytest.raises(ChunkLost):
                read(tier, info, cuts)
            tier.delete([info.key])


def test_a_ruined_page_of_the_index_loses_only_the_small_chunks_on_it(tmp_path):
    infos = [chunk(n, 900) for n in range(200)]
    with opened(tmp_path, 64 * MIB) as tier:
        write(tier, *infos)
    data = bytearray((tmp_path / "index.mdb").read_bytes())
    page = data.index(infos[100].key) // PAGE * PAGE
    touched = {info for info in infos if info.key in data[page : page + PAGE]}
    data[page : page + PAGE] = b"\xff" * PAGE
    (tmp_path / "index.mdb").write_bytes(data)
    with opened(tmp_path, 64 * MIB) as tier:
        assert {info for info in infos if is_lost(tier, info)} == touched


def test_the_death_of_the_index_process_loses_nothing(tmp_path):
    small, others = chunk("small", 900), set(psutil.Process().children())
    with opened(tmp_path) as tier:
        write(tier, small, *LARGE)
        (process,) = set(psutil.Process().children()) - others
        process.send_signal(signal.SIGBUS)
        assert all(is_exact(tier, info) for info in [small, *LARGE])
        tier.delete([LARGE[0].key])
    assert stored_keys(tmp_path) == {info.key for info in [small, *LARGE[1:]]}


def test_erased_bytes_are_in_no_file(tmp_path):
    with opened(tmp_path) as tier:
        write(tier, *LARGE)
        tier.delete(keys := [info.key for info in LARGE[::2]], erased=keys)
        data = (tmp_path / "extents.0").read_bytes()
        for part in (slice(32), slice(-32, None)):
            assert [info for info in LARGE if content(info)[part] in data] == LARGE[1::2]
        assert all(is_exact(tier, info) for info in LARGE[1::2])


WRITER = """
import itertools, sys
from pathlib import Path
from kvtier.tiers.disk import DiskTier
from tests.tiers.contract import chunk, write

tier = DiskTier([Path(sys.argv[1])], int(sys.argv[2]))
old, kept = [info.key for info, _ in tier.scan()], []
for n in itertools.count():
    new = [chunk((sys.argv[3], n, size), size) for size in (2048, 200_000, 17 * 2**20)]
    tier.delete(old)
    print(flush=True)
    write(tier, *new)
    # The smallest outlasts the next round, so that every kill has a chunk that must survive it.
    old, kept = [*kept, *(info.key for info in new[1:])], [new[0].key]
"""


def test_sigkill_leaves_chunks_whole_or_absent_and_no_orphans(tmp_path, pytestconfig, caplog):
    dice = random.Random(1)
    for turn in range(12):
        size_bytes = (64 if turn < 6 else 28) * MIB
        command = [sys.executable, "-c", WRITER, tmp_path, str(size_bytes), str(turn)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=pytestconfig.rootpath) as writer:
            writer.stdout.readline()
            began = time.monotonic()
            writer.stdout.readline()
            time.sleep(dice.random() * (time.monotonic() - began))
            writer.kill()
        assert writer.returncode == -signal.SIGKILL
        with opened(tmp_path, size_bytes) as tier:
            found = [info for info, _ in tier.scan()]
            assert found and all(is_exact(tier, info) for info in found)
        assert stored_keys(tmp_path) == {info.key for info in found}
        assert files_bytes(tmp_path) <= size_bytes
    assert "damaged" not in caplog.text
