"""Finds a model by path, by the name of a profile, or on the Hugging Face Hub."""

import contextlib
import os
import re
from pathlib import Path

from kvtier.core.errors import InvalidArgument
from kvtier.core.spec import DTYPE_BYTES
from kvtier.planning.models import layout
from kvtier.planning.models.architecture import Architecture, Heads, Mixer, ParameterCounts
from kvtier.planning.models.attention import attention, grouped_layer
from kvtier.planning.models.config import Config, read_config
from kvtier.planning.models.families import check_family
from kvtier.planning.models.precision import (
    Precision,
    Serving,
    calibrated_kv,
    precision_of,
    weight_bytes,
)
from kvtier.planning.models.recurrent import CONVOLVED, RECURRENCES, recurrence
from kvtier.planning.models.weights import count_weights
from kvtier.policy.costs.profiles import MODELS, ModelShape, guess

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_OTHERWISE = f"give the path of its config.json, or one of {', '.join(MODELS)}"
_LLAMA_VOCABULARY = 128_256
_COMPRESSED_BLOCK_TOKENS = 256
_AS_IT_IS = Serving()
_QUANTIZATION_FILE = "hf_quant_config.json"
"""NVIDIA's checkpoints have it, in place of a field in their config."""


def find_model(name: str, serving: Serving = _AS_IT_IS) -> Architecture:
    if name.lower() in MODELS and not os.path.exists(name):
        return from_profile(name.lower(), serving)
    if os.path.isdir(name):
        path = Path(name, "config.json")
    elif os.path.exists(name) or name.lower().endswith(".json") or not _HUB_NAME.fullmatch(name):
        path = Path(name)
    else:
        path = _download(name)
    config = read_config(path)
    beside = path.with_name(_QUANTIZATION_FILE)
    if path.name == "config.json" and beside.is_file():
        settings = read_config(beside).fields.get("quantization")
        config = config.changed(
            {"quantization_config": config.fields.get("quantization_config") or settings}
        )
    return from_config(name, config, serving)


def from_profile(name: str, serving: Serving = _AS_IT_IS) -> Architecture:
    note = "The built-in profile stands for the model, with weights in 16 bits."
    return _like_llama(name, MODELS[name], serving, note)


def from_geometry(
    layers: int, kv_heads: int, head_dim: int, serving: Serving = _AS_IT_IS
) -> Architecture:
    note = (
        "Weights and compute are guessed from the KV geometry, with Llama's proportions and in "
        "16 bits. --model gives better ones."
    )
    name = f"{layers} x {kv_heads} x {head_dim}"
    return _like_llama(name, guess(layers, kv_heads, head_dim), serving, note)


def from_config(name: str, config: Config, serving: Serving = _AS_IT_IS) -> Architecture:
    try:
        model = _from_config(name, config, serving)
    except ValueError as error:
        kind = f"{config.kind!r:.60} " if config.kind else ""
        raise InvalidArgument(
            f"can't plan from the {kind}config of {name}: {error}. For ordinary attention, plan "
            "takes --layers, --kv-heads and --head-dim in place of --model"
        ) from None
    _check_serving(model, serving)
    return model


def _from_config(name: str, config: Config, serving: Serving) -> Architecture:
    if config.flag("is_encoder_decoder"):
        raise ValueError("it is an encoder-decoder model")
    warnings = check_family(config.kind, config.fields, config.kind in RECURRENCES)
    precision = precision_of(config, serving)
    drafts = layout.draft_blocks(config, serving.draft_tokens)
    blocks = layout.blocks(config) + drafts
    mixers = [mixer for block in blocks for mixer in _mixers(block, precision)]
    if not any(mixer.layers or mixer.states for mixer in mixers):
        raise ValueError("none of its layers keeps KV")
    weights = count_weights(config, blocks, mixers)
    size_bytes, stored = weight_bytes(config, weights, precision)
    active = f", of which a token uses {weights.active / 1e9:,.1f}" * bool(weights.experts)
    counted = (
        f"Weights are counted from the config, {stored}, without any vision tower: "
        f"{weights.total / 1e9:,.1f} billion{active}."
    )
    return Architecture(
        name,
        tuple(layer for mixer in mixers for layer in mixer.layers),
        precision.kv,
        weights,
        size_bytes,
        tuple(state for mixer in mixers for state in mixer.states),
        serving.draft_tokens if drafts else 0,
        _COMPRESSED_BLOCK_TOKENS if config.kind == "deepseek_v4" else 0,
        (counted, *_notes(config, precision, mixers)),
        warnings,
        config.count("max_position_embeddings", 0) or None,
    )


