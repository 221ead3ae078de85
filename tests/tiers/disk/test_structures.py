"""The allocator, the table and the checksum, each against a plain model."""

import random

import numpy as np
import xxhash

from kvtier import _disk
from kvtier.tiers.disk.extents.allocator import Allocator
from kvtier.tiers.disk.record import LOCATION, RECORD, Extent
from tests.tiers.contract import chunk, content, split
from tests.tiers.disk.files import opened


def test_the_allocator_gives_out_each_block_once_and_from_the_front_of_free_space():
    dice, allocator = random.Random(0), Allocator([Extent(0, 500)])
    free, live = set(range(500)), []
    for _ in range(1000):
        counts = [dice.choice([1, 2, 7, 60]) for _ in range(dice.randint(1, 4))]
        while sum(counts) > len(free):
            for first, blocks in live.pop(dice.randrange(len(live))):
                allocator.free(first, blocks)
                free |= set(range(first, first + blocks))
        for count, extents in zip(counts, allocator.allocate(counts), strict=True):
            assert sum(extent.blocks for extent in extents) == count
            for first, blocks in extents:
                assert first - 1 not in free and free >= set(range(first, first + blocks))
                free -= set(range(first, first + blocks))
            live.append(extents)
        assert allocator.free_blocks == len(free)
    for extent in (extent for extents in live for extent in extents):
        allocator.free(*extent)
    assert allocator.longest_blocks == 500


def test_the_table_acts_as_a_dict():
    dice, table, model = random.Random(0), _disk.LocationTable(), {}
    keys = [dice.randbytes(32) for _ in range(300)]
    for serial in range(1, 5000):
        key = dice.choice(keys[: serial // 10 + 1])
        if dice.random() < 0.6:
            record = np.zeros(1, RECORD)
            record["key"], record["serial"], model[key] = key, serial, serial
            table.put(record)
        else:
            assert np.frombuffer(table.pop(key), LOCATION)["serial"] == model.pop(key, 0)
    found = np.frombuffer(table.find(b"".join(keys)), LOCATION)["serial"]
    assert found.tolist() == [model.get(key, 0) for key in keys]
    assert dict(np.frombuffer(table.rows(0, 999), LOCATION)[["key", "serial"]].tolist()) == model


def test_the_checksum_is_xxh64_of_key_and_bytes(tmp_path):
    infos = [chunk(n, 8150 + n) for n in range(70)]
    with opened(tmp_path) as tier:
        tier.write([(one, split(memoryview(content(one)), [3, 4099])) for one in infos], 1.0)
    data = (tmp_path / "extents.0").read_bytes()
    for info in infos:
        (header,) = np.frombuffer(data, RECORD, 1, data.index(info.key) - 8)
        assert header["checksum"] == xxhash.xxh64_intdigest(info.key + content(info))
