"""One turn's KV, in tensors that kvtier and the model both write in place."""

import inspect
from typing import Any

import torch
from transformers.cache_utils import (
    DummyLayer,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

from kvtier.engines.transformers.geometry import LayerShape, Model, ModelGeometry, unwrap

_SPARE_TOKENS = 256
# After a prefix, attention takes a mask of new tokens by all tokens, which this keeps small.
_STEP_TOKENS = 4096


class _Layer(DynamicLayer):  # type: ignore[no-untyped-call]
    """Keeps every token, also behind a sliding window, so that any prefix can be restored."""

    is_croppable = False

    def __init__(self, shape: LayerShape, geometry: ModelGeometry, tokens: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.window = shape.window
        self.is_sliding = shape.window is not None
        self.device = geometry.device
        self.is_initialized = True
        self.pair = [
            torch.empty((1, shape.kv_heads, tokens, dim), dtype=geometry.dtype, device=self.device)
            for dim in (shape.key_dim, shape.value_dim)
        ]
        self.seek(0)

    def seek(self, length: int) -> None:
        self.length = length
        self.keys, self.values = self.between(self._first_visible, length)

    def between(self, start: int, end: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.pair[0][:, :, start:end], self.pair[1][:, :, start:end]

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        first, end = self._first_visible, self.length + key_states.shape[2]
        if end > self.pair[0].shape[2]:
            self._grow(end + max(end // 4, _SPARE_TOKENS))
        keys, values = self.between(self.length, end)
        keys.copy_(key_states)
        values.copy_(value_states)
        self.seek(end)
        return self.between(first, end)

    def get_seq_length(self) -> int:
        return self.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length - self._first_visible, self._first_visible

    def get_max_length(self) -> int:
        return self.window or -1

    def ordinary(self) -> Any:
        """The layer that transformers itself would have by now, on the same memory."""
        layer: Any
        if self.window is None:
            layer = DynamicLayer()  # type: ignore[no-untyped-call]
        else:
            layer = DynamicSlidingWindowLayer(self.window)
            layer.cumulative_length = self.length
        layer.lazy_initialization(self.keys, self.values)
        layer.keys, layer.values = self.keys, self.values
        return layer

    @property
    def _first_visible(self) -> int:
        return 0 if self.window is None else max(0, self.length - self.window + 1)

    def _grow(self, tokens: int) -> None:
        for side, old in enumerate(self.pair):
            self.pair[side] = old.new_empty((1, old.shape[1], tokens, old.shape[3]))
            self.pair[side][:, :, : self.length] = old[:, :, : self.length]


class TurnCache:
    """The tensors hold the whole prompt from the start, so they never move during a restore."""

    def __init__(
        self,
        model: Model,
        geometry: ModelGeometry,
        input_ids: torch.Tensor,
        step_tokens: int | None,
    ) -> None:
        self._model = unwrap(model)
        self._input_ids = input_ids.to(self._model.device)
        self._step_tokens = step_tokens
        tokens = input_ids.shape[1] + _SPARE_TOKENS
        self.cache: Any = DynamicCache()
        self.cache.layer_class_to_replicate = None
        self.cache.layers = [
            _Layer(shape, geometry, tokens) if shape else DummyLayer()  # type: ignore[no-untyped-call]
            for shape in geometry.layers
        ]
        self._layers = [layer for layer in self.cache.layers if isinstance(layer, _Layer)]

    @property
    def length(self) -> int:
        return min(layer.length for layer in self._layers)

    def kv(self, tokens: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return [layer.between(0, tokens) for layer in self._layers]

    def seek(self, length: int) -> None:
        """Have the model go on after the first `length` tokens."""
        for layer in self._layers:
            layer.seek(length)

    @torch.no_grad()
    def prefill(self, start: int, end: int) -> None:
        """Reads the KV before `start`, writes that of `start..end`, and touches nothing later."""
        self.seek(start)
        accepted = inspect.signature(self._model.forward).parameters
        # Logits are of no use here: take them for one token, or leave the head out.
        if "logits_to_keep" in accepted:
            forward, options = self._model, dict[str, Any](logits_to_keep=1)
        else:
            forward, options = self._model.base_model, {}
        step = self._step_tokens or (_STEP_TOKENS if start else max(end, 1))
        for first in range(start, end, step):
            ids = self._input_ids[:, first : min(first + step, end)]
            # As `generate` does. Some models count from elsewhere if left to themselves.
            if "position_ids" in accepted:
                positions = torch.arange(first, first + ids.shape[1], device=ids.device)
                options["position_ids"] = positions[None]
            forward(input_ids=ids, cache=self.cache, use_cache=True, **options)

    def finish(self) -> None:
        """Make `cache` an ordinary one, which a caller may crop, reorder or continue."""
        self.cache.layers = [
            layer.ordinary() if isinstance(layer, _Layer) else layer for layer in self.cache.layers
        ]
