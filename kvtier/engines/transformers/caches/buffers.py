"""An attention layer's K and V, in tensors that kvtier and the model both write in place."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

SPARE_TOKENS = 256
_LEAST_SPARE_TOKENS = 16


@dataclass
class KvBuffer:
    """Holds the tokens `first..length`. It only appends, so views of it stay as they are."""

    pair: Sequence[torch.Tensor]
    window: int | None
    whole_tokens: int
    """Up to this length, the tokens behind the window are kept too."""
    first: int = 0
    length: int = 0

    @property
    def first_visible(self) -> int:
        return 0 if self.window is None else max(0, self.length - self.window + 1)

    def between(self, start: int, end: int) -> list[torch.Tensor]:
        return [side[:, :, start - self.first : end - self.first] for side in self.pair]

    def append(self, new: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Returns what the new tokens attend to."""
        start, end = self.first_visible, self.length + new[0].shape[2]
        if end - self.first > self.pair[0].shape[2]:
            if self.window is not None and end > self.whole_tokens:
                return self._slide(new, end)
            kept = self.between(self.first, self.length)
            self._move(kept, end - self.first + max(end // 4, SPARE_TOKENS))
        for side, states in zip(self.between(self.length, end), new, strict=True):
            side.copy_(states)
        self.length = end
        return self.between(start, end)

    def last_window(self) -> list[torch.Tensor]:
        return self.between(self.first_visible, self.length)

    def start_from(self, window: Sequence[torch.Tensor], length: int) -> None:
        """Hold only the last tokens of `window` that the token after `length` can see."""
        self.length = length
        self.first = self.first_visible
        tokens = length - self.first
        kept = [side[:, :, side.shape[2] - tokens :] for side in window]
        self._move(kept, tokens + min(max(tokens // 4, _LEAST_SPARE_TOKENS), SPARE_TOKENS))

    def _slide(self, new: Sequence[torch.Tensor], end: int) -> list[torch.Tensor]:
        seen = [torch.cat(parts, dim=2) for parts in zip(self.last_window(), new, strict=True)]
        self.start_from(seen, end)
        return seen

    def _move(self, kept: Sequence[torch.Tensor], tokens: int) -> None:
        self.pair = [old.new_empty((*old.shape[:2], tokens, old.shape[3])) for old in kept]
        for side, old in zip(self.pair, kept, strict=True):
            side[:, :, : old.shape[2]] = old


def attach(layer: Any, buffer: KvBuffer) -> None:
    """Replaces only the `update` of a layer of transformers, which keeps its other state."""
    layer.__class__ = _buffered_class(layer.__class__)
    layer.buffer = buffer
    if buffer.length:
        _show(layer, buffer)


def detach(layer: Any) -> None:
    """Make it the layer that transformers itself would have by now, on the same memory."""
    if vars(layer).pop("buffer", None):
        layer.__class__ = type(layer).__base__


def _update(
    layer: Any, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
) -> tuple[torch.Tensor, ...]:
    seen = layer.buffer.append((key_states, value_states))
    _show(layer, layer.buffer)
    return tuple(seen)


def _show(layer: Any, buffer: KvBuffer) -> None:
    keys, values = buffer.last_window()
    if not layer.is_initialized:
        DynamicLayer.lazy_initialization(layer, keys, values)
    layer.keys, layer.values = keys, values
    if buffer.window is not None:
        layer.cumulative_length = buffer.length


@functools.cache
def _buffered_class(ordinary: type) -> type:
    # With a `_layer_type`, transformers would register the subclass for all models.
    fields = {"update": _update, "is_croppable": False, "_layer_type": None}
    return type(ordinary.__name__, (ordinary,), fields)
