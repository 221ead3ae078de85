"""Reads where a torch, NumPy or CuPy tensor lies, without importing a library for it."""

import sys
from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from kvtier import _native
from kvtier.core.errors import InvalidArgument
from kvtier.core.spec import DTYPE_BYTES

Signature = tuple[Any, ...]
"""All that matters of a tensor but its address. Quick to get, and equal for most layers."""

_NATIVE_TO_NUMPY = ("float32", "float16", "int8", "uint8")


class TensorInfo(NamedTuple):
    """A signature, decoded."""

    library: str
    shape: tuple[int, ...]
    strides_bytes: tuple[int, ...]
    dtype: str
    item_bytes: int
    gpu: int | None
    """The CUDA device's index in this process."""
    writable: bool

    def holds(self, dtype: str) -> bool:
        """Whether it has this dtype, or stands in for one that its library lacks."""
        return self.dtype == dtype or (
            self.library != "torch" and self.dtype == unsigned_dtype_for(dtype)
        )


def unsigned_dtype_for(dtype: str) -> str | None:
    is_foreign = dtype in DTYPE_BYTES and dtype not in _NATIVE_TO_NUMPY
    return f"uint{DTYPE_BYTES[dtype] * 8}" if is_foreign else None


def _read_torch(tensor: Any) -> tuple[int, Signature]:
    try:
        signature = ("torch", tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
        return tensor.data_ptr(), signature
    except RuntimeError:
        raise InvalidArgument(
            f"is a {tensor.layout} tensor with no plain memory; expected a dense one"
        ) from None


def _read_numpy(array: Any) -> tuple[int, Signature]:
    signature = ("numpy", array.shape, array.strides, array.dtype, array.flags.writeable)
    return _native.address_of(array), signature


def _read_cupy(array: Any) -> tuple[int, Signature]:
    data = array.data
    return data.ptr, ("cupy", array.shape, array.strides, array.dtype, data.device_id)


class _Row:
    """One index of a tensor's first axis. The libraries take microseconds to make such a view."""

    __slots__ = ("base", "place")

    def __init__(self, base: object, place: tuple[int, Signature]) -> None:
        self.base = base
        self.place = place


@lru_cache(maxsize=64)
def _reader(kind: type) -> Callable[[Any], tuple[int, Signature]] | None:
    if kind is _Row:
        return attrgetter("place")
    if issubclass(kind, np.ndarray):
        return _read_numpy
    for module, name, reader in (("torch", "Tensor", _read_torch), ("cupy", "ndarray", _read_cupy)):
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            return reader
    return None


def is_tensor(value: object) -> bool:
    kind: type = type(value)
    return _reader(kind) is not None


def locate(tensor: object) -> tuple[int, Signature]:
    """Its address and signature. Errors here are predicates: the caller adds the subject."""
    kind: type = type(tensor)
    reader = _reader(kind)
    if reader is None:
        raise InvalidArgument(f"is a {kind.__name__}; expected a torch, NumPy or CuPy tensor")
    return reader(tensor)


def shape_of(tensor: object, subject: str) -> tuple[int, ...]:
    try:
        return decode(locate(tensor)[1]).shape
    except InvalidArgument as error:
        raise InvalidArgument(f"{subject} {error}") from None


def unstack(tensor: object) -> list[object]:
    """Split a tensor along its first axis, into things that `locate` reads."""
    address, signature = locate(tensor)
    library, shape, strides, *rest = signature
    step = decode(signature).strides_bytes[0] if address else 0
    inner = (library, shape[1:], strides[1:], *rest)
    return [_Row(tensor, (address + at * step, inner)) for at in range(shape[0])]


@lru_cache(maxsize=256)
def decode(signature: Signature) -> TensorInfo:
    library, shape, strides, dtype, extra = signature
    gpu, writable = None, True
    if library == "torch":
        if extra.type not in ("cpu", "cuda"):
            raise InvalidArgument(f"is on the device {extra.type!r}; expected cpu or cuda")
        strides = tuple(stride * dtype.itemsize for stride in strides)
        gpu = extra.index if extra.type == "cuda" else None
    elif dtype.hasobject:
        raise InvalidArgument("holds Python objects; expected numbers")
    elif library == "cupy":
        gpu = extra
    else:
        writable = extra
    name = str(dtype).removeprefix("torch.")
    return TensorInfo(library, tuple(shape), strides, name, dtype.itemsize, gpu, writable)
