"""Random layouts, and what NumPy says that a copy of them must give."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from kvtier.core.chunks import Run, Slot
from kvtier.core.spec import LayerGroup, ModelSpec, block_bytes, tensor_dims
from kvtier.memory.views.paged import Paged

DTYPES = {1: "uint8", 2: "bfloat16", 4: "float32"}


def random_bytes(rng, size):
    return np.frombuffer(rng.bytes(size), np.uint8).copy()


def raw(array):
    """The array with each element as a last axis of bytes. It shares the array's memory."""
    return array[..., None].view(np.uint8)


@dataclass
class Case:
    """KV to copy. Every byte around it is random too, so a stray write shows."""

    spec: ModelSpec
    kv: object
    tokens: int
    backing: list
    stretches: object
    """For a slot and a layer, gives (array, size) in chunk order. None is bytes not copied."""

    def snapshot(self):
        return np.concatenate(self.backing)

    def reset(self, snapshot):
        at = 0
        for array in self.backing:
            array[:] = snapshot[at : at + array.size]
            at += array.size


def strided(rng, shape, dtype, backing, allocate):
    """An array of this shape, with its axes permuted, padded, stepped or reversed at random."""
    wild = rng.random() < 0.5
    order = rng.permutation(3) if wild else [[0, 1, 2], [1, 0, 2]][rng.integers(2)]
    steps = rng.choice([1, 1, 2, -1], 3) if wild else [1, 1, 1]
    pads = rng.choice([0, 0, 0, 1, 8], 3)
    full = [shape[axis] * abs(steps[axis]) + pads[axis] for axis in order]
    skew = int(rng.choice([0, 0, 1, 16])) * dtype.itemsize
    memory = allocate(int(np.prod(full)) * dtype.itemsize + skew)
    memory[:] = random_bytes(rng, memory.size)
    backing.append(memory)
    array = memory[skew:].view(dtype).reshape(full).transpose(np.argsort(order))
    array = array[tuple(slice(None, None, step) for step in steps)]
    return array[tuple(slice(size) for size in shape)]


def plain(size):
    return np.empty(size, np.uint8)


def random_groups(rng):
    dims = [1, 3, 8, 64, 96]
    return [
        LayerGroup(
            int(rng.integers(1, 4)),
            int(rng.integers(1, 4)),
            int(rng.choice(dims)),
            value_dim=[None, None, 0, int(rng.choice(dims))][rng.integers(4)],
        )
        for _ in range(rng.integers(1, 3))
    ]


def dense_case(rng, allocate=plain):
    width = int(rng.choice([1, 2, 4]))
    dtype = np.dtype({1: np.uint8, 2: np.uint16, 4: np.float32}[width])
    groups = random_groups(rng)
    spec = ModelSpec("m", sum(g.layers for g in groups), 1, 1, DTYPES[width], groups=groups)
    tokens = int(rng.choice([1, 7, 40, 40, 400]))
    backing = []
    layers = [
        [
            strided(rng, (g.kv_heads, tokens, dim), dtype, backing, allocate)
            for dim in tensor_dims(g)
        ]
        for g in groups
        for _ in range(g.layers)
    ]

    def stretches(slot, layer):
        for tensor in layers[layer]:
            for head in raw(tensor):
                row_bytes = head[0].size
                yield None, (slot.first - slot.start) * row_bytes
                yield head[slot.first : slot.end], (slot.end - slot.first) * row_bytes
                yield None, (slot.start + slot.tokens - slot.end) * row_bytes

    kv = [[t[None] if rng.random() < 0.3 else t for t in layer] for layer in layers]
    return Case(spec, kv, tokens, backing, stretches)


