"""A digest of tensors as they are in memory, which names the KV that they make.

Each row of 64 KiB is reduced where it lies to one number: the sum of its 32-bit words, each times
a fixed odd 64-bit factor, modulo 2**64. Only those numbers reach the host, which hashes them in
order. Integer sums are exact, so every device gives the same digest. A change to one word always
shows. Any other change to a row is missed with a chance of 2**-32 at worst, and most often 2**-63.
"""

import hashlib
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch
import xxhash

from kvtier import InvalidArgument

_ROW_WORDS = 2**14
# A device needs three times this as scratch: a copy, if the tensor is strided, and the products.
_PIECE_BYTES = 16 * 2**20
# Below this, handing a piece to a thread costs more than the piece.
_THREAD_BYTES = 2**19
_MAX_THREADS = 16
# What a repr says of one process alone.
_LOCAL = re.compile(r" at 0x[0-9a-f]+|(?<=cuda):\d+|, index=\d+")

_Sums = torch.Tensor | Future[torch.Tensor]


def digest_tensors(named: Iterable[tuple[str, torch.Tensor]]) -> str:
    """Covers every name, shape, dtype and byte, and neither order, strides nor device.

    Nothing may write to the tensors meanwhile. One without data, as on the meta device, raises
    `InvalidArgument`.
    """
    threads = min(torch.get_num_threads(), _MAX_THREADS)
    found: list[tuple[str, list[_Sums]]] = []
    with ThreadPoolExecutor(threads, "kvtier-digest") as pool, torch.no_grad():
        reducer = _Reducer(pool, threads)
        for name, tensor in named:
            for label, plain in _plain_tensors(name, tensor):
                sums = [reducer.reduce(piece) for piece in _pieces(plain)]
                found.append((repr((label, str(plain.dtype), tuple(plain.shape))), sums))
    digest = xxhash.xxh3_128()
    for label, sums in sorted(found, key=lambda entry: entry[0]):
        digest.update(label.encode())
        if sums:
            done = [part.result() if isinstance(part, Future) else part for part in sums]
            digest.update(torch.cat(done).cpu().numpy().data)
    return digest.hexdigest()


def is_readable(tensor: torch.Tensor) -> bool:
    """Whether `digest_tensors` can reach the tensor's data."""
    if hasattr(tensor, "__tensor_flatten__"):
        return all(is_readable(inner) for _, inner in _inner_tensors(tensor))
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_lazy = torch.nn.parameter.is_lazy(tensor)
    return not (is_wrapper or is_lazy or (tensor.is_meta and tensor.numel()))


class _Reducer:
    """Starts the reduction of each piece on its device, or in a thread."""

    def __init__(self, pool: ThreadPoolExecutor, threads: int) -> None:
        self._pool = pool
        self._threads = threads
        self._running: deque[Future[torch.Tensor]] = deque()
        self._factors: dict[torch.device, torch.Tensor] = {}

    def reduce(self, piece: torch.Tensor) -> _Sums:
        device = piece.device
        if device.type != "cpu":
            if device not in self._factors:
                # An update may still be writing on another stream.
                torch.accelerator.synchronize(device)
                self._factors[device] = torch.from_numpy(_factors()).to(device)
            return _device_sums(piece, self._factors[device])
        if piece.nbytes < _THREAD_BYTES:
            return _host_sums(piece)
        # Bounded, since the caller may be reading each tensor from a disk.
        if len(self._running) >= 2 * self._threads:
            self._running.popleft().result()
        self._running.append(self._pool.submit(_host_sums, piece))
        return self._running[-1]


def _host_sums(piece: torch.Tensor) -> torch.Tensor:
    """einsum writes no products to memory, and releases the GIL."""
    sums = [
        np.einsum("ij,j->i", rows.numpy(), _factors()[: rows.shape[1]]) for rows in _rows(piece)
    ]
    return torch.from_numpy(np.concatenate(sums))


def _device_sums(piece: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    return torch.cat([(rows * factors[: rows.shape[1]]).sum(1) for rows in _rows(piece)])


@cache
def _factors() -> np.ndarray:
    stream = hashlib.shake_128(b"kvtier weights").digest(8 * _ROW_WORDS)
    return np.asarray(np.frombuffer(stream, "<i8") | 1)


def _rows(piece: torch.Tensor) -> list[torch.Tensor]:
    """The bytes as matrices of words: the whole rows, and the short last one."""
    piece = piece.resolve_conj().resolve_neg()
    if not piece.is_contiguous():
        # Some packed dtypes have no copy kernel of their own.
        like = {1: torch.uint8, 2: torch.int16}.get(piece.itemsize, piece.dtype)
        piece = piece.view(like).contiguous()
    data = piece.as_strided([piece.numel()], [1]).view(torch.uint8)
    if len(data) % 4 or data.storage_offset() % 4 or data.data_ptr() % 4:
        data = torch.cat([data, data.new_zeros(-len(data) % 4)])
    words = data.view(torch.int32)
    whole = len(words) - len(words) % _ROW_WORDS
    parts = words[:whole].view(-1, _ROW_WORDS), words[whole:].unsqueeze(0)
    return [part for part in parts if part.numel()]


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views of bounded size, in the order of the elements. The shape alone decides the cuts."""
    if tensor.nbytes <= _PIECE_BYTES:
        if tensor.numel():
            yield tensor
    elif (step := _PIECE_BYTES // tensor[0].nbytes) > 0:
        yield from tensor.split(step)  # type: ignore[no-untyped-call]
    else:
        for part in tensor:
            yield from _pieces(part)


def _plain_tensors(name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """The dense tensors that hold the data, each with a label that says how it is read."""
    if hasattr(tensor, "__tensor_flatten__"):
        context = tensor.__tensor_flatten__()[1]
        kind = (type(tensor).__name__, tensor.dtype, tuple(tensor.shape), context)
        for field, inner in _inner_tensors(tensor):
            yield from _plain_tensors(f"{name}{_LOCAL.sub('', repr(kind))}.{field}", inner)
        return
    if not is_readable(tensor):
        raise InvalidArgument(f"the weight {name} has no data in memory that can be read")
    with torch._C.DisableTorchFunctionSubclass():
        tensor = torch.Tensor.detach(tensor)
    if tensor.is_quantized:
        yield f"{name}.{tensor.dtype}", tensor.int_repr()
        if tensor.qscheme() == torch.per_tensor_affine:
            yield f"{name}.{tensor.q_scale()}.{tensor.q_zero_point()}", torch.empty(0)
        else:
            yield f"{name}.scales.{tensor.q_per_channel_axis()}", tensor.q_per_channel_scales()
            yield f"{name}.zero_points", tensor.q_per_channel_zero_points()
    elif tensor.is_mkldnn:
        yield name, tensor.to_dense()
    elif tensor.layout != torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()  # type: ignore[no-untyped-call]
        yield f"{name}.indices.{tuple(tensor.shape)}", sparse.indices()
        yield f"{name}.values", sparse.values()
    else:
        yield name, tensor


def _inner_tensors(wrapper: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for field in wrapper.__tensor_flatten__()[0]:
        # DTensor lists its device mesh too.
        if isinstance(inner := getattr(wrapper, field), torch.Tensor):
            yield field, inner
