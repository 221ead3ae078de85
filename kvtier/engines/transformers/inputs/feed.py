"""Runs a part of a prompt through the model."""

import inspect
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kvtier.engines.transformers.geometry import Model, unwrap
from kvtier.engines.transformers.inputs.media import TOKEN_TYPES, BatchMedia, Span


class MediaMismatch(Exception):
    """A step with media failed. Either they were divided wrongly, or the call is at fault."""


class TextFeed:
    can_split = True

    def __init__(
        self, model: Model, input_ids: torch.Tensor, token_types: torch.Tensor | None = None
    ) -> None:
        self._model = unwrap(model)
        self._token_types = token_types
        self._input_ids = input_ids.to(self._model.device)
        self._accepted = inspect.signature(self._model.forward).parameters

    def forward(self, inputs: dict[str, Any], start: int, end: int) -> Any:
        ids = self._input_ids[:, start:end]
        options = inputs | {"use_cache": True}
        # As `generate` does. Some models count from elsewhere if left to themselves.
        if "position_ids" in self._accepted:
            options["position_ids"] = torch.arange(start, end, device=ids.device)[None]
        if self._token_types is not None:
            options["token_type_ids"] = self._token_types[:, start:end].to(ids.device)
        # Logits are of no use here: take them for one token, or leave the head out.
        if takes_logits := "logits_to_keep" in self._accepted:
            options["logits_to_keep"] = 1
        if type(self._model).__module__.startswith("transformers.models."):
            forward = self._model if takes_logits else self._model.base_model
            return forward(input_ids=ids, return_dict=True, **options)
        # Other code may do part of its work anywhere, so it is called as the probe called it.
        prepared = self._model.prepare_inputs_for_generation(
            self._input_ids[:, :end],
            next_sequence_length=end - start,
            is_first_iteration=True,
            **options,
        )
        return self._model(**prepared, return_dict=True)

    def boundary(self, position: int) -> int:
        return position

    def next_boundary(self, position: int) -> int:
        return position


class MediaFeed:
    """For a class that takes images, video or audio, with or without any in the prompt."""

    def __init__(
        self,
        model: Model,
        input_ids: torch.Tensor,
        per_token: Mapping[str, torch.Tensor],
        media: BatchMedia,
        spans: Sequence[Span],
    ) -> None:
        """`per_token` has the row's types and positions."""
        self._model = unwrap(model)
        self._input_ids = input_ids
        self._per_token = per_token
        self._media = media
        self._spans = spans
        self._takes_logits = "logits_to_keep" in inspect.signature(self._model.forward).parameters

    @property
    def can_split(self) -> bool:
        return not self._spans

    def forward(self, inputs: dict[str, Any], start: int, end: int) -> Any:
        spans = [span for span in self._spans if start <= span.start < end]
        # Each class knows whether it wants these from the first token on, or from `start`.
        options = {
            name: values[..., :end]
            for name, values in self._per_token.items()
            if spans or name not in TOKEN_TYPES
        }
        if self._takes_logits:
            inputs = inputs | {"logits_to_keep": 1}
        prepared = self._model.prepare_inputs_for_generation(
            self._input_ids[:, :end],
            next_sequence_length=end - start,
            is_first_iteration=bool(spans) or not start,
            use_cache=True,
            **inputs | options | self._media.inputs(spans),
        )
        # transformers 5.19 cuts Gemma 3's types, which its mask reads by position in the prompt,
        # and leaves whole those that route ERNIE's tokens.
        for name, first in (("token_type_ids", 0), ("moe_mm_token_type_ids", start)):
            if name in options:
                prepared[name] = options[name][:, first:].to(self._model.device)
        try:
            return self._model(**prepared, return_dict=True)
        except (ValueError, IndexError, RuntimeError) as error:
            if spans:
                raise MediaMismatch(str(error)) from error
            raise

    def boundary(self, position: int) -> int:
        span = self._around(position)
        return span.start if span else position

    def next_boundary(self, position: int) -> int:
        span = self._around(position)
        return span.end if span else position

    def _around(self, position: int) -> Span | None:
        before = bisect_left(self._spans, position, key=lambda span: span.start)
        return (
            self._spans[before - 1] if before and self._spans[before - 1].end > position else None
        )
