import random

import pytest

from kvtier.memory.pages import PAGE_BYTES, PageAllocator, PageTable, whole_pages
from kvtier.wire.v1.cache_pb2 import Slot, Window

PARTS = [(0, 120 * PAGE_BYTES), (1, 80 * PAGE_BYTES)]


def pages_of(hold):
    assert all(start % PAGE_BYTES == 0 for start, _ in hold.runs)
    return [
        offset // PAGE_BYTES
        for start, size_bytes in hold.runs
        for offset in range(start, start + size_bytes, PAGE_BYTES)
    ]


def test_only_whole_pages_count():
    assert PageAllocator(PAGE_BYTES - 1).allocate(1) is None
    allocator = PageAllocator(3 * PAGE_BYTES - 1)
    assert allocator.allocate(2 * PAGE_BYTES + 1) is None
    assert allocator.allocate(PAGE_BYTES + 1).runs == [(0, PAGE_BYTES + 1)]
    assert allocator.free_bytes == 0


def test_the_best_fit_is_taken_and_scattered_pages_serve_when_none_fits():
    allocator = PageAllocator(8 * PAGE_BYTES)
    holds = [allocator.allocate(pages * PAGE_BYTES) for pages in (3, 1, 2, 1, 1)]
    for hold in holds[::2]:
        hold.release()
    with allocator.allocate(2 * PAGE_BYTES) as fitting:
        assert pages_of(fitting) == [4, 5]
    assert sorted(pages_of(allocator.allocate(6 * PAGE_BYTES - 5))) == [0, 1, 2, 4, 5, 7]


def test_pages_are_free_once_every_hold_is_released():
    seen = []
    allocator = PageAllocator(PAGE_BYTES, lambda: seen.append(allocator.free_bytes))
    first = allocator.allocate(1)
    second = first.share()
    assert second.runs == first.runs
    first.release()
    first.release()
    assert allocator.allocate(1) is None
    second.release()
    assert seen == [0, PAGE_BYTES]
    with pytest.raises(RuntimeError):
        second.share()


@pytest.mark.parametrize("seed", range(3))
def test_random_use_never_gives_a_page_twice_nor_refuses_what_fits(seed):
    rng, allocator = random.Random(seed), PageAllocator(200 * PAGE_BYTES, None, PARTS)
    free, holds = set(range(200)), []
    for _ in range(3000):
        if holds and rng.random() < 0.45:
            with holds.pop(rng.randrange(len(holds))) as hold:
                free.update(pages_of(hold))
            continue
        size_bytes = rng.randint(1, rng.choice([1, 4, 40]) * PAGE_BYTES)
        count, nodes = rng.choice([1, 1, 7]), rng.choices([0, 1, 5], k=rng.randrange(4))
        hold = allocator.allocate(size_bytes, nodes, count)
        fitting = min(count, len(free) * PAGE_BYTES // whole_pages(size_bytes))
        assert (hold.chunks if hold else 0) == fitting
        if hold is not None:
            assert sum(size for _, size in hold.runs) == size_bytes * fitting
            for page in pages_of(hold):
                free.remove(page)
            holds.append(hold)
        assert allocator.free_bytes == len(free) * PAGE_BYTES
    for hold in holds:
        hold.release()
    assert allocator.allocate(200 * PAGE_BYTES, [0]).runs == [(0, 200 * PAGE_BYTES)]


def test_each_stripe_lies_on_its_node_until_that_is_full():
    allocator = PageAllocator(200 * PAGE_BYTES, None, PARTS)
    assert pages_of(allocator.allocate(4 * PAGE_BYTES, [1, 1, 1, 0])) == [120, 121, 122, 0]
    assert pages_of(allocator.allocate(PAGE_BYTES, [1], 78)) == [*range(123, 200), 1]
    assert allocator.free_bytes_by_node == {0: 118 * PAGE_BYTES, 1: 0}


def test_a_table_keeps_pages_until_their_key_is_deleted_and_their_last_pin_released():
    allocator, keys = PageAllocator(4 * PAGE_BYTES), [bytes([at]) * 32 for at in range(4)]
    table = PageTable(allocator)
    with allocator.allocate(PAGE_BYTES, (), 3) as pages:
        with pytest.raises(ValueError):
            table.put(keys, pages)
        table.put(keys[:3], pages)
    assert table.pin(keys[3:]) is None and table.count_idle(keys[:3]) == len(table) == 3
    with table.pin(keys[1:]) as pinned:
        middle = pinned.select([0])
    assert pages_of(middle) == [1] and table.count_idle(keys[:3]) == 1
    table.delete(keys)
    assert allocator.free_bytes == 3 * PAGE_BYTES
    middle.release()
    assert allocator.free_bytes == 4 * PAGE_BYTES


def test_encoded_slots_are_those_of_the_protocol():
    allocator, size_bytes = PageAllocator(2**41), 2**33 + 5
    pages = allocator.allocate(size_bytes, (), 2)
    second = whole_pages(size_bytes)
    alike = {"tokens": 256, "tier": "gpu", "on_gpu": True}
    assert Window.FromString(pages.encode_slots(0, 256, 16, 400, "gpu", True)).slots == [
        Slot(start=0, first=16, end=256, runs=[0, size_bytes], **alike),
        Slot(start=256, first=256, end=400, runs=[second, size_bytes], **alike),
    ]
