"""Finds where a prompt's images, video and audio lie, and names each by its content."""

import hashlib
import inspect
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from transformers import GenerationMixin

from kvtier.core.media import Media
from kvtier.engines.transformers.inputs.architectures import DELIMITERS, JOINT_MODELS, is_checked
from kvtier.engines.transformers.inputs.items import INPUTS, Items, split_items

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
_ENCODER_SETTINGS = (
    "downsample_mode",
    "interpolate_pos_encoding",
    "use_audio_in_video",
    "vision_aspect_ratio",
    "vision_feature_layer",
    "vision_feature_select_strategy",
)
_KNOWN = frozenset([*TOKEN_TYPES, *_ENCODER_SETTINGS]).union(*INPUTS.values())
_VIDEO_TYPE = 2


class Span(NamedTuple):
    """Tokens of one row that are computed in one step, since they may attend to each other."""

    start: int
    end: int
    items: tuple[tuple[str, int], ...]
    """The modality and index of each item in it."""


class BatchMedia:
    """A call's inputs beside ids and mask. Positions count from the end of a row's padding."""

    def __init__(
        self, inputs: Mapping[str, Any], items: Mapping[str, Items], spans: list[list[Span]]
    ) -> None:
        self._settings = {name: inputs[name] for name in _ENCODER_SETTINGS if name in inputs}
        self._items = items
        self.spans = spans

    def inputs(self, spans: Iterable[Span]) -> dict[str, Any]:
        """What the model needs to encode these spans, which follow each other in one row."""
        inputs = dict(self._settings)
        held = [item for span in spans for item in span.items]
        for modality, items in self._items.items():
            if indexes := [index for kind, index in held if kind == modality]:
                inputs |= items.select(min(indexes), max(indexes) + 1)
        return inputs

    def name(self, span: Span, per_token: Mapping[str, torch.Tensor]) -> Media:
        """`per_token` has the row's types and positions."""
        parts: list[Any] = sorted(self._settings.items())
        parts += [(key, per_token[key][..., span.start : span.end]) for key in sorted(per_token)]
        for modality, index in span.items:
            parts += self._items[modality].content(index)
        return Media(span.start, span.end, _digest(parts))


def takes_media(model: Any) -> bool:
    names = inspect.signature(model.forward).parameters
    is_composite = model.config.get_text_config(decoder=True) is not model.config
    return is_composite or any(word in name for name in names for word in ("pixel", "image"))


def placeholder_ids(config: Any) -> dict[str, int]:
    found = {modality: getattr(config, f"{modality}_token_id", None) for modality in INPUTS}
    return {modality: token for modality, token in found.items() if isinstance(token, int)}


def locate_media(
    model: Any, input_ids: torch.Tensor, padding: list[int], inputs: Mapping[str, Any]
) -> BatchMedia | None:
    """None where it is not known which tokens the inputs affect, or the last token is one."""
    if not _is_understood(model, inputs):
        return None
    config, ids, width = model.config, input_ids.cpu(), input_ids.shape[1]
    is_real = torch.arange(width) >= torch.tensor(padding)[:, None]
    masks = {name: mask & is_real for name, mask in _placeholders(config, ids, inputs).items()}
    found: list[list[Span]] = [[] for _ in padding]
    for block in _blocks(config, ids, inputs):
        for row, start, end in _runs(block & is_real):
            found[row].append(Span(start - padding[row], end - padding[row], ()))
    items = {}
    for modality, names in INPUTS.items():
        if not (tensors := {name: inputs[name] for name in names if name in inputs}):
            continue
        if modality not in masks or not masks[modality].any():
            return None
        runs = [end - start for _, start, end in _runs(masks[modality])]
        items[modality] = split_items(tensors, runs, is_nested=_is_nested(model, tensors))
        places = masks[modality].nonzero()
        for index, (first, last) in enumerate(pairwise([0, *accumulate(items[modality].tokens)])):
            (row, start), (last_row, end) = places[[first, last - 1]].tolist()
            if row != last_row:
                return None
            pad = padding[row]
            found[row].append(Span(start - pad, end + 1 - pad, ((modality, index),)))
    spans = [_merged(row, is_joint=config.model_type in JOINT_MODELS) for row in found]
    for row_spans, pad in zip(spans, padding, strict=True):
        # `generate` computes the last token, and is given no media.
        if any(not span.items or span.end + pad == width for span in row_spans):
            return None
    return BatchMedia(inputs, items, spans)


