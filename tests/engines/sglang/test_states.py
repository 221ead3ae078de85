"""Pages of recurrent state: each stands alone, and is worth the whole prefix that it saves."""

from itertools import count

import pytest
import torch

from kvtier.client.connectors import pages
from tests.engines.sglang.engine import PAGE, StatePool, page_hashes
from tests.s3.conftest import bucket, endpoint, node  # noqa: F401
from tests.support.daemon import wait_until

KEYS = page_hashes(0, 90)


@pytest.fixture
def hybrid(start):
    return lambda state=None, **options: start(
        side_pools={"mamba": state or StatePool()}, **options
    )


@pytest.mark.parametrize("way", ["unix", "tcp"])
def test_an_edit_falls_back_to_the_state_before_it(hybrid, daemon, monkeypatch, way):
    monkeypatch.setattr(pages, "_CALL_KEYS", 5)
    engine = hybrid(address=getattr(daemon, way))
    for end in (1, 4, 5, 12):
        engine.store_turn(KEYS, end)
    edits = [[*KEYS[:kept], *page_hashes("edit", 3)] for kept in (0, 3, 4, 11, 12)]
    assert [engine.resume(keys) for keys in edits] == [0, 1, 4, 5, 12]
    assert engine.load_part("mamba", KEYS, 3, 6) == 2


def test_states_of_equal_width_and_another_dtype_miss(hybrid):
    hybrid().store_turn(KEYS, 2)
    other = StatePool()
    other.get_hybrid_pool_buffer = lambda: [other.buffer[0].view(torch.bfloat16), other.buffer[1]]
    assert [hybrid(other).resume(KEYS[:2]), hybrid().resume(KEYS[:2])] == [0, 2]


@pytest.mark.parametrize(
    ("policy", "ends", "left"),
    [("lru", [1, 2], [2]), ("learned", [1, 2], [2]), ("learned", [80, 2], [80])],
)
def test_no_state_holds_another_and_a_long_prefix_stays(hybrid, make_daemon, policy, ends, left):
    daemon = make_daemon(host_memory="1MiB", disk_size=0, policy=policy).start()
    engine = hybrid(StatePool(pages=2, row=8192), address=daemon.address)
    for end in ends:
        engine.store_part("mamba", KEYS, end - 1, end)
    others = count(1)
    while not daemon.counter("evicted_chunks.host"):
        engine.store_part("mamba", page_hashes(next(others), 90), 89, 90)
    assert [end for end in ends if engine.load_part("mamba", KEYS, end - 1, end)] == left
    daemon.assert_sound()


def test_states_come_from_disk_and_from_s3(hybrid, node):  # noqa: F811
    first = node()
    engine = hybrid(address=first.address)
    for end in (2, 4, 24):
        engine.store_turn(KEYS, end)
    first.flush()
    first.restart()
    assert [engine.resume(KEYS[:end]) for end in (24, 23, 3)] == [24, 4, 2]
    assert first.counter("hit_tokens.disk") == (24 + 3) * PAGE

    second = node()
    engine = hybrid(address=second.address)
    # A search that S3 does not answer soon is given up.
    wait_until(lambda: engine.resume(KEYS[:23]) == 4)
    wait_until(lambda: engine.resume(KEYS[:24]) == 24)
    assert second.counter("hit_tokens.s3") >= (24 + 2) * PAGE
    for daemon in (first, second):
        daemon.assert_sound()
