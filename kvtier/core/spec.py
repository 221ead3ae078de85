"""What a worker says about its model: everything that decides the bytes of its KV."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from math import prod
from typing import Any

from kvtier.core.errors import InvalidArgument
from kvtier.core.limits import check_count, check_name

DTYPE_BYTES = {
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e4m3fnuz": 1,
    "float8_e5m2": 1,
    "float8_e5m2fnuz": 1,
    "int8": 1,
    "uint8": 1,
}
STATE_DTYPE_BYTES = DTYPE_BYTES | {"float64": 8, "int64": 8, "int32": 4, "bool": 1}
_DTYPE_ALIASES = {
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8": "float8_e4m3fn",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
}
_MAX_DIMENSION = 2**16
_MAX_TENSOR_BYTES = 2**32 - 1
_MAX_STATE_TENSORS = 1024
_MAX_AXES = 8


def dtype_name(dtype: object, known: Mapping[str, int] = DTYPE_BYTES) -> str:
    """The canonical name of a dtype given as a str or as a torch, NumPy or CuPy dtype."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    if name not in known:
        raise InvalidArgument(f"dtype {name!r} is not one of {', '.join(known)}")
    return name


def _set_count(owner: object, field: str, low: int = 1, high: int = _MAX_DIMENSION) -> None:
    object.__setattr__(owner, field, check_count(field, getattr(owner, field), low, high))


@dataclass(frozen=True)
class LayerGroup:
    """Consecutive layers whose KV has one shape."""

    layers: int
    """How many layers it has."""
    kv_heads: int
    """The KV heads of each."""
    head_dim: int
    """K's last axis."""
    _: KW_ONLY
    value_dim: int | None = None
    """V's last axis where it differs from K's. 0 means a single tensor per layer, as in MLA."""
    block_bytes: int | None = None
    """The size of one layer's block, for a paged pool that pads blocks or adds scales to them."""

    def __post_init__(self) -> None:
        for field in ("layers", "kv_heads", "head_dim"):
            _set_count(self, field)
        if self.value_dim is None:
            object.__setattr__(self, "value_dim", self.head_dim)
        _set_count(self, "value_dim", 0)
        if self.block_bytes is not None:
            _set_count(self, "block_bytes", high=_MAX_TENSOR_BYTES)


@dataclass(frozen=True)
class StateTensor:
    """One tensor of a recurrent state, whose size does not grow with the tokens."""

    shape: Sequence[int]
    """The length of each axis."""
    dtype: str
    """One of KV's dtypes, or `float64`, `int64`, `int32` or `bool`."""

    def __post_init__(self) -> None:
        if not isinstance(self.shape, Sequence) or len(self.shape) > _MAX_AXES:
            raise InvalidArgument(
                f"a state tensor's shape must be at most {_MAX_AXES} sizes, not {self.shape!r:.80}"
            )
        sizes = (check_count("a state tensor's axis", size, 1) for size in self.shape)
        object.__setattr__(self, "shape", tuple(sizes))
        object.__setattr__(self, "dtype", dtype_name(self.dtype, STATE_DTYPE_BYTES))
        check_count("a state tensor's bytes", self.size_bytes, 1, _MAX_TENSOR_BYTES)

    @property
    def size_bytes(self) -> int:
        """Its size, which must be under 4 GiB."""
        return prod(self.shape) * STATE_DTYPE_BYTES[self.dtype]


def _state_tensor(item: object) -> StateTensor:
    if isinstance(item, StateTensor):
        return item
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise InvalidArgument(f"state must list (shape, dtype) pairs, not {item!r:.80}")
    return StateTensor(*item)


