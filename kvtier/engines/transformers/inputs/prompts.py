"""Takes a call's padded batch apart into prompts, each with all that decides its KV."""

import functools
import inspect
import logging
from typing import Any, NamedTuple

import torch

from kvtier.core.media import Media
from kvtier.engines.transformers.geometry import Model, unwrap
from kvtier.engines.transformers.inputs.architectures import is_causal_with, is_checked
from kvtier.engines.transformers.inputs.feed import MediaFeed, TextFeed
from kvtier.engines.transformers.inputs.media import (
    TOKEN_TYPES,
    locate_media,
    takes_media,
    type_changes,
)
from kvtier.engines.transformers.inputs.request import GenerateRequest

log = logging.getLogger(__name__)


class Prompt(NamedTuple):
    tokens: torch.Tensor
    media: list[Media]
    feed: TextFeed | MediaFeed


class Prompts(NamedTuple):
    rows: list[Prompt]
    inputs: dict[str, Any]
    """What `generate` still needs, once all but the last token of each row is in its cache."""


def split_prompts(request: GenerateRequest) -> Prompts | None:
    """None if the inputs can't be tied to tokens, so that no KV of this call can be named."""
    model, types = unwrap(request.model), request.inputs.get("token_type_ids")
    prompts = _with_media(request) if takes_media(model) else _text_only(request)
    if prompts and (types is None or is_checked(model) or is_causal_with(model, types)):
        return prompts
    _warn_once(type(model).__name__, ", ".join(sorted(request.inputs)))
    return None


@functools.cache
def _warn_once(model_class: str, inputs: str) -> None:
    log.warning(
        "a call of %s reuses and stores no KV: it is not known which tokens depend on %s",
        model_class,
        inputs or "its adapters",
    )


def _text_only(request: GenerateRequest) -> Prompts:
    rows = []
    for row, pad in enumerate(request.padding):
        ids = request.input_ids[row : row + 1, pad:]
        types = request.inputs.get("token_type_ids")
        types = None if types is None else types[row : row + 1, pad:]
        changes = [] if types is None else type_changes(types)
        rows.append(Prompt(ids[0].cpu(), changes, TextFeed(request.model, ids, types)))
    return Prompts(rows, request.inputs)


def _with_media(request: GenerateRequest) -> Prompts | None:
    model = unwrap(request.model)
    media = locate_media(model, request.input_ids, request.padding, request.inputs)
    if media is None:
        return None
    rows, positions = [], []
    for row, (pad, spans) in enumerate(zip(request.padding, media.spans, strict=True)):
        ids = request.input_ids[row : row + 1, pad:]
        types = request.inputs.keys() & TOKEN_TYPES
        per_token = {name: request.inputs[name][row : row + 1, pad:] for name in types}
        if "position_ids" in inspect.signature(model.forward).parameters:
            # Row by row, since some models number the images of a whole batch.
            positions.append(_positions(model, ids, [0], per_token | media.inputs(spans)))
            per_token["position_ids"] = positions[-1]
        names = [media.name(span, per_token) for span in spans]
        rows.append(Prompt(ids[0].cpu(), names, MediaFeed(model, ids, per_token, media, spans)))
    if not positions:
        return Prompts(rows, {})
    # This leaves the model's `rope_deltas` as `generate` would, for a caller who goes on.
    joined = _positions(model, request.input_ids, request.padding, request.inputs).clone()
    for row, (pad, own) in enumerate(zip(request.padding, positions, strict=True)):
        joined[..., row : row + 1, pad:] = own
    return Prompts(rows, {"position_ids": joined})


def _positions(
    model: Model, ids: torch.Tensor, padding: list[int], inputs: dict[str, Any]
) -> torch.Tensor:
    """As for an empty cache. Given one, M-RoPE models go on from the last prompt that they saw."""
    mask = torch.arange(ids.shape[1]) >= torch.tensor(padding)[:, None]
    inputs = inputs | {"attention_mask": mask.long().to(ids.device)}
    positions: torch.Tensor = model._prepare_position_ids_for_generation(ids, inputs)
    return positions
