"""Finds a model by path, by the name of a profile, or on the Hugging Face Hub."""

import os
import re
from pathlib import Path

from kvtier.core.errors import InvalidArgument
from kvtier.core.spec import dtype_name
from kvtier.planning.models.architecture import Architecture, from_profile
from kvtier.planning.models.config import Config, read_config
from kvtier.planning.models.layers import caveats, kv_layers
from kvtier.planning.models.weights import count_weights, weight_bytes
from kvtier.policy.costs.profiles import MODELS, guess

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_OTHERWISE = f"give the path of its config.json, or one of {', '.join(MODELS)}"


def find_model(name: str) -> Architecture:
    if name.lower() in MODELS and not os.path.exists(name):
        note = "The built-in profile stands for the model, with weights in 16 bits."
        return from_profile(name.lower(), MODELS[name.lower()], note)
    if os.path.isdir(name):
        path = Path(name, "config.json")
    elif os.path.exists(name) or name.lower().endswith(".json") or not _HUB_NAME.fullmatch(name):
        path = Path(name)
    else:
        path = _download(name)
    return from_config(name, read_config(path))


def from_geometry(layers: int, kv_heads: int, head_dim: int) -> Architecture:
    note = (
        "Weights and compute are guessed from the KV geometry, with Llama's proportions and in "
        "16 bits. --model gives better ones."
    )
    name = f"{layers} x {kv_heads} x {head_dim}"
    return from_profile(name, guess(layers, kv_heads, head_dim), note)


def from_config(name: str, config: Config) -> Architecture:
    try:
        layers, weights = tuple(kv_layers(config)), count_weights(config)
        dtype = dtype_name(str(config.fields.get("dtype") or "bfloat16").lower())
        size_bytes, stored = weight_bytes(config, weights, dtype)
        counted = f"Weights are counted from the config, {stored}, without any vision tower."
        return Architecture(
            name,
            layers,
            # A config's 8-bit dtype is that of its weights. Engines keep KV in 16 bits unless told.
            dtype if dtype in ("float32", "float16") else "bfloat16",
            weights,
            size_bytes,
            (counted, *caveats(config)),
            config.count("max_position_embeddings", 0) or None,
            config.count("kv_lora_rank", 0) > 0,
        )
    except ValueError as error:
        raise InvalidArgument(
            f"can't plan from the config of {name}: {error}; "
            "give --layers, --kv-heads and --head-dim in place of --model"
        ) from None


def _download(name: str) -> Path:
    """Only config.json. The Hub's client brings its cache, token, mirror and offline mode."""
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise InvalidArgument(
            f"there is no file {name}, and to ask the Hugging Face Hub for it needs "
            f"`pip install '.[plan]'` in kvtier's checkout; or {_OTHERWISE}"
        ) from None
    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # noqa: BLE001 - they vary with the HTTP library of its version.
        reason = str(error).strip().partition("\n")[0][:200].rstrip(".")
        raise InvalidArgument(
            f"there is no file {name}, and the Hugging Face Hub gave no config for it ({reason}). "
            f"Check the name, and set HF_TOKEN for a gated model; or {_OTHERWISE}"
        ) from None
