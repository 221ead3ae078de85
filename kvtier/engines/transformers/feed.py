"""Runs a part of a prompt through the model."""

import inspect
from typing import Any

import torch

from kvtier.engines.transformers.geometry import Model, unwrap


class TextFeed:
    can_split = True

    def __init__(self, model: Model, input_ids: torch.Tensor) -> None:
        self._model = unwrap(model)
        self._input_ids = input_ids.to(self._model.device)
        self._accepted = inspect.signature(self._model.forward).parameters

    def forward(self, inputs: dict[str, Any], start: int, end: int) -> Any:
        # Logits are of no use here: take them for one token, or leave the head out.
        if "logits_to_keep" in self._accepted:
            forward, options = self._model, dict[str, Any](logits_to_keep=1)
        else:
            forward, options = self._model.base_model, {}
        ids = self._input_ids[:, start:end]
        # As `generate` does. Some models count from elsewhere if left to themselves.
        if "position_ids" in self._accepted:
            options["position_ids"] = torch.arange(start, end, device=ids.device)[None]
        return forward(input_ids=ids, use_cache=True, return_dict=True, **inputs, **options)

    def boundary(self, position: int) -> int:
        return position

    def next_boundary(self, position: int) -> int:
        return position