@dataclass(frozen=True)
class ModelSpec:
    """A model's identity and KV geometry. KV is shared only between equal specs."""

    name: str
    """The model's name, which `kvtier-admin invalidate` takes."""
    layers: int
    """How many attention layers it has."""
    kv_heads: int
    """The KV heads of each layer."""
    head_dim: int
    """The last axis of K and V."""
    dtype: str
    """`float32`, `float16`, `bfloat16`, a `float8_*`, `int8` or `uint8`, by name or as a torch or
    NumPy dtype."""
    _: KW_ONLY
    revision: str = ""
    """Names the weights: a commit, or any string that changes when they do."""
    tokenizer: str = ""
    """Names the vocabulary that histories are written in. The default is `name`."""
    adapter: str = ""
    """A hash of a LoRA adapter's content. Its name is not enough, since names get reused."""
    salt: str = ""
    """Keeps otherwise equal specs from sharing KV."""
    rank: int = 0
    """Which shard this worker holds. The geometry describes that shard."""
    ranks: int = 1
    """How many shards there are."""
    stripes: Sequence[int] = ()
    """Where a chunk holds all ranks: each one's count of layers. The geometry lists them all."""
    groups: Sequence[LayerGroup] = ()
    """For layers that differ in shape. It then takes the place of `kv_heads` and `head_dim`."""
    layout: str = ""
    """Names the order of bytes inside a paged pool's blocks. Empty for (K, V) tensors."""
    block_tokens: int = 1
    """Tokens in one block of a paged pool. Only whole blocks are stored."""
    chunk_tokens: int = 256
    """Tokens in a chunk, the unit in which KV is stored and shared."""
    lossy: str = ""
    """With "int8", the disk and S3 tiers round (K, V) tensors to 8 bits, which nearly halves 16-bit
    KV. Exact specs never share it."""
    state: Sequence[Any] = ()
    """The `(shape, dtype)` of each of up to 1,024 tensors of the recurrent layers, kept as
    `StateTensor`s. A model with no attention layers has 0 for `layers`, `kv_heads` and `head_dim`.
    A snapshot must fit the host tier, and with no disk, so must its attention KV beside it."""

    def __post_init__(self) -> None:
        check_name("name", self.name)
        for field in ("revision", "tokenizer", "adapter", "salt", "layout", "lossy"):
            check_name(field, getattr(self, field), may_be_empty=True)
        self._check_state()
        for field in ("layers", "kv_heads", "head_dim"):
            _set_count(self, field, 0 if self.state and self.layers == 0 else 1)
        for field in ("ranks", "block_tokens", "chunk_tokens"):
            _set_count(self, field)
        _set_count(self, "rank", 0, self.ranks - 1)
        object.__setattr__(self, "dtype", dtype_name(self.dtype))
        if not isinstance(self.groups, Sequence) or not all(
            isinstance(group, LayerGroup) for group in self.groups
        ):
            raise InvalidArgument("groups must be a sequence of kvtier.LayerGroup")
        object.__setattr__(self, "groups", tuple(self.groups))
        grouped = sum(group.layers for group in self.groups)
        if self.groups and grouped != self.layers:
            raise InvalidArgument(f"groups hold {grouped} layers, but layers is {self.layers}")
        self._check_stripes()
        if self.chunk_tokens % self.block_tokens:
            raise InvalidArgument(
                f"chunk_tokens ({self.chunk_tokens}) must be a multiple of "
                f"block_tokens ({self.block_tokens})"
            )
        if is_state(self) and (self.block_tokens > 1 or self.lossy):
            raise InvalidArgument(
                "block_tokens and lossy are for attention layers, and layers is 0"
            )
        if self.lossy not in ("", "int8"):
            raise InvalidArgument(f"lossy must be 'int8' or empty, not {self.lossy!r}")
        if self.lossy and is_paged(self):
            raise InvalidArgument(
                "lossy needs (K, V) tensors, since a paged pool's blocks are opaque; leave it empty"
            )
        if self.lossy and DTYPE_BYTES[self.dtype] == 1:
            raise InvalidArgument(f"lossy can't shrink {self.dtype}; leave it empty")

    def _check_state(self) -> None:
        if not isinstance(self.state, Sequence):
            raise InvalidArgument("state must be a sequence of (shape, dtype) pairs")
        check_count("the number of state tensors", len(self.state), 0, _MAX_STATE_TENSORS)
        object.__setattr__(self, "state", tuple(map(_state_tensor, self.state)))

    def _check_stripes(self) -> None:
        if not isinstance(self.stripes, Sequence):
            raise InvalidArgument("stripes must be a sequence of layer counts, one for each rank")
        stripes = tuple(check_count("a stripe", one, 1, _MAX_DIMENSION) for one in self.stripes)
        object.__setattr__(self, "stripes", stripes)
        layers = self.layers or len(self.state)
        if stripes and (sum(stripes), len(stripes), 0) != (layers, self.ranks, self.rank):
            raise InvalidArgument(
                f"stripes hold {sum(stripes)} layers of {len(stripes)} ranks, so layers and ranks "
                f"must be those, and rank 0; they are {layers}, {self.ranks} and {self.rank}"
            )


