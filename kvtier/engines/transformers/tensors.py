"""Finds every tensor that a model computes with."""

from collections.abc import Iterator
from typing import Any

import torch

from kvtier.engines.transformers.geometry import Model, stable_rope_tokens


def named_tensors(model: Model) -> Iterator[tuple[str, torch.Tensor]]:
    """Parameters, buffers and quantisation scales. Offloaded ones are fetched one at a time."""
    # Unlike the parameters, the state has the scales of quantised weights.
    found = dict(model.named_buffers(remove_duplicate=False)) | model.state_dict(keep_vars=True)
    if stable_rope_tokens(model.config) is not None:
        # A long input leaves other frequencies there, until a short one puts these back.
        for name in [name for name in found if name.endswith("original_inv_freq")]:
            found.pop(name.removesuffix("original_inv_freq") + "inv_freq", None)
    firsts: dict[int, str] = {}
    for name, tensor in found.items():
        if not isinstance(tensor, torch.Tensor):
            yield f"{name}={tensor!r}", torch.empty(0)
        elif tensor.is_meta:
            yield name, _offloaded(model, name, tensor)
        elif (first := firsts.setdefault(id(tensor), name)) != name:
            # Tied embeddings are a large part of a small model.
            yield f"{name}={first}", torch.empty(0)
        else:
            yield name, tensor


def stamp(model: Model) -> list[tuple[object, ...]]:
    """Changes when a parameter is replaced, or is written by any way but `.data`. It reads none."""
    return [
        (name, tensor.dtype, tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version)
        for name, tensor in model.named_parameters()
        if not tensor.is_meta
    ]


def _offloaded(model: Model, name: str, placeholder: torch.Tensor) -> torch.Tensor:
    """From where accelerate's hook on the tensor's module, or on one above it, would load it."""
    parts = name.split(".")
    for depth in reversed(range(len(parts))):
        hook: Any = getattr(model.get_submodule(".".join(parts[:depth])), "_hf_hook", None)
        for each in getattr(hook, "hooks", [hook]):
            if getattr(each, "offload", False):
                tensor: torch.Tensor = each.weights_map[".".join(parts[depth:])]
                return tensor
    return placeholder
