import gc

import pytest

from kvtier.core.chunks import ChunkInfo
from kvtier.policy.index import RUN_CHUNKS, Chunk, PrefixIndex, ancestry, keys_of, runs_of


def keys(count):
    return [at.to_bytes(32, "little") for at in range(1, count + 1)]


def chain_in(index, count):
    return index.insert_chain(keys(count), ChunkInfo(keys(1)[0], b"ns", b"ns", 0, 4, 64), 1.0)


def test_a_chain_is_entered_once_and_each_chunk_follows_its_parent():
    index = PrefixIndex()
    head, chain = chain_in(index, 3), chain_in(index, 5)
    assert chain[:3] == head and len(index) == 5 and keys_of(chain) == keys(5)
    assert chain[4].info == ChunkInfo(keys(5)[4], keys(5)[3], b"ns", 16, 4, 64)
    assert hash(chain[4].info) == hash(tuple(chain[4].info))
    assert [chunk.children for chunk in chain] == [1, 1, 1, 1, 0]
    assert ancestry(chain[-1]) == chain


def test_a_chain_joins_what_was_left_beyond_a_gap():
    index = PrefixIndex()
    beyond = index.insert_past_gap(ChunkInfo(keys(4)[3], keys(4)[2], b"ns", 12, 4, 64), 1.0)
    assert beyond.parent.is_gap
    assert chain_in(index, 4) == ancestry(beyond)


def test_a_run_ends_at_another_tier_at_a_hole_and_at_its_limit():
    chain = chain_in(PrefixIndex(), RUN_CHUNKS + 10)
    chain[2].tiers = 1
    del chain[5]
    assert list(map(len, runs_of(chain))) == [2, 1, 2, RUN_CHUNKS, 4]


def test_a_chain_deeper_than_the_stack_is_freed_without_the_collector():
    info, freed = ChunkInfo(b"", b"", b"", 0, 1, 1), []
    last = Chunk(info, None, 0.0)
    last.state = type("State", (), {"__del__": lambda _: freed.append(True)})()
    for _ in range(500_000):
        last = Chunk(info, last, 0.0)
    assert not gc.is_tracked(last) and not gc.is_tracked(info)
    del last
    assert freed


@pytest.mark.parametrize("wrong", [None, Chunk((), None, 0.0)], ids=["none", "no info"])
def test_the_native_loops_take_only_whole_chunks(wrong):
    for loop in (keys_of, runs_of):
        with pytest.raises(TypeError):
            loop([wrong])