def _mixers(block: layout.Block, precision: Precision) -> list[Mixer]:
    mixers = []
    if block.kind not in (layout.RECURRENT, layout.MLP, layout.MOE):
        mixers.append(attention(block, precision))
    if block.kind in (layout.RECURRENT, layout.HYBRID, layout.HYBRID_SLIDING):
        mixers.append(recurrence(block, precision))
    return mixers


def _notes(config: Config, precision: Precision, mixers: list[Mixer]) -> list[str]:
    """Where another engine, or another setting, has other bytes."""
    notes = []
    dtypes = {state.matrix_dtype for mixer in mixers for state in mixer.states}
    is_lightning = config.kind in ("bailing_hybrid", "minimax")
    if precision.state is None and dtypes - {None, "float32"} and not is_lightning:
        notes.append(
            f"The state is in {precision.model}, as in vLLM. transformers keeps it in float32, "
            "which takes about twice the bytes (--state-dtype)."
        )
    if not precision.is_kv_chosen:
        if config.kind == "deepseek_v4":
            notes.append("The KV is in vLLM's format for this model, mostly in 8 bits (--dtype).")
        elif calibrated_kv(config):
            notes.append("The KV is in 8 bits, as the checkpoint has scales for that (--dtype).")
        elif precision.model == "float32":
            notes.append("The config says float32, which vLLM serves in 16 bits: --dtype bf16.")
    if config.kind == "deepseek_v4":
        notes.append(
            "A tier stores the windows and the waiting tokens too, once in each "
            f"{_COMPRESSED_BLOCK_TOKENS} tokens, so it takes far more for a token than a GPU does."
        )
    if config.kind in CONVOLVED:
        notes.append("The convolutions' inputs are counted as transformers keeps them.")
    if config.kind == "minicpm3":
        notes.append("vLLM keeps whole keys and values for this model, and not its latent.")
    if config.items("ple_layer_ids"):
        notes.append("The embeddings of n-grams are left out, as vLLM keeps them in host memory.")
    if precision.draft_tokens:
        notes.append("The MTP layers' memory is counted, but not the speed that drafts gain.")
    elif config.count("num_nextn_predict_layers", 0):
        notes.append("The model's MTP layers are not in use (--mtp-tokens).")
    return notes


def _like_llama(name: str, shape: ModelShape, serving: Serving, note: str) -> Architecture:
    dtype = serving.dtype or "bfloat16"
    sizes = (shape.head_dim,) * 2
    layer = grouped_layer(shape.kv_heads, sizes, shape.width, DTYPE_BYTES[dtype], None)
    projections = Heads(shape.kv_heads, shape.layers * shape.width * sum(sizes))
    embeddings = 2 * _LLAMA_VOCABULARY * shape.width
    weights = ParameterCounts(embeddings, shape.weights, unsplit=(projections,))
    layers = (layer,) * shape.layers
    model = Architecture(name, layers, dtype, weights, 2 * weights.total, notes=(note,))
    _check_serving(model, serving)
    return model


def _check_serving(model: Architecture, serving: Serving) -> None:
    if serving.draft_tokens and not model.draft_tokens:
        raise InvalidArgument(f"--mtp-tokens is for MTP layers, and {model.name} has none")
    if serving.state_dtype and not any(state.matrix_dtype for state in model.states):
        raise InvalidArgument(f"--state-dtype is for recurrent matrices, and {model.name} has none")


def _download(name: str) -> Path:
    """Only its config. The Hub's client brings its cache, token, mirror and offline mode."""
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise InvalidArgument(
            f"there is no file {name}, and to ask the Hugging Face Hub for it needs "
            f"`pip install '.[plan]'` in kvtier's checkout; or {_OTHERWISE}"
        ) from None
    try:
        path = Path(hf_hub_download(name, "config.json"))
        with contextlib.suppress(EntryNotFoundError):
            hf_hub_download(name, _QUANTIZATION_FILE)
        return path
    except Exception as error:  # noqa: BLE001 - they vary with the HTTP library of its version.
        reason = str(error).strip().partition("\n")[0][:200].rstrip(".")
        raise InvalidArgument(
            f"there is no file {name}, and the Hugging Face Hub gave no config for it ({reason}). "
            f"Check the name, and set HF_TOKEN for a gated model; or {_OTHERWISE}"
        ) from None
