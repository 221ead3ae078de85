"""Learns the shape of a model's KV by running it, and refuses models whose KV can't be reused."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import (
    DummyLayer,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

from kvtier import InvalidArgument, LayerGroup

Model = Any
"""A causal language model of transformers, or a PEFT model around one."""

_PROBE_TOKENS = 2
_MEDIA = {"audio", "image", "video"}
_WINDOWED_MASKS = {"create_sliding_window_causal_mask", "create_chunked_causal_mask"}


class LayerShape(NamedTuple):
    kv_heads: int
    key_dim: int
    value_dim: int
    window: int | None


@dataclass(frozen=True)
class ModelGeometry:
    layers: tuple[LayerShape | None, ...]
    """None for a layer that keeps no KV of its own."""
    dtype: torch.dtype
    device: torch.device

    @property
    def groups(self) -> list[LayerGroup]:
        shapes = (layer[:3] for layer in self.layers if layer)
        return [
            LayerGroup(len(list(run)), kv_heads, key_dim, value_dim=value_dim)
            for (kv_heads, key_dim, value_dim), run in groupby(shapes)
        ]


def unwrap(model: Model) -> Model:
    """The transformers model inside PEFT's wrapper. Its layers hold the adapters."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def check_model(model: Model) -> None:
    """Refuse what the config and the model's mode give away. Cheap enough for every call."""
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "generate"):
        raise InvalidArgument(
            f"model must be a transformers model that can generate, not {type(model).__name__}"
        )
    for name, adapter in getattr(model, "peft_config", {}).items():
        is_activated = getattr(adapter, "alora_invocation_tokens", None)
        if adapter.peft_type != "LORA" or is_activated:
            kind = "an activated LoRA" if is_activated else adapter.peft_type.value
            raise _refusal(model, f"has the adapter {name!r}, which is {kind} and not plain LoRA")
    inner = unwrap(model)
    config = inner.config
    if config.is_encoder_decoder:
        raise _refusal(model, "is an encoder-decoder model")
    if getattr(inner, "_is_stateful", False):
        raise _refusal(model, "has recurrent state")
    outputs = getattr(inner, "output_modalities", ("text",))
    if config.get_text_config(decoder=True) is not config or set(outputs) & _MEDIA:
        raise _refusal(model, "is multimodal (its text-only class may work)")
    bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    if bidirectional or getattr(config, "is_causal", None) is False:
        raise _refusal(model, "has bidirectional attention")
    if getattr(inner, "tp_size", None) or getattr(config, "distributed_config", None):
        raise _refusal(model, "is sharded over several processes")
    if inner.training:
        raise InvalidArgument(
            "the model is in training mode, where dropout changes KV; call model.eval()"
        )
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        raise InvalidArgument("autocast changes KV; load the model in the dtype that you want")


def measure(model: Model) -> ModelGeometry:
    """Configs name heads and sizes in many ways, and only the cache that comes out is sure."""
    inner = unwrap(model)
    ids = torch.ones((1, _PROBE_TOKENS), dtype=torch.long, device=inner.device)
    with torch.no_grad():
        cache = inner(input_ids=ids, use_cache=True, return_dict=True).get("cache")
    if type(cache) is not DynamicCache:
        raise _refusal(model, "keeps recurrent state, or no DynamicCache")
    layers = tuple(_shape_of(model, layer) for layer in cache.layers)
    if any(layer and layer.window for layer in layers) and _masks_no_window(inner):
        raise _refusal(model, "has a window in its config that its attention ignores")
    kinds = {(tensor.dtype, tensor.device) for tensor in _tensors(cache)}
    if len(kinds) != 1:
        raise _refusal(model, "does not keep its KV on one device, in one dtype")
    dtype, device = kinds.pop()
    if device.type not in ("cpu", "cuda"):
        raise _refusal(model, f"is on the device {device.type!r}, and not on cpu or cuda")
    return ModelGeometry(layers, dtype, device)


def stable_rope_tokens(config: Any) -> int | None:
    """The length past which rope scaling makes every token's KV depend on the total length."""
    rope = getattr(config, "rope_parameters", None) or {}
    limits = []
    for settings in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        kind = settings.get("rope_type", "")
        if "dynamic" in kind:
            limits.append(config.max_position_embeddings)
        elif kind == "longrope":
            limits.append(settings["original_max_position_embeddings"])
    return min(limits, default=None)


def _masks_no_window(model: Model) -> bool:
    """Its cache then slides while its mask does not, so KV depends on how a prompt is split.

    Only the code tells. One that builds masks of its own is taken to honour its config.
    """
    modules = (sys.modules.get(type(part).__module__) for part in model.modules())
    names = {name for module in set(modules) for name in dir(module)}
    return "create_causal_mask" in names and not names & _WINDOWED_MASKS


def _shape_of(model: Model, layer: Any) -> LayerShape | None:
    if type(layer) is DummyLayer:
        return None
    # A subclass holds more than K and V.
    if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
        raise _refusal(model, f"has recurrent or compressed state ({type(layer).__name__})")
    keys, values = layer.keys, layer.values
    if (
        layer.get_seq_length() != _PROBE_TOKENS
        or keys.ndim != 4
        or keys.shape[0] != 1
        or keys.shape[:3] != values.shape[:3]
    ):
        raise _refusal(model, "has a layer that does not keep one K and V for each token")
    window = layer.sliding_window if layer.is_sliding else None
    return LayerShape(keys.shape[1], keys.shape[3], values.shape[3], window)


def _tensors(cache: Any) -> Iterator[torch.Tensor]:
    for layer in cache.layers:
        if layer.keys is not None:
            yield from (layer.keys, layer.values)


def _refusal(model: Model, reason: str) -> InvalidArgument:
    name = type(unwrap(model)).__name__
    return InvalidArgument(f"{name} {reason}, so kvtier can't reuse its KV; use model.generate")
