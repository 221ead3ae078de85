"""Runs a batch row by row, for a model whose caches can't be joined."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch.nn.functional import pad

from kvtier import InvalidArgument
from kvtier.engines.transformers.geometry import unwrap
from kvtier.engines.transformers.inputs.media import TOKEN_TYPES, locate_media, takes_media
from kvtier.engines.transformers.inputs.request import GenerateRequest

# These are written for the whole batch, and may keep state from step to step.
_CALLBACKS = ("logits_processor", "prefix_allowed_tokens_fn", "stopping_criteria", "streamer")


def rows_apart(request: GenerateRequest, reason: str) -> list[GenerateRequest]:
    """A request for each row, with no padding. `reason` says why the model needs that."""
    model, media = unwrap(request.model), None
    obstacles = [name for name in _CALLBACKS if request.options.get(name)]
    if request.copies > 1:
        obstacles.append("num_beams" if request.has_beams else "num_return_sequences")
    if takes_media(model):
        media = locate_media(model, request.input_ids, request.padding, request.inputs)
        if media is None:
            obstacles.append("media that can't be divided among rows")
    if obstacles:
        raise InvalidArgument(
            f"{type(model).__name__} {reason}, so its rows run one after another, which rules out "
            f"{obstacles[0]}; pass one row with no padding and one reply, or use model.generate"
        )
    requests = []
    for row, padding in enumerate(request.padding):
        ids = request.input_ids[row : row + 1, padding:]
        options = request.options | {"attention_mask": torch.ones_like(ids)}
        for name in request.inputs.keys() & TOKEN_TYPES:
            options[name] = request.inputs[name][row : row + 1, padding:]
        if media:
            options |= media.inputs(media.spans[row])
        if request.setting("max_length") and not request.setting("max_new_tokens"):
            options["max_length"] = request.setting("max_length") - padding
        requests.append(GenerateRequest(request.model, request.session_ids[row], ids, options))
    return requests


def join_outputs(request: GenerateRequest, outputs: Sequence[Any]) -> Any:
    """As from one `generate`, but with no cache, and with scores of zero after a row's end."""
    is_plain = isinstance(outputs[0], torch.Tensor)
    width = request.input_ids.shape[1]
    replies = [
        (output if is_plain else output.sequences)[:, width - padding :]
        for output, padding in zip(outputs, request.padding, strict=True)
    ]
    longest = max(reply.shape[1] for reply in replies)
    filled = [pad(one, (0, longest - one.shape[1]), value=request.filler) for one in replies]
    sequences = torch.cat([request.input_ids, torch.cat(filled)], dim=1)
    if is_plain:
        return sequences
    steps = {}
    for name in outputs[0].keys() & {"logits", "scores"}:
        zeros = torch.zeros_like(outputs[0][name][0])
        by_step = zip_longest(*(output[name] for output in outputs), fillvalue=zeros)
        steps[name] = tuple(torch.cat(step) for step in by_step)
    return type(outputs[0])(sequences=sequences, **steps)
