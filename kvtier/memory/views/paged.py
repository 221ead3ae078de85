"""An engine's block pool, and the blocks of it that hold one sequence."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any

from kvtier._native import Shape
from kvtier.core.errors import InvalidArgument
from kvtier.core.limits import check_count
from kvtier.core.spec import ModelSpec, layer_block_bytes, layer_groups
from kvtier.memory.views.builder import ViewBuilder, split_layers
from kvtier.memory.views.tensors import Signature, TensorInfo, decode, is_tensor, locate

_MAX_STRETCHES = 256


class Paged:
    """KV in an engine's block pool. Pass it as `kv` or `into`, with a spec that is paged.

    `layers` has an item per layer: a tensor, or several (K's pool and V's, say). `block_axis` is
    the axis of those tensors that block ids index: 1 for a pool of shape [2, blocks, ...].
    `block_table` lists the sequence's block ids in token order. For a model with layer groups it
    may be one such list per group. `tokens` says how many leading tokens count, and ids past those
    are ignored. A save needs it, to know which tokens have KV; a restore may fill the whole table.
    Only whole blocks are saved or restored.

    `start` says that earlier tokens have no blocks, as when they have left a sliding window. Their
    ids are ignored. A save stores the chunks from there on, and a restore may start no earlier.

    On a GPU, a copy waits for all that the calling thread's current stream has queued. Pass
    `idle=True` if no queued work writes these blocks, nor reads those of a restore. Then it waits
    for nothing, and overlaps with forward passes over other blocks.

    A block is opaque: its bytes are taken in the order in which they lie in memory, one tensor
    after the other. The spec's `layout` names that order.
    """

    def __init__(
        self,
        layers: Any,
        block_table: Any,
        *,
        block_axis: int = 0,
        tokens: int | None = None,
        start: int = 0,
        idle: bool = False,
    ) -> None:
        if not isinstance(idle, bool):
            raise InvalidArgument(f"idle must be True or False, not {idle!r:.80}")
        self._is_idle = idle
        self._layers = layers
        # A copy, since an engine goes on changing its tables.
        self._tables = _read_tables(block_table)
        self._block_axis = check_count("block_axis", block_axis)
        self._tokens = None if tokens is None else check_count("tokens", tokens)
        self._start = check_count("start", start)


def _read_tables(block_table: Any) -> list[list[int]]:
    items = _as_list(block_table)
    nested = any(isinstance(item, Sequence) or getattr(item, "ndim", 0) > 0 for item in items[:1])
    tables = [_as_list(item) for item in items] if nested else [items]
    for table in tables:
        if set(map(type, table)) - {int}:
            table[:] = [
                check_count(f"block_table[{at}]", block, -(2**63)) for at, block in enumerate(table)
            ]
    return tables


def _as_list(table: Any) -> list[Any]:
    items = table.tolist() if is_tensor(table) else table
    if not isinstance(items, Sequence) or isinstance(items, str | bytes):
        raise InvalidArgument(
            f"block_table must be a list of block ids, or one per layer group, not {table!r:.80}"
        )
    return list(items)


def describe_paged(paged: Paged, spec: ModelSpec, name: str, writable: bool) -> ViewBuilder:
    layers = split_layers(paged._layers, spec, name)
    builder = ViewBuilder(name)
    builder.tables = _used_tables(paged, spec, name, writable)
    builder.blocks = len(builder.tables[0])
    first = 0
    for number, group in enumerate(layer_groups(spec)):
        table = number if len(builder.tables) > 1 else 0
        highest = max(builder.tables[table], default=-1)
        expected_bytes = layer_block_bytes(spec, group)
        # Scales and padding have dtypes of their own.
        dtype = None if group.block_bytes else spec.dtype
        known: Signature = ()
        for layer in range(first, first + group.layers):
            pools, size_bytes = layers[layer], 0
            try:
                for pool in pools if isinstance(pools, tuple | list) else (pools,):
                    address, signature = locate(pool)
                    if signature != known:
                        known = signature
                        info, shape, offsets = _describe(signature, paged._block_axis, dtype)
                        builder.admit(info)
                        if highest >= shape.blocks:
                            raise InvalidArgument(
                                f"has {shape.blocks} blocks on axis {paged._block_axis}, but "
                                f"block_table holds the id {highest}"
                            )
                    if not address and shape.blocks:
                        raise InvalidArgument("has no memory behind it")
                    builder.rows += [(layer, address + offset, table, shape) for offset in offsets]
                    builder.tensors.append(pool)
                    size_bytes += len(offsets) * shape.row_bytes
                if size_bytes != expected_bytes:
                    raise InvalidArgument(
                        f"has blocks of {size_bytes} bytes; expected {expected_bytes} for "
                        f"{spec.block_tokens} tokens. Check block_axis, or set the layer group's "
                        "block_bytes if the engine pads its blocks"
                    )
            except InvalidArgument as error:
                raise InvalidArgument(f"{name} layer {layer} {error}") from None
        first += group.layers
    return builder


def _used_tables(paged: Paged, spec: ModelSpec, name: str, writable: bool) -> list[list[int]]:
    groups, lengths = len(layer_groups(spec)), sorted(map(len, paged._tables))
    if len(lengths) not in (1, groups):
        raise InvalidArgument(
            f"{name} has {len(lengths)} block tables; expected one, or one for each of the "
            f"spec's layer groups ({groups})"
        )
    if paged._tokens is None and lengths[0] != lengths[-1]:
        raise InvalidArgument(
            f"{name} has block tables of {lengths[0]} and {lengths[-1]} ids; expected one "
            "length, or tokens= to say how much of them counts"
        )
    blocks = lengths[0] if paged._tokens is None else paged._tokens // spec.block_tokens
    if blocks > lengths[0]:
        raise InvalidArgument(
            f"{name} has tokens={paged._tokens}, but its block_table has room for only "
            f"{lengths[0] * spec.block_tokens}"
        )
    first, inside = divmod(paged._start, spec.block_tokens)
    if inside or (first and first >= blocks):
        raise InvalidArgument(
            f"{name} has start={paged._start}; expected a multiple of {spec.block_tokens} "
            f"that is less than its {blocks * spec.block_tokens} tokens"
        )
    tables = [table[first:blocks] for table in paged._tables]
    for table in tables:
        if (lowest := min(table, default=0)) < 0:
            raise InvalidArgument(f"{name}'s block_table holds the id {lowest}; ids start at 0")
        if writable and len(set(table)) < len(table):
            repeated = Counter(table).most_common(1)[0][0]
            raise InvalidArgument(
                f"{name}'s block_table holds the id {repeated} more than once; "
                "expected each block to have its own memory"
            )
    # No copy reaches the blocks before `start`, but their ids must pass the checks on the others.
    return [table[:1] * first + table for table in tables]


@lru_cache(maxsize=256)
def _describe(
    signature: Signature, axis: int, dtype: str | None
) -> tuple[TensorInfo, Shape, list[int]]:
    """The shape of a contiguous stretch of a block, and the offset of each such stretch."""
    info = decode(signature)
    if dtype and not info.holds(dtype) and info.dtype not in ("uint8", "int8"):
        raise InvalidArgument(f"has dtype {info.dtype}; expected {dtype}, or uint8 for raw bytes")
    axes = list(zip(info.strides_bytes, info.shape, strict=True))
    if axis >= len(axes):
        raise InvalidArgument(f"has shape {list(info.shape)}, with no block_axis {axis}")
    block_stride, blocks = axes.pop(axis)
    outer = sorted((stride, size) for stride, size in axes if size != 1)
    row_bytes = info.item_bytes
    while outer and outer[0][0] == row_bytes:
        row_bytes *= outer.pop(0)[1]
    stretches = prod(size for _, size in outer)
    if not row_bytes or not 0 < stretches <= _MAX_STRETCHES or (outer and outer[0][0] <= 0):
        raise InvalidArgument(
            f"has shape {list(info.shape)} and strides {list(info.strides_bytes)} in bytes; "
            f"expected each block on axis {axis} to be 1 to {_MAX_STRETCHES} stretches of memory, "
            "with positive strides"
        )
    steps = [range(0, stride * size, stride) for stride, size in reversed(outer)]
    offsets = [sum(step) for step in product(*steps)]
    return info, Shape(1, blocks, row_bytes, 1, 0, block_stride, 1), offsets