def paged_case(rng, allocate=plain):
    """Pools that are block-major, split into K and V, or [2, blocks, ...]; padded or not."""
    step, blocks = int(rng.choice([1, 4, 16])), int(rng.integers(1, 9))
    style, own_tables = rng.choice(["single", "split", "stacked"]), rng.random() < 0.5
    groups, layers, parts, tables, backing = [], [], [], [], []
    for _ in range(rng.integers(1, 3)):
        half = int(rng.choice([1, 6, 64, 1024, 40_000], p=[0.2, 0.2, 0.3, 0.25, 0.05]))
        groups.append(LayerGroup(int(rng.integers(1, 3)), 1, 1, block_bytes=2 * half))
        if own_tables or not tables:
            tables.append(rng.permutation(blocks + 2)[:blocks])
        for _ in range(groups[-1].layers):
            width = half + int(rng.choice([0, 0, 16, 5]))
            memory = allocate(2 * (blocks + 2) * width)
            memory[:] = random_bytes(rng, memory.size)
            backing.append(memory)
            if style == "single":
                halves = memory.reshape(-1, 2, width)[..., :half].swapaxes(0, 1)
            else:
                halves = memory.reshape(2, -1, width)[..., :half]
            layers.append(
                {"single": halves.swapaxes(0, 1), "split": tuple(halves), "stacked": halves}[style]
            )
            parts.append((halves, tables[-1]))

    def stretches(slot, layer):
        halves, table = parts[layer]
        for position in range(slot.start, slot.start + slot.tokens, step):
            for pool in halves:
                copied = slot.first <= position < slot.end
                yield pool[table[position // step]] if copied else None, pool.shape[1]

    spec = ModelSpec("m", len(layers), 1, 1, "uint8", groups=groups, block_tokens=step)
    kv = Paged(layers, tables if own_tables else tables[0], block_axis=int(style == "stacked"))
    return Case(spec, kv, blocks * step, backing, stretches)


def random_slots(rng, case):
    """Slots whose runs are shuffled and cut at any byte, and the size of a pool for them."""
    step = case.spec.block_tokens
    blocks = case.tokens // step
    size = int(rng.integers(1, blocks + 2)) if blocks < 50 else int(rng.integers(50, blocks + 2))
    spans = []
    for start in range(0, blocks, size):
        first, end = start, min(start + size, blocks)
        if rng.random() < 0.3:
            first, end = sorted(rng.integers(first, end + 1, 2).tolist())
        total = size * block_bytes(case.spec)
        grain = int(rng.choice([1, 64]))
        cuts = sorted((rng.integers(0, total + 1, rng.integers(4)) // grain * grain).tolist())
        spans.append((start, first, end, [b - a for a, b in pairwise([0, *cuts, total])]))
    places = [(i, j) for i, span in enumerate(spans) for j in range(len(span[3]))]
    offsets, pool_bytes = {}, 0
    for at in rng.permutation(len(places)):
        i, j = places[at]
        offsets[i, j] = pool_bytes + int(rng.choice([0, 0, 3, -pool_bytes % 64]))
        pool_bytes = offsets[i, j] + spans[i][3][j]
    slots = [
        Slot(
            start * step,
            size * step,
            first * step,
            end * step,
            tuple(Run(offsets[i, j], n) for j, n in enumerate(sizes)),
        )
        for i, (start, first, end, sizes) in enumerate(spans)
    ]
    return slots, pool_bytes + 1


def copy_with_numpy(case, pool, slots, layers, to_pool):
    for slot in slots:
        where = np.concatenate([np.arange(offset, offset + size) for offset, size in slot.runs])
        at = 0
        for layer in range(case.spec.layers):
            for array, size in case.stretches(slot, layer):
                if array is not None and layer in layers:
                    if to_pool:
                        pool[where[at : at + size]] = array.reshape(-1)
                    else:
                        array[...] = pool[where[at : at + size]].reshape(array.shape)
                at += size
        assert at == where.size


def check_copy(rng, case, pool, slots, layers, to_pool, copy):
    """`copy()` must leave the pool and the tensors' memory exactly as NumPy would."""
    pool[:] = random_bytes(rng, pool.size)
    before, expected_pool = case.snapshot(), pool.copy()
    copy_with_numpy(case, expected_pool, slots, layers, to_pool)
    expected = case.snapshot()
    case.reset(before)
    copy()
    assert np.array_equal(pool, expected_pool)
    assert np.array_equal(case.snapshot(), expected)


def random_layers(rng, case):
    if rng.random() < 0.6:
        return range(case.spec.layers)
    return range(*sorted(rng.integers(0, case.spec.layers + 1, 2).tolist()))
