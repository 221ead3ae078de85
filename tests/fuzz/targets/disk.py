"""The disk tier's files: LMDB's pages, the rows in them, and the extents' headers."""

import contextlib
import struct
from unittest import mock

import lmdb

from kvtier.tiers.disk.index import recovering
from tests.fuzz.dice import target
from tests.tiers.contract import MIB, chunk, is_lost, write
from tests.tiers.disk.files import PAGE, listed, opened

_SIZE_BYTES = 2 * MIB
_LARGE = [chunk(n, 70_000 if n < 2 else 4000) for n in range(40)]
_SMALL = [chunk(("small", n), 900) for n in range(12)]
_CHUNKS = _LARGE + _SMALL


@contextlib.contextmanager
def _sound_files(folder):
    """With branches and free lists. Gives a function that puts them back."""
    with opened(folder, _SIZE_BYTES) as tier:
        gone = [chunk(-n, 4000) for n in range(1, 9)]
        write(tier, *gone, *_CHUNKS[24:])
        tier.delete([info.key for info in gone])
        write(tier, *_CHUNKS[:24])
        # Damage to the newer of LMDB's two header pages must find nothing to undo.
        tier.touch([_CHUNKS[0].key], 2.0)
    files = {file: file.read_bytes() for file in folder.iterdir()}

    def restore():
        for file, data in files.items():
            file.write_bytes(data)

    with mock.patch.object(recovering.log, "disabled", True):
        yield restore


def _damage_pages(sound, dice):
    """Mostly where headers and nodes lie."""
    data = bytearray(sound)
    starts = range(0, len(sound), PAGE)
    pages = [at for at in starts if struct.unpack_from("<Q", sound, at)[0] == at // PAGE]
    for _ in dice.some(dice.pick(1, 1, 4), 1):
        page = dice.pick(*pages)
        node = struct.unpack_from("<H", sound, page + 16 + 2 * dice.below(8))[0] % PAGE
        near = dice.pick(0, node, node, dice.below(PAGE)) + dice.below(dice.pick(24, 160))
        at, size = page + min(near, PAGE - 8) // 2 * 2, dice.pick(2, 2, 4, 8)
        old = int.from_bytes(data[at : at + size], "little")
        other = dice.pick(*pages) // PAGE
        new = dice.pick(old ^ 1 << dice.below(8 * size), old + 1, other, dice.unsigned(64))
        data[at : at + size] = (new % 256**size).to_bytes(size, "little")
        if dice.one_in(16):
            # A write that went to the wrong place, or an old one that came back.
            data[page + 8 : page + PAGE] = sound[dice.pick(*pages) + 8 :][: PAGE - 8]
    return data[: dice.below(len(data))] if dice.one_in(32) else data


def _use(folder, dice):
    """Each chunk is exact or lost, and the tier goes on working. Gives those that were lost."""
    with opened(folder, _SIZE_BYTES) as tier:
        found = listed(tier)
        lost = [info for info in _CHUNKS if is_lost(tier, info)]
        assert found >= set(_CHUNKS) - set(lost)
        tier.touch([info.key for info in _CHUNKS], 5.0)
        rewritten = {dice.pick(*_CHUNKS), *lost[:2]}
        tier.delete([info.key for info in rewritten])
        write(tier, *rewritten)
        assert not any(is_lost(tier, info) for info in rewritten)
    return lost


@target(40, "none lost", "small chunks lost")
def disk_file(folder):
    def run(dice):
        restore()
        index = folder / "index.mdb"
        index.write_bytes(_damage_pages(index.read_bytes(), dice))
        lost = _use(folder, dice)
        assert set(lost) <= set(_SMALL)
        return "small chunks lost" if lost else "none lost"

    with _sound_files(folder) as restore:
        yield run


@target(15, "none lost", "some lost")
def disk_records(folder):
    """Sound pages that hold a wrong row."""

    def run(dice):
        restore()
        options = {"subdir": False, "lock": False, "max_dbs": 3, "sync": False}
        with lmdb.open(str(folder / "index.mdb"), **options) as env, env.begin(write=True) as txn:
            table = env.open_db(name := dice.pick(b"records", b"small"), txn)
            key, value = dice.pick(*txn.cursor(table))
            txn.put(key, dice.damage(value), db=table)
        lost = _use(folder, dice)
        assert set(lost) <= set(_SMALL) and len(lost) <= (11 if name == b"records" else 1)
        return "some lost" if lost else "none lost"

    with _sound_files(folder) as restore:
        yield run


@target(15, "some lost")
def disk_headers(folder):
    """No index, and a wrong header."""

    def run(dice):
        restore()
        (folder / "index.mdb").unlink()
        data, info = bytearray((folder / "extents.0").read_bytes()), dice.pick(*_LARGE)
        at = data.index(info.key) - 8
        data[at : at + 176] = dice.damage(bytes(data[at : at + 176]))[:176].ljust(176)
        (folder / "extents.0").write_bytes(data)
        lost = set(_use(folder, dice)) - set(_SMALL)
        assert lost <= {info}
        return "some lost" if lost else "none lost"

    with _sound_files(folder) as restore:
        yield run
