from dataclasses import replace

import numpy as np
import pytest
import torch

from kvtier.core.chunks import Run, Slot
from kvtier.core.errors import InvalidArgument
from kvtier.core.spec import LayerGroup, ModelSpec, block_bytes
from kvtier.memory.copy import gather
from kvtier.memory.pool import BufferPool
from kvtier.memory.views.paged import Paged
from kvtier.memory.views.view import view_of

SPEC = ModelSpec("m", 2, 2, 8, "float32", block_tokens=4, layout="test")
GROUPED = replace(SPEC, groups=[LayerGroup(1, 2, 8)] * 2)
POOLS = torch.arange(2 * 6 * 128, dtype=torch.float32).reshape(2, 6, 2, 4, 2, 8)


def saved(paged, spec=SPEC):
    view = view_of(paged, spec, name="kv", writable=True)
    pool = BufferPool(bytearray(view.tokens // 4 * block_bytes(spec)))
    gather(view, pool, [Slot(0, view.tokens, 0, view.tokens, (Run(0, pool.size_bytes),))])
    return pool.buffer.tobytes()


@pytest.mark.parametrize(
    "paged",
    [
        Paged(POOLS, [5, 0, 3]),
        Paged(list(POOLS.numpy()), np.array([5, 0, 3], np.int32)),
        Paged([(pool[:, 0].clone(), pool[:, 1].clone()) for pool in POOLS], (5, 0, 3)),
        Paged(POOLS.transpose(1, 2).contiguous(), torch.tensor([[5, 0, 3]]), block_axis=1),
        Paged(POOLS.transpose(1, 2), list(np.array([5, 0, 3])), block_axis=1),
        Paged(POOLS.transpose(3, 4), [5, 0, 3]),
        Paged(POOLS.flatten(2).view(torch.uint8), [5, 0, 3]),
        Paged(POOLS, [5, 0, 3, 3, -1], tokens=15),
    ],
)
def test_every_form_of_a_pool_gives_the_same_bytes(paged):
    assert saved(paged) == POOLS[:, [5, 0, 3]].numpy().tobytes()


def test_a_single_tensor_per_layer_as_in_mla():
    spec = replace(SPEC, groups=[LayerGroup(2, 1, 32, value_dim=0)])
    assert saved(Paged(POOLS.reshape(2, 6, 4, 32), [2]), spec) == POOLS[:, 2].numpy().tobytes()


def test_scales_beside_the_blocks():
    spec = replace(SPEC, layers=1, dtype="fp8", groups=[LayerGroup(1, 2, 8, block_bytes=132)])
    values, scales = torch.randn(6, 128).to(torch.float8_e4m3fn), torch.randn(6)
    expected = values.view(torch.uint8)[4].numpy().tobytes() + scales[4].numpy().tobytes()
    assert saved(Paged([(values, scales)], [4]), spec) == expected


def test_groups_may_share_a_pool_but_not_a_block():
    shared = [POOLS[0].transpose(0, 1).contiguous()] * 2
    expected = POOLS[0, [1, 2, 0, 4]].numpy().tobytes()
    assert saved(Paged(shared, [[1, 2], [0, 4]], block_axis=1), GROUPED) == expected
    for tables in ([[1, 2], [2, 4]], [1, 2]):
        with pytest.raises(InvalidArgument, match="layer 0 shares memory with kv layer 1"):
            saved(Paged(shared, tables, block_axis=1), GROUPED)


def test_a_later_change_to_the_table_is_not_seen():
    table = [1]
    paged = Paged(POOLS, table)
    table[0] = 2
    assert saved(paged) == POOLS[:, 1].numpy().tobytes()


def test_a_source_may_repeat_a_block_and_a_table_may_be_empty():
    assert view_of(Paged(POOLS, [1, 1]), SPEC, name="kv", writable=False).tokens == 8
    assert view_of(Paged(POOLS, []), SPEC, name="kv", writable=True).tokens == 0


def test_a_slot_must_be_whole_blocks():
    view, size = view_of(Paged(POOLS, [1]), SPEC, name="kv", writable=False), block_bytes(SPEC)
    with pytest.raises(ValueError, match="whole blocks"):
        gather(view, BufferPool(bytearray(size)), [Slot(0, 4, 0, 3, (Run(0, size),))])


BAD = {
    "layer 0 has 6 blocks .* the id 6": lambda: Paged(POOLS, [0, 6]),
    "layer 1 has 3 blocks .* the id 4": lambda: Paged([POOLS[0], POOLS[1, :3]], [4]),
    f"the id {2**70}": lambda: Paged(POOLS, [2**70]),
    "the id -1": lambda: Paged(POOLS, [0, -1]),
    "the id 2 more than once": lambda: Paged(POOLS, [2, 1, 2]),
    r"block_table\[1\] must be an integer": lambda: Paged(POOLS, [0, 1.0]),
    r"block_table\[0\] must be an integer": lambda: Paged(POOLS, torch.tensor([True])),
    "block_table must be a list": lambda: Paged(POOLS, None),
    "has 3 block tables": lambda: Paged(POOLS, [[0], [1], [2]]),
    "tables of 1 and 2 ids": lambda: Paged(POOLS, [[0], [1, 2]]),
    "tokens=8, .* only 4": lambda: Paged(POOLS, [0], tokens=8),
    "tokens must be at least 0": lambda: Paged(POOLS, [0], tokens=-1),
    "has 1 layers; expected 2": lambda: Paged([POOLS[0]], [0]),
    "layer 0 has blocks of 1536 bytes; expected 512": lambda: Paged(POOLS, [0], block_axis=1),
    "layer 1 has blocks of 0 bytes": lambda: Paged([POOLS[0], ()], [0]),
    "no block_axis 5": lambda: Paged(POOLS, [0], block_axis=5),
    "has dtype int32; expected float32": lambda: Paged(POOLS.int(), [0]),
    "positive strides": lambda: Paged(POOLS.numpy()[..., ::-1], [0]),
    "overlaps itself": lambda: Paged(POOLS[:, :1].expand(POOLS.shape), [0, 1]),
    "is not a kvtier.Paged": lambda: torch.zeros(2, 2, 2, 4, 8),
}


@pytest.mark.parametrize("message", BAD)
def test_what_is_wrong_is_named(message):
    with pytest.raises(InvalidArgument, match=message):
        view_of(BAD[message](), GROUPED, name="into", writable=True)


def test_a_spec_for_tensors_refuses_a_pool():
    with pytest.raises(InvalidArgument, match=r"into is a kvtier\.Paged"):
        view_of(Paged(POOLS, [0]), ModelSpec("m", 2, 2, 8, "float32"), name="into", writable=True)