def type_changes(types: torch.Tensor) -> list[Media]:
    """Names a text model's token types by where they change, so that a reply adds none."""
    values, counts = torch.unique_consecutive(types.flatten(), return_counts=True)
    starts = [0, *accumulate(counts.tolist())]
    return [
        Media(start, start + 1, b"token type %d" % value)
        for start, value in zip(starts, values.tolist(), strict=False)
    ]


def _is_understood(model: Any, inputs: Mapping[str, Any]) -> bool:
    has_own_generate = type(model).generate is not GenerationMixin.generate
    if is_checked(model) and not has_own_generate:
        return inputs.keys() <= _KNOWN
    # Such code may switch adapters by its inputs.
    if hasattr(model, "peft_config") and (has_own_generate or model.is_remote_code()):
        return False
    return inputs.keys() <= set(TOKEN_TYPES)


def _blocks(config: Any, ids: torch.Tensor, inputs: Mapping[str, Any]) -> list[torch.Tensor]:
    """Masks whose runs can't be cut, and may reach past an item's placeholders."""
    blocks = [inputs[name].cpu() != 0 for name in inputs.keys() & TOKEN_TYPES]
    if names := DELIMITERS.get(config.model_type):
        tokens = [*placeholder_ids(config).values(), *(getattr(config, name) for name in names)]
        blocks.append(torch.isin(ids, torch.hstack([torch.tensor(one) for one in tokens])))
    return blocks


def _placeholders(
    config: Any, ids: torch.Tensor, inputs: Mapping[str, Any]
) -> dict[str, torch.Tensor]:
    masks = {modality: ids == token for modality, token in placeholder_ids(config).items()}
    if "image" in masks and "mm_token_type_ids" in inputs:
        # GLM writes a video's frames with the image token.
        frames = masks["image"] & (inputs["mm_token_type_ids"].cpu() == _VIDEO_TYPE)
        if frames.any():
            masks |= {"image": masks["image"] & ~frames, "video": frames}
    return masks


def _is_nested(model: Any, tensors: Mapping[str, Any]) -> bool:
    """Idefics and SmolVLM take [rows, images, channels, height, width]."""
    has_mask = "pixel_attention_mask" in inspect.signature(model.forward).parameters
    return has_mask and getattr(tensors.get("pixel_values"), "ndim", 0) == 5


def _runs(mask: torch.Tensor) -> list[tuple[int, int, int]]:
    """The row, start and end of each run of True."""
    edges = torch.nn.functional.pad(mask, (1, 1)).diff(dim=1).nonzero().tolist()
    return [
        (row, start, end) for (row, start), (_, end) in zip(edges[::2], edges[1::2], strict=True)
    ]


def _merged(spans: list[Span], *, is_joint: bool) -> list[Span]:
    merged: list[Span] = []
    for span in sorted(spans):
        if merged and (is_joint or span.start < merged[-1].end):
            last = merged[-1]
            merged[-1] = Span(last.start, max(last.end, span.end), last.items + span.items)
        else:
            merged.append(span)
    return merged


def _digest(parts: list[Any]) -> bytes:
    """Images come from users, so no two may be made to collide."""
    digest = hashlib.sha256()
    pending = list(parts)
    while pending:
        part = pending.pop()
        if isinstance(part, list | tuple):
            digest.update(b"[%d]" % len(part))
            pending += part
        elif hasattr(part, "shape"):
            tensor = torch.as_tensor(part).detach().cpu()
            digest.update(f"<{tensor.dtype}{list(tensor.shape)}>".encode())
            digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            digest.update(f"({part!r})".encode())
    return digest.digest()
