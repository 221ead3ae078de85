"""Checks (K, V) tensors against a spec, and describes them to the copy engine."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from kvtier._native import Shape
from kvtier.core.errors import InvalidArgument
from kvtier.core.spec import ModelSpec, layer_groups, tensor_dims
from kvtier.memory.views.builder import ViewBuilder, split_layers
from kvtier.memory.views.tensors import (
    Signature,
    TensorInfo,
    decode,
    is_tensor,
    locate,
    shape_of,
    unsigned_dtype_for,
    unstack,
)


def describe_dense(kv: object, spec: ModelSpec, name: str) -> ViewBuilder:
    layers = split_layers(kv, spec, name)
    builder = ViewBuilder(name)
    rows, tensors = builder.rows, builder.tensors
    first = 0
    for group in layer_groups(spec):
        dims = tensor_dims(group)
        # Layers are mostly alike, so a tensor is checked only if it differs from the last one.
        seen: list[Any] = [(None, None)] * len(dims)
        for layer in range(first, first + group.layers):
            pair = layers[layer]
            if type(pair) not in (tuple, list) or len(pair) != len(dims):
                pair = _split_pair(pair, len(dims), f"{name} layer {layer}")
            for side, tensor in enumerate(pair):
                try:
                    address, signature = locate(tensor)
                    known, shape = seen[side]
                    if signature != known:
                        info, shape = _describe(signature, group.kv_heads, dims[side], spec.dtype)
                        seen[side] = signature, shape
                        builder.admit(info)
                        if rows and shape.blocks != builder.blocks:
                            raise InvalidArgument(
                                f"holds {shape.blocks} tokens, but layer 0 holds {builder.blocks}; "
                                "expected the same length in all"
                            )
                        builder.blocks = shape.blocks
                    if not address and builder.blocks:
                        raise InvalidArgument("has no memory behind it")
                except InvalidArgument as error:
                    which = f" {'KV'[side]}" if len(dims) == 2 else ""
                    raise InvalidArgument(f"{name} layer {layer}{which} {error}") from None
                rows.append((layer, address, 0, shape))
                tensors.append(tensor)
        first += group.layers
    return builder


def _split_pair(layer: Any, count: int, subject: str) -> Sequence[Any]:
    expected = "a (K, V) pair" if count == 2 else "one tensor, since its value_dim is 0"
    if is_tensor(layer):
        shape = shape_of(layer, subject)
        if count == 1:
            return unstack(layer) if len(shape) == 5 and shape[0] == 1 else (layer,)
        if len(shape) > 3 and shape[0] == 2:
            return unstack(layer)
        raise InvalidArgument(f"{subject} is a tensor of shape {list(shape)}; expected {expected}")
    if not isinstance(layer, Sequence) or isinstance(layer, str | bytes):
        raise InvalidArgument(f"{subject} is a {type(layer).__name__}; expected {expected}")
    if len(layer) != count:
        raise InvalidArgument(f"{subject} has {len(layer)} items; expected {expected}")
    return layer


@lru_cache(maxsize=256)
def _describe(signature: Signature, heads: int, dim: int, dtype: str) -> tuple[TensorInfo, Shape]:
    info = decode(signature)
    if not info.holds(dtype):
        other = unsigned_dtype_for(dtype) if info.library != "torch" else None
        raise InvalidArgument(
            f"has dtype {info.dtype}; expected {dtype}"
            + (f", or its bits as {other}" if other else "")
        )
    shape = info.shape
    if len(shape) < 3 or shape[:-3] not in ((), (1,)) or (shape[-3], shape[-1]) != (heads, dim):
        raise InvalidArgument(
            f"has shape {list(shape)}; expected [{heads}, tokens, {dim}] "
            "(kv_heads, tokens, head_dim), with or without a leading batch axis of 1"
        )
    size = info.item_bytes
    return info, Shape(heads, shape[-2], dim * size, size, *info.strides_bytes[-3:])
