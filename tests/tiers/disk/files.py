"""Opens a disk tier, and looks at its files from outside."""

from contextlib import closing

import lmdb
import lmdb.verify
import numpy as np

from kvtier.tiers.disk import DiskTier
from kvtier.tiers.disk.record import RECORD
from tests.tiers.contract import KIB, MIB, chunk

PAGE = 4 * KIB


def opened(paths, size_bytes=16 * MIB, **options):
    """One folder, or a list of them."""
    return closing(DiskTier(paths if isinstance(paths, list) else [paths], size_bytes, **options))


def conversation(name, sizes):
    infos = []
    for number, size_bytes in enumerate(sizes):
        infos.append(chunk((name, number), size_bytes, after=infos[-1] if infos else None))
    return infos


def listed(tier):
    return {info for info, _ in tier.scan()}


def files_bytes(path):
    stats = [file.stat() for file in path.iterdir()]
    return sum(max(stat.st_size, stat.st_blocks * 512) for stat in stats)


def stored_keys(path):
    """The keys with a record, as LMDB itself reads the file. Its own verifier must pass."""
    file = str(path / "index.mdb")
    assert not lmdb.verify.verify(file)
    options = {"subdir": False, "readonly": True, "lock": False, "max_dbs": 3}
    with lmdb.open(file, **options) as env, env.begin() as txn:
        records, extents, small = (
            dict(txn.cursor(env.open_db(name, txn))) for name in (b"records", b"extents", b"small")
        )
    found = np.frombuffer(b"".join(records.values()), RECORD)
    assert set(found["serial"].tolist()) >= set(map(int.from_bytes, extents | small))
    return set(found["key"].tolist())


def flip(file, offset, mask=0x10):
    with file.open("r+b") as data:
        data.seek(offset)
        byte = data.read(1)[0]
        data.seek(offset)
        data.write(bytes([byte ^ mask]))


def flip_everywhere(file, pattern):
    data, at = file.read_bytes(), -1
    assert pattern in data
    while (at := data.find(pattern, at + 1)) >= 0:
        flip(file, at)
