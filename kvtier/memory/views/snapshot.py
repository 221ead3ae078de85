"""Checks the tensors of a recurrent state against a spec, and describes them as one block."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any, NamedTuple

from kvtier._native import Shape
from kvtier.core.errors import InvalidArgument
from kvtier.core.spec import ModelSpec, StateTensor
from kvtier.memory.views.builder import ViewBuilder
from kvtier.memory.views.tensors import Signature, TensorInfo, decode, locate

_MAX_STRETCHES = 256


class Snapshot(NamedTuple):
    """The state after exactly `position` tokens."""

    position: int
    tensors: Sequence[Any]
    idle: bool = False
    """As in `Paged`."""
    start: int | None = None
    """In a restore, the first token of the hit that no attention layer's chunk counts."""


def describe_snapshot(snapshot: Snapshot, spec: ModelSpec, name: str) -> ViewBuilder:
    tensors = snapshot.tensors
    if not isinstance(tensors, Sequence) or isinstance(tensors, str | bytes):
        raise InvalidArgument(
            f"{name} is a {type(tensors).__name__}; expected a list of tensors, one for each item "
            "of the spec's state"
        )
    if len(tensors) != len(spec.state):
        raise InvalidArgument(f"{name} has {len(tensors)} tensors; expected {len(spec.state)}")
    builder = ViewBuilder(name, "tensor")
    builder.blocks = 1
    for number, (tensor, expected) in enumerate(zip(tensors, spec.state, strict=True)):
        try:
            address, signature = locate(tensor)
            info, shape, offsets = _describe(signature, expected)
            builder.admit(info)
            if not address:
                raise InvalidArgument("has no memory behind it")
        except InvalidArgument as error:
            raise InvalidArgument(f"{name} tensor {number} {error}") from None
        builder.rows += [(number, address + offset, 0, shape) for offset in offsets]
        builder.tensors.append(tensor)
    return builder


@lru_cache(maxsize=256)
def _describe(signature: Signature, expected: StateTensor) -> tuple[TensorInfo, Shape, list[int]]:
    """In C order. A `Shape` takes the last two axes, and each index of the others has an offset."""
    info = decode(signature)
    if not info.holds(expected.dtype):
        raise InvalidArgument(f"has dtype {info.dtype}; expected {expected.dtype}")
    if expected.shape not in (info.shape, info.shape[1:] if info.shape[:1] == (1,) else None):
        raise InvalidArgument(
            f"has shape {list(info.shape)}; expected {list(expected.shape)}, with or without a "
            "leading batch axis of 1"
        )
    axes: list[tuple[int, int]] = []
    for size, stride in zip(info.shape, info.strides_bytes, strict=True):
        if axes and axes[-1][1] == size * stride:
            axes[-1] = axes[-1][0] * size, stride
        elif size > 1:
            axes.append((size, stride))
    item_bytes = info.item_bytes
    *outer, (heads, head_stride), (items, item_stride) = [(1, item_bytes)] * 2 + axes
    if prod(size for size, _ in outer) > _MAX_STRETCHES:
        raise InvalidArgument(
            f"has shape {list(info.shape)} and strides {list(info.strides_bytes)} in bytes, which "
            "scatter it too far; pass a contiguous tensor"
        )
    steps = [[at * stride for at in range(size)] for size, stride in outer]
    shape = Shape(heads, 1, items * item_bytes, item_bytes, head_stride, 0, item_stride)
    return info, shape, [sum(step) for step in product(*steps)]
