"""Gives the shape of a model's KV, and refuses models whose KV can't be reused."""

import dataclasses
import sys
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch

from kvtier import InvalidArgument, LayerGroup, ModelSpec
from kvtier.engines.transformers.caches.layout import CacheLayout, Unsupported
from kvtier.engines.transformers.caches.parts import run_shapes, state_shapes
from kvtier.engines.transformers.caches.probe import probe

Model = Any
"""A causal language model of transformers, or a PEFT model around one."""

_MEDIA = {"audio", "image", "video"}
_WINDOWED_MASKS = {"create_sliding_window_causal_mask", "create_chunked_causal_mask"}
# A session soon has this many snapshots, so up to as many windows its tokens are the fewer bytes.
_SHORT_WINDOWS = 6
_LEAST_SHORT_TOKENS = 256


@dataclass(frozen=True)
class ModelGeometry:
    layout: CacheLayout
    dtype: torch.dtype
    """The narrowest of the runs. kvtier is given the bits of the others as this."""
    steps_singly: bool
    batch_refusal: str | None
    """Why rows can't be run together, as the rest of a sentence that begins with the model."""

    @property
    def short_tokens(self) -> int:
        """The length up to which windowed layers are kept for every token."""
        window = self.layout.window_tokens
        return max(_SHORT_WINDOWS * window, _LEAST_SHORT_TOKENS) if window else sys.maxsize

    def spec_fields(self, *, is_long: bool = False) -> dict[str, Any]:
        shapes = (
            (runs[0].heads, *(run.dim * run.dtype.itemsize // self.dtype.itemsize for run in runs))
            for runs in run_shapes(self.layout, is_long=is_long)
        )
        groups = [
            LayerGroup(len(list(same)), kv_heads, key_dim, value_dim=sum(value_dim))
            for (kv_heads, key_dim, *value_dim), same in groupby(shapes)
        ]
        return {
            "layers": sum(group.layers for group in groups),
            "kv_heads": groups[0].kv_heads if groups else 0,
            "head_dim": groups[0].head_dim if groups else 0,
            "dtype": str(self.dtype),
            "groups": groups,
            "state": state_shapes(self.layout, is_long=is_long),
        }

    def long_spec(self, short: ModelSpec) -> ModelSpec | None:
        """For conversations past `short_tokens`. None for a model without windows."""
        if not self.layout.window_tokens:
            return None
        return dataclasses.replace(short, **self.spec_fields(is_long=True))


def unwrap(model: Model) -> Model:
    """The model inside PEFT's wrapper or torch.compile's. Its layers hold the adapters."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    return getattr(inner, "_orig_mod", inner)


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
    if set(getattr(inner, "output_modalities", ("text",))) & _MEDIA:
        raise _refusal(model, "generates more than text (its text-only class may work)")
    text = config.get_text_config(decoder=True)
    bidirectional = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    if bidirectional or getattr(text, "is_causal", None) is False:
        raise _refusal(model, "has bidirectional attention")
    if getattr(inner, "tp_size", None) or getattr(config, "distributed_config", None):
        raise _refusal(model, "is sharded over several processes")
    # An adapter that is added to a model in eval mode may bring dropout that is not.
    dropouts = (part for part in inner.modules() if isinstance(part, torch.nn.Dropout))
    if inner.training or any(dropout.training and dropout.p for dropout in dropouts):
        raise InvalidArgument(
            "the model is in training mode, where dropout changes KV; call model.eval()"
        )


def measure(model: Model) -> ModelGeometry:
    inner = unwrap(model)
    try:
        layout, steps_singly, batch_refusal = probe(inner)
    except Unsupported as error:
        raise _refusal(model, str(error)) from error.__cause__
    if layout.window_tokens and _masks_no_window(inner):
        raise _refusal(model, "has a window in its config that its attention ignores")
    if layout.device.type not in ("cpu", "cuda"):
        raise _refusal(model, f"is on the device {layout.device.type!r}, and not on cpu or cuda")
    dtypes = [run.dtype for runs in run_shapes(layout, is_long=False) for run in runs]
    dtype = min(dtypes, key=lambda one: one.itemsize, default=inner.dtype)
    return ModelGeometry(layout, dtype, steps_singly, batch_refusal)


def stable_rope_tokens(config: Any) -> int | None:
    """The length past which rope scaling makes every token's KV depend on the total length."""
    config = config.get_text_config(decoder=True)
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


def _refusal(model: Model, reason: str) -> InvalidArgument:
    name = type(unwrap(model)).__name__
    return InvalidArgument(f"{name} {reason}, so kvtier can't reuse its KV; use model.generate")
