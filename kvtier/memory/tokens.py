"""Token ids, from whatever holds them to little-endian uint32s and back."""

import array
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvtier import _native
from kvtier.core.errors import InvalidArgument
from kvtier.core.limits import MAX_TOKEN_ID, MAX_TOKENS, check_token_count

_PACKED = np.dtype("<u4")


def pack_tokens(tokens: object) -> bytes:
    """Pack a sequence, array or tensor of ids, of shape [n] or [1, n]."""
    if isinstance(tokens, list | tuple):
        return _pack_sequence(tokens)
    if isinstance(tokens, np.ndarray):
        return _pack_array(tokens)
    if isinstance(tokens, range):
        if tokens[MAX_TOKENS:]:
            raise InvalidArgument(f"tokens is {tokens}; the limit is {MAX_TOKENS} ids")
        return _pack_sequence(list(tokens))
    if isinstance(tokens, array.array):
        return _pack_array(np.asarray(tokens))
    if (torch := sys.modules.get("torch")) and isinstance(tokens, torch.Tensor):
        return _pack_tensor(tokens)
    if (cupy := sys.modules.get("cupy")) and isinstance(tokens, cupy.ndarray):
        return _pack_array(tokens.get())
    if isinstance(tokens, Sequence) and not isinstance(
        tokens, str | bytes | bytearray | memoryview
    ):
        check_token_count(len(tokens))
        return _pack_sequence(list(tokens))
    advice = "; tokenize it first" if isinstance(tokens, str) else ""
    raise InvalidArgument(
        f"tokens must be a list or an array of token ids, not {type(tokens).__name__}{advice}"
    )


def unpack_tokens(packed: bytes) -> list[int]:
    ids: list[int] = np.frombuffer(packed, _PACKED).tolist()
    return ids


def _pack_sequence(ids: list[Any] | tuple[Any, ...]) -> bytes:
    if len(ids) == 1 and isinstance(ids[0], list | tuple):
        ids = ids[0]
    check_token_count(len(ids))
    packed = _native.pack_ids(ids)
    if packed is None:
        packed = np.array([_check_id(*item) for item in enumerate(ids)], _PACKED).tobytes()
    return packed


def _pack_tensor(tensor: Any) -> bytes:
    _check_shape(tuple(tensor.shape))
    try:
        ids = tensor.detach().cpu()
        # NumPy lacks some floats. Any float is refused, and the message shows the value.
        ids = (ids.double() if ids.is_floating_point() else ids).numpy()
    except (RuntimeError, TypeError) as error:
        raise InvalidArgument(f"tokens is a tensor whose ids can't be read: {error}") from None
    return _pack_array(ids)


def _pack_array(ids: "np.ndarray[Any, Any]") -> bytes:
    _check_shape(ids.shape)
    ids = np.asarray(ids).reshape(-1)
    if ids.dtype.kind not in "iu" or not ids.size:
        return np.array([_check_id(at, ids.item(at)) for at in range(ids.size)], _PACKED).tobytes()
    if int(ids.min()) < 0 or int(ids.max()) > MAX_TOKEN_ID:
        at = int(np.argmax(ids.astype(np.uint64) > MAX_TOKEN_ID))
        _check_id(at, ids.item(at))
    return ids.astype(_PACKED, copy=False).tobytes()


def _check_shape(shape: tuple[int, ...]) -> None:
    if not shape or shape[:-1] not in ((), (1,)):
        raise InvalidArgument(f"tokens has shape {list(shape)}; expected [n] or [1, n]")
    check_token_count(shape[-1])


def _check_id(position: int, value: Any) -> int:
    is_bool = isinstance(value, bool) or str(getattr(value, "dtype", "")).endswith("bool")
    try:
        number = None if is_bool else operator.index(value)
    except TypeError:
        number = None
    if number is not None and 0 <= number <= MAX_TOKEN_ID:
        return number
    # Python refuses to print an int of thousands of digits.
    shown = "huge" if number and number.bit_length() > 256 else f"{value!r:.80}"
    raise InvalidArgument(
        f"tokens[{position}] is {shown}; a token id is an integer from 0 to {MAX_TOKEN_ID}"
    )
