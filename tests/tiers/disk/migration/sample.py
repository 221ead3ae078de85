"""A disk tier that release 0.1.0 filled to its quota, after several turnovers.

To write the archive again, run `python -m tests.tiers.disk.migration.sample` where `kvtier` is
that release.
"""

import functools
import json
import random
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from kvtier.core.chunks import ChunkInfo
from kvtier.tiers.disk import DiskTier
from tests.tiers.contract import KIB, MIB, chunk

ARCHIVE = Path(__file__).with_name("full-0.1.0.tar.xz")
SIZE_BYTES = 16 * MIB
_SIZES = [1, 700, 4080, 4081, 12 * KIB, 64 * KIB, 70_001, 200 * KIB] * 4 + [MIB, MIB + 70_001]


def content(info):
    """Numbers such as KV holds. They repeat, after a prime, so that the archive is small."""
    values = np.random.default_rng(list(info.key)).standard_normal(61, np.float32)
    return np.resize(values.view(np.uint16)[1::2], info.size_bytes).tobytes()[: info.size_bytes]


@functools.cache
def _files():
    with tarfile.open(ARCHIVE) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def unpack(folder):
    """Returns the last use of each chunk."""
    files = _files()
    folder.mkdir(exist_ok=True)
    for name in ("format", "data.mdb"):
        (folder / name).write_bytes(files[name])
    rows = json.loads(files["expected.json"])
    return {ChunkInfo(*map(bytes.fromhex, row[:3]), *row[3:6]): row[6] for row in rows}


def _fill(tier, used, rng, names):
    """Conversations of four chunks. The oldest chunks leave when a new one needs their room."""
    for name in names:
        info = chunk(name, rng.choice(_SIZES), after=[*used][-1] if name % 4 else None)
        while sum(tier.footprint(it.size_bytes) for it in (*used, info)) > tier.capacity_bytes:
            del used[oldest := next(iter(used))]
            tier.delete([oldest.key])
        used[info] = 1000.0 + name
        tier.write([(info, [memoryview(content(info))])], used[info])


def _record(folder):
    used, rng = {}, random.Random(0)
    with closing(DiskTier(folder, SIZE_BYTES, compression="off")) as tier:
        _fill(tier, used, rng, range(400))
    with closing(DiskTier(folder, SIZE_BYTES, compression="on")) as tier:
        _fill(tier, used, rng, range(400, 420))
        for info in rng.sample([*used], 10):
            used[info] += 5000.5
            tier.touch([info.key], used[info])
        room_bytes = tier.capacity_bytes - sum(tier.footprint(it.size_bytes) for it in used)
    with closing(DiskTier(folder, SIZE_BYTES, compression="off")) as tier:
        size_bytes = max(n for n in range(0, room_bytes, 4080) if tier.footprint(n) <= room_bytes)
        used[last := chunk("last", size_bytes)] = 9000.0
        tier.write([(last, [memoryview(content(last))])], used[last])
    rows = [[*(key.hex() for key in info[:3]), *info[3:], at] for info, at in used.items()]
    (folder / "expected.json").write_text(json.dumps(rows))
    with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
        for path in sorted(folder.iterdir()):
            header = tarfile.TarInfo(path.name)
            header.size = path.stat().st_size
            with path.open("rb") as file:
                archive.addfile(header, file)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        _record(Path(scratch))
