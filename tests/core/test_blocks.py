"""Ropes and packed media behave as the flat values that they stand for, at every block's edge."""

import hashlib
import random
import struct
from operator import eq, is_

import numpy as np
import pytest

from kvtier.core import rope
from kvtier.core.errors import InvalidArgument
from kvtier.core.media import BLOCK_ITEMS, PackedMedia, check_media
from kvtier.core.prompt import Prompt
from kvtier.core.rope import Rope
from kvtier.memory.media import pack_media, repack_media

COUNTS = [0, 1, BLOCK_ITEMS - 1, BLOCK_ITEMS, BLOCK_ITEMS + 1, 2 * BLOCK_ITEMS, 150]


def some_media(rng, count, at=0):
    items = []
    for _ in range(count):
        start = at + rng.choice([0, 0, 3])
        at = start + rng.choice([1, 2, 40])
        items.append((start, at, rng.randbytes(rng.choice([1, 32, 128]))))
    return items


def test_a_rope_is_cut_compared_and_spliced_as_bytes_are(monkeypatch):
    monkeypatch.setattr(rope, "BLOCK_BYTES", 8)
    rng = random.Random(0)
    for _ in range(2000):
        flat, more = (bytes(rng.choices([0] * 30 + [1], k=rng.randrange(35))) for _ in "ab")
        ours, kept = Rope.of(flat), rng.randint(0, len(flat))
        start, end = rng.randrange(40), rng.randrange(40)
        assert ours.cut(start, end) == flat[start:end]
        theirs = Rope((*ours.blocks[: kept // 8], *ours.splice(kept, more)))
        assert theirs == Rope.of(flat[:kept] + more)
        same = [*map(eq, flat, flat[:kept] + more), False].index(False)
        assert ours.common(theirs) == theirs.common(ours) == same
        assert all(ours.blocks[at] is theirs.blocks[at] for at in range(same // 8))


@pytest.mark.parametrize("kept", COUNTS)
@pytest.mark.parametrize("added", COUNTS)
def test_media_are_spliced_and_compared_as_lists_are(kept, added):
    rng = random.Random(kept)
    old, more = some_media(rng, 150), some_media(rng, added, at=10_000)
    ours = PackedMedia.of(old)
    theirs = ours.spliced(kept, pack_media(more, 20_000))
    assert theirs == PackedMedia.of(old[:kept] + more)
    assert (list(theirs), len(theirs)) == (old[:kept] + more, kept + added)
    assert list(theirs.items_from(kept)) == more
    assert ours.common(theirs) == theirs.common(ours) == kept


@pytest.mark.parametrize("chunk_tokens", [1, 7, 256, 1000])
def test_a_key_hashes_the_ids_and_the_media_that_reach_into_its_chunk(monkeypatch, chunk_tokens):
    monkeypatch.setattr(rope, "BLOCK_BYTES", 4096)
    rng = random.Random(0)
    ids, media = rng.randbytes(4 * 3000), some_media(rng, 150, at=300)
    prompt, expected, keys = Prompt(ids, media), [b"root"], []
    for start in range(0, 3001 - chunk_tokens, chunk_tokens):
        end = start + chunk_tokens
        data = expected[-1] + struct.pack("<I", chunk_tokens) + ids[4 * start : 4 * end]
        for first, last, name in media:
            if first < end and last > start:
                data += struct.pack("<III", first, last, len(name)) + name
        expected.append(hashlib.sha256(data).digest())
        assert prompt.key(expected[-2], start, end) == expected[-1]
    for end in (0, 999, 1000, 2345, 3000):
        prompt.extend_keys(keys, b"root", chunk_tokens, end)
    assert keys == expected[1:]


@pytest.mark.parametrize(
    "item",
    [
        *[(5, 9, "cat"), [5, 9, b"cat"], (5, 9, "猫"), (np.int64(5), 9, b"c"), (0, 1, b"c")],
        *[(5, 10, b"c" * 128), (5, 10, b"c" * 129), (5, 11, b"c"), (5, 5, b"c"), (3, 9, b"c")],
        *[(-1, 1, b"c"), (5, 2**32 + 9, b"c"), (5, 2**80, b"c"), (5.0, 9, b"c"), (0, True, b"c")],
        *[(5, 9, b""), (5, 9, None), (5, 9, "\ud800"), (5, 9), (5, 9, b"c", 0), "abc", None],
    ],
    ids=ascii,
)
def test_the_native_packer_takes_and_refuses_what_the_check_does(item):
    def outcome(pack):
        try:
            return list(pack([(2, 4, b"dog"), item], 10))
        except InvalidArgument as error:
            return str(error)

    assert outcome(pack_media) == outcome(check_media)


@pytest.mark.parametrize("kind", [tuple, list])
def test_a_list_that_is_given_again_is_read_from_where_it_changed(kind):
    def outcome(pack, *more):
        try:
            return pack(items, tokens, *more)
        except InvalidArgument as error:
            return str(error)

    rng = random.Random(0)
    first = some_media(rng, 5 * BLOCK_ITEMS + 9)
    for _ in range(200):
        items, tokens = list(map(kind, first)), 10**5
        earlier, at = repack_media(items, tokens, PackedMedia()), rng.randrange(len(items))
        change = rng.choice(["append", "cut", "replace", "overlap", "fewer tokens"])
        if change == "append":
            items += some_media(rng, at, at=50_000)
        elif change == "cut":
            del items[at - at % rng.choice([1, BLOCK_ITEMS]) :]
        elif change == "replace" and kind is list:
            items[at][2] = b"other"
        elif change == "replace":
            items[at] = (*items[at][:2], b"other")
        elif change == "overlap":
            items.insert(at - at % BLOCK_ITEMS, first[0])
        else:
            tokens = first[at][1]
        found = outcome(repack_media, earlier)
        assert found == outcome(check_media)
        if change == "append" and kind is tuple:
            assert all(map(is_, found.blocks[:4], earlier.blocks))
