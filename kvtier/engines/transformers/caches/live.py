"""The cache that a model runs on: built from runs and a snapshot, and taken apart into them."""

import inspect
import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad
from transformers import GenerationMixin

from kvtier.engines.transformers.caches import streams
from kvtier.engines.transformers.caches.buffers import KvBuffer, attach, detach
from kvtier.engines.transformers.caches.layout import Attention, CacheLayout, Run, shape_of
from kvtier.engines.transformers.caches.tree import Path, leaf_at, leaves, rebuild

Runs = list[list[torch.Tensor]]

_GENERATE_KEYWORD = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)


class Snapshot(NamedTuple):
    state: list[torch.Tensor]
    windows: list[tuple[torch.Tensor, int]]
    """Views of each window's K and V, with the tokens that a full window has."""

    def tensors(self, *, is_long: bool) -> list[torch.Tensor]:
        windows = self.windows if is_long else []
        full = [pad(side, (0, 0, tokens - side.shape[2], 0)) for side, tokens in windows]
        return [tensor.contiguous() for tensor in (*self.state, *full)]


class LiveCache:
    def __init__(self, layout: CacheLayout, buffers: Sequence[KvBuffer]) -> None:
        """It has no cache until `seek` or `assemble`."""
        self.layout = layout
        self.buffers = buffers
        self.cache: Any = None
        self._stream_runs: list[torch.Tensor] = []

    @classmethod
    def allocate(cls, layout: CacheLayout, tokens: int, whole_tokens: int) -> "LiveCache":
        """With room for `tokens`, so that nothing moves during a restore.

        Windowed layers keep every token until there are more than `whole_tokens`.
        """

        def empty(run: Run, count: int) -> torch.Tensor:
            shape = (1, run.heads, count, run.dim)
            return torch.empty(shape, dtype=run.dtype, device=layout.device)

        def buffer(layer: Attention) -> KvBuffer:
            count = min(tokens, whole_tokens) if layer.window else tokens
            return KvBuffer([empty(run, count) for run in layer.pair], layer.window, whole_tokens)

        live = cls(layout, [buffer(layer) for layer in layout.attention])
        live._stream_runs = [empty(streams.run_of(stream), tokens) for stream in layout.streams]
        return live

    @property
    def length(self) -> int | None:
        """None for a cache that does not count its tokens."""
        if self.buffers:
            return min(buffer.length for buffer in self.buffers)
        if self.cache is None:
            return 0
        return min((int(leaf_at(self.cache, path)) for path in self.layout.counters), default=None)

    @property
    def is_whole(self) -> bool:
        """Whether it still has the tokens behind its windows."""
        return not any(buffer.first for buffer in self.buffers)

    def inputs(self, length: int) -> dict[str, Any]:
        """What the model needs to go on after `length` tokens."""
        if self.cache is None:
            return {}
        # Masks and `generate` ask the first layer for the length, and it may count nothing.
        if self.buffers and _stated_length(self.cache) != length:
            self.cache.layers[0].get_seq_length = self._layers()[0].get_seq_length
        return {self.layout.keyword: self.cache}

    def last_step_inputs(self, length: int, rows: int = 1) -> dict[str, Any]:
        """For `generate`, which passes over cached tokens only given their count and a mask."""
        inputs = self.inputs(length)
        counted = {"get_seq_length": lambda *_: length, "is_compileable": False}
        if inputs and self.layout.keyword not in ("cache", "past_key_values"):
            inputs[_GENERATE_KEYWORD] = types.SimpleNamespace(**counted)
        elif inputs and _stated_length(self.cache) != length:
            vars(self.cache).update(counted)
        if not (self.layout.takes_mask and self.buffers):
            # Without attention there is no padding left to mask, and Mamba would apply the
            # whole prompt's mask to the one token.
            shape, device = (rows, length + 1), self.layout.device
            inputs["attention_mask"] = torch.ones(shape, dtype=torch.long, device=device)
        return inputs

    def destinations(self, tokens: int, *, is_long: bool) -> Runs:
        """Where a restore puts its runs, for `seek`."""
        return [*self._pairs(tokens, is_long), *([run[:, :, :tokens]] for run in self._stream_runs)]

    def seek(self, length: int, snapshot: Iterable[torch.Tensor] = ()) -> None:
        """Go on after the first `length` tokens of the runs. It takes the snapshot's tensors."""
        layout, tensors = self.layout, iter(snapshot)
        for buffer in self.buffers:
            buffer.length = length
        if not length:
            for module, name in layout.attributes:
                setattr(module, name, None)
            self.cache = rebuild(layout.empty, {})
            self._attach()
            return
        values = {path: next(tensors).view(one.shape) for path, one in layout.state.items()}
        for (module, name), one in layout.attributes.items():
            setattr(module, name, next(tensors).view(one.shape))
        for stream, run in zip(layout.streams, self._stream_runs, strict=True):
            last = next(tensors) if stream.group_tokens > 1 else None
            values[stream.path] = streams.from_run(stream, run, length, last)
        if windows := list(tensors):
            for index, buffer in enumerate(buffer for buffer in self.buffers if buffer.window):
                buffer.start_from(windows[2 * index : 2 * index + 2], length)
        self.assemble(length, values)

    def assemble(self, length: int, values: dict[Path, torch.Tensor]) -> None:
        """Make a cache of the buffers, with `values` as its state and streams."""
        counters = {
            path: length if isinstance(like, int) else torch.full_like(like, length)
            for path, like in self.layout.counters.items()
        }
        self.cache = rebuild(self.layout.template, values | counters)
        self._attach()

    def advance(self, output: Any) -> None:
        """Call it after each `forward`, since the first may have made the cache."""
        if self.cache is None:
            self.cache = output[self.layout.keyword]
            for layer, buffer in zip(self._layers(), self.buffers, strict=True):
                buffer.append((layer.keys, layer.values))
            self._attach()

    def store_streams(self, start: int, end: int) -> None:
        """Copy what the model has added to its streams to where a restore puts them."""
        for stream, run in zip(self.layout.streams, self._stream_runs, strict=True):
            entries = leaf_at(self.cache, stream.path)
            run[:, :, start:end] = streams.to_run(stream, entries, end)[:, :, start:]

    def runs(self, length: int, *, is_long: bool) -> Runs:
        others = [
            [streams.to_run(stream, leaf_at(self.cache, stream.path), length)]
            for stream in self.layout.streams
        ]
        return [*self._pairs(length, is_long), *others]

    def snapshot(self, length: int) -> Snapshot:
        """`length` may lie in the past only if the layout has no state, and the cache is whole."""
        layout = self.layout
        found = [leaf_at(self.cache, path) for path in layout.state]
        found += [getattr(module, name) for module, name in layout.attributes]
        state = [tensor.reshape(tensor.shape or 1).clone() for tensor in found]
        state += [
            streams.carried(stream, leaf_at(self.cache, stream.path), length)
            for stream in layout.streams
            if stream.group_tokens > 1
        ]
        windows = [
            (side, buffer.window - 1)
            for buffer in self.buffers
            if buffer.window
            for side in buffer.between(max(0, length - buffer.window + 1), length)
        ]
        return Snapshot(state, windows)

    def release(self) -> None:
        """Make `cache` an ordinary one, which a caller may crop, reorder or continue."""
        for layer in self._layers():
            detach(layer)
        for owner in (self.cache, *getattr(self.cache, "layers", ())[:1]):
            getattr(owner, "__dict__", {}).pop("get_seq_length", None)

    def fits_layout(self) -> bool:
        """Whether the released cache has nothing that the probe's few tokens did not bring out."""
        layout, template = self.layout, dict(leaves(self.layout.template))
        listed = {*layout.counters, *(stream.path for stream in layout.streams)}
        listed |= {("layers", one.layer, s) for one in layout.attention for s in ("keys", "values")}
        for path, value in leaves(self.cache):
            like = template.get(path)
            if path in listed:
                continue
            if isinstance(value, torch.Tensor):
                expected = shape_of(like) if isinstance(like, torch.Tensor) else None
                if shape_of(value) != layout.state.get(path, expected):
                    return False
            elif path in template and (isinstance(like, torch.Tensor) or value != like):
                return False
        return True

    def _pairs(self, tokens: int, is_long: bool) -> Runs:
        return [one.between(0, tokens) for one in self.buffers if not (is_long and one.window)]

    def _layers(self) -> list[Any]:
        if self.cache is None:
            return []
        return [self.cache.layers[layer.layer] for layer in self.layout.attention]

    def _attach(self) -> None:
        for layer, buffer in zip(self._layers(), self.buffers, strict=False):
            attach(layer, buffer)


def _stated_length(cache: Any) -> int | None:
    try:
        return int(cache.get_seq_length())
    except (AttributeError, ValueError):
        return None
