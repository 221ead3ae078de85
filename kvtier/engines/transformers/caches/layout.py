"""Which parts of a model's cache are runs of tokens, and which are state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from kvtier.engines.transformers.caches.tree import Path, leaves, rebuild

_APPENDING = (DynamicLayer.update, DynamicSlidingWindowLayer.update)
_NOT_PER_TOKEN = "has a layer that does not keep one K and V for each token"


class Unsupported(Exception):
    """Its text completes a sentence that begins with the model's name."""


class TensorShape(NamedTuple):
    """Of one row."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Run(NamedTuple):
    """A tensor of `[rows, heads, tokens, dim]`."""

    heads: int
    dim: int
    dtype: torch.dtype


class Attention(NamedTuple):
    layer: int
    pair: tuple[Run, Run]
    window: int | None


class Stream(NamedTuple):
    """A tensor of `[rows, entries, dim]` beside K and V: an indexer's keys, or compressed KV."""

    path: Path
    dim: int
    dtype: torch.dtype
    group_tokens: int
    """The tokens that make one entry."""


class Attribute(NamedTuple):
    """State that a model keeps on one of its modules, and not in its cache."""

    module: torch.nn.Module
    name: str


@dataclass(frozen=True)
class CacheLayout:
    keyword: str
    """What `forward` and `generate` call the cache."""
    takes_mask: bool
    empty: Any
    """The cache that `generate` starts with. None if the model makes its own."""
    template: Any
    """A cache in use, with None for all that is listed below."""
    attention: tuple[Attention, ...]
    streams: tuple[Stream, ...]
    state: Mapping[Path, TensorShape]
    attributes: Mapping[Attribute, TensorShape]
    counters: Mapping[Path, Any]
    """Each holds the number of tokens, as an int or in a tensor like the one given."""
    device: torch.device

    @property
    def has_state(self) -> bool:
        """Whether it can go on only from a snapshot, even with the KV of every token."""
        is_compressed = any(stream.group_tokens > 1 for stream in self.streams)
        return bool(self.state or self.attributes or is_compressed)

    @property
    def window_tokens(self) -> int:
        """The longest window, or 0."""
        return max((layer.window or 0 for layer in self.attention), default=0)


class Sample(NamedTuple):
    """A cache after so many tokens."""

    cache: Any
    tokens: int


def shape_of(tensor: torch.Tensor) -> TensorShape:
    return TensorShape(tuple(tensor.shape), tensor.dtype)


def classify(
    keyword: str,
    takes_mask: bool,
    empty: Any,
    samples: Sequence[Sample],
    group_tokens: Mapping[Path, int],
    attributes: Mapping[Attribute, TensorShape],
) -> CacheLayout:
    """Sorts each value by how it differs between samples of several lengths and contents."""
    found = [dict(leaves(sample.cache)) for sample in samples]
    if any(one.keys() != found[0].keys() for one in found):
        raise Unsupported("has a cache whose fields change from step to step")
    lengths = [sample.tokens for sample in samples]
    attention = _attention_layers(samples)
    if empty is None and any(layer.window for layer in attention):
        raise Unsupported("has a window in a cache class of its own")
    pairs = {("layers", one.layer, side) for one in attention for side in ("keys", "values")}
    streams, state, counters, devices = [], {}, {}, set()
    for path, first in found[0].items():
        values = [one[path] for one in found]
        if _counts(values, lengths):
            counters[path] = first
        elif not all(isinstance(value, torch.Tensor) for value in values):
            if any(isinstance(value, torch.Tensor) or value != first for value in values):
                raise Unsupported(f"has a cache field that kvtier can't store ({_name(path)})")
        elif first.ndim or any(value != first for value in values):
            devices.add(first.device)
            if path in group_tokens or (path not in pairs and _grows(values, lengths)):
                streams.append(Stream(path, first.shape[2], first.dtype, group_tokens.get(path, 1)))
            elif path not in pairs and len(set(map(shape_of, values))) > 1:
                raise Unsupported(f"has state that changes its size ({_name(path)})")
            elif path not in pairs and first.numel():
                state[path] = shape_of(first)
    if not devices:
        raise Unsupported("keeps no cache")
    if len(devices) > 1:
        raise Unsupported("does not keep its KV on one device")
    varying = dict.fromkeys([*pairs, *(stream.path for stream in streams), *state, *counters])
    template = rebuild(samples[0].cache, varying)
    parts = attention, tuple(streams), state, attributes, counters
    return CacheLayout(keyword, takes_mask, empty, template, *parts, devices.pop())


def _attention_layers(samples: Sequence[Sample]) -> tuple[Attention, ...]:
    """Without those that text leaves empty, such as cross-attention or layers that share KV."""
    found = []
    for index, layer in enumerate(getattr(samples[0].cache, "layers", ())):
        if not isinstance(layer, DynamicLayer) or layer.keys is None or layer.values is None:
            continue
        if type(layer).update not in _APPENDING:
            raise Unsupported(f"has a cache layer with its own rules ({type(layer).__name__})")
        if (
            any(one.cache.layers[index].get_seq_length() != one.tokens for one in samples)
            or layer.keys.ndim != 4
            or layer.keys.shape[0] != 1
            or layer.keys.shape[:3] != layer.values.shape[:3]
        ):
            raise Unsupported(_NOT_PER_TOKEN)
        key, value = (Run(t.shape[1], t.shape[3], t.dtype) for t in (layer.keys, layer.values))
        window = layer.sliding_window if isinstance(layer, DynamicSlidingWindowLayer) else None
        found.append(Attention(index, (key, value), window))
    return tuple(found)


def _counts(values: list[Any], lengths: list[int]) -> bool:
    def is_integer(value: Any) -> bool:
        if isinstance(value, torch.Tensor):
            return value.numel() == 1 and not value.is_floating_point()
        return isinstance(value, int)

    return all(map(is_integer, values)) and list(map(int, values)) == lengths


def _grows(values: list[torch.Tensor], lengths: list[int]) -> bool:
    dim = values[0].shape[-1:]
    return [value.shape for value in values] == [(1, length, *dim) for length in lengths]


def _name(path: Path) -> str:
    return ".".join(map(str, path))