def is_state(spec: ModelSpec) -> bool:
    """Whether the spec has recurrent state alone, so that each of its chunks is a snapshot."""
    return not spec.layers


def state_bytes(spec: ModelSpec) -> int:
    """The size of one snapshot, or 0 if the model has no recurrent state."""
    return sum(tensor.size_bytes for tensor in spec.state)


def layer_groups(spec: ModelSpec) -> tuple[LayerGroup, ...]:
    """A snapshot is laid out as one opaque block, with a layer for each of its tensors."""
    if is_state(spec):
        return _state_groups(spec.state)
    return tuple(spec.groups) or _one_group(spec.layers, spec.kv_heads, spec.head_dim)


@lru_cache(maxsize=256)
def _one_group(layers: int, kv_heads: int, head_dim: int) -> tuple[LayerGroup]:
    """Every save and restore asks, and a group checks its fields when it is made."""
    return (LayerGroup(layers, kv_heads, head_dim),)


@lru_cache(maxsize=256)
def _state_groups(state: tuple[StateTensor, ...]) -> tuple[LayerGroup, ...]:
    return tuple(LayerGroup(1, 1, 1, block_bytes=tensor.size_bytes) for tensor in state)


def tensor_dims(group: LayerGroup) -> tuple[int, ...]:
    """The last axis of each of a layer's tensors."""
    return (group.head_dim, group.value_dim) if group.value_dim else (group.head_dim,)


def is_paged(spec: ModelSpec) -> bool:
    """Whether the spec's KV is opaque blocks, and not tensors whose axes kvtier knows."""
    return (
        bool(spec.layout)
        or spec.block_tokens > 1
        or any(group.block_bytes is not None for group in spec.groups)
    )


def layer_block_bytes(spec: ModelSpec, group: LayerGroup) -> int:
    """The bytes of `spec.block_tokens` tokens in one layer of `group`."""
    elements = spec.block_tokens * group.kv_heads * sum(tensor_dims(group))
    return group.block_bytes or elements * DTYPE_BYTES[spec.dtype]


def bytes_past(spec: ModelSpec, tokens: int, kept_tokens: int) -> Iterator[tuple[int, int]]:
    """In a chunk of `tokens`, each stretch `low..high` that holds KV past the first so many."""
    low = 0
    for group in layer_groups(spec):
        if is_paged(spec):
            rows = [tokens // spec.block_tokens * layer_block_bytes(spec, group)]
        else:
            sizes = (tokens * dim * DTYPE_BYTES[spec.dtype] for dim in tensor_dims(group))
            rows = [size for size in sizes for _ in range(group.kv_heads)]
        for size_bytes in rows * group.layers:
            yield low + size_bytes * kept_tokens // tokens, low + size_bytes
            low += size_bytes


def block_bytes(spec: ModelSpec) -> int:
    """The bytes of `spec.block_tokens` tokens in all layers, or of a state spec's snapshot."""
    return sum(group.layers * layer_block_bytes(spec, group) for group in layer_groups(spec))
