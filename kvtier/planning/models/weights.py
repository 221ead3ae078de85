"""Counts a model's weights from its config. Norms, biases and any vision tower are left out."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kvtier.planning.models import layout
from kvtier.planning.models.architecture import Heads, Mixer, ParameterCounts
from kvtier.planning.models.attention import shares_kv
from kvtier.planning.models.config import Config
from kvtier.planning.models.families import names
from kvtier.planning.models.layout import Block

# Their MLP has two matrices. That of newer models has a gate too.
_UNGATED = names("""
    apertus apertus1p5 arcee bert bert-generation big_bird biogpt bloom camembert codegen ctrl
    data2vec-text electra ergo ernie falcon git gpt2 gpt_bigcode gpt_neo gpt_neox gpt_neox_japanese
    gptj jais2 megatron-bert mpt nanochat nemotron nemotron_h opt persimmon phi rembert roberta
    roberta-prelayernorm roc_bert roformer starcoder2 xglm xlm-roberta xlm-roberta-xl xmod
""")
# In these, a recurrent layer has no MLP.
_BARE_RECURRENCE = {"falcon_mamba", "mamba", "mamba2", "nemotron_h", "zamba2"}


class _FeedForward(NamedTuple):
    dense: int = 0
    experts: int = 0
    unsplit: int = 0
    """Of the dense ones."""
    expert_parts: int = 0
    """If ranks can't split the experts any further than this."""


def count_weights(
    config: Config, blocks: Sequence[Block], mixers: Sequence[Mixer]
) -> ParameterCounts:
    parts = [_feed_forward(block) for block in blocks]
    mixing = sum(mixer.parameters for mixer in mixers)
    dense, repeated = mixing + sum(part.dense for part in parts), 0
    # Qwen4 mixes several residual streams around each half of a layer, by a product of low rank.
    streams = config.count("hc_count", 0) * config.width
    dense += len(blocks) * 4 * streams * config.count("hc_lowrank", 0)
    if config.kind == "zamba2":
        # Its attention layers take turns at a few sets of weights, and each adds a projection.
        shared = [mixer.parameters for mixer in mixers if mixer.layers]
        spare = max(len(shared) - config.count("num_mem_blocks", 1), 0) / max(len(shared), 1)
        repeated = int(spare * (sum(shared) + dense - mixing))
        dense += len(shared) * config.width**2 - repeated
    # LongCat also routes tokens to experts that do nothing.
    last = blocks[-1].config
    choices = last.count("num_experts", 1) + last.count("zero_expert_num", 0)
    return ParameterCounts(
        _embeddings(config),
        dense,
        sum(part.experts for part in parts),
        min(last.count("num_experts_per_tok", 1) / choices, 1.0),
        min(mixing, dense),
        repeated,
        (
            *(heads for mixer in mixers for heads in mixer.unsplit),
            Heads(1, sum(part.unsplit for part in parts)),
            *(
                Heads(it.expert_parts, it.experts / it.expert_parts)
                for it in parts
                if it.expert_parts
            ),
        ),
    )


def _embeddings(config: Config) -> int:
    tables = 1 if config.flag("tie_word_embeddings") else 2
    total = tables * config.width * config.count("vocab_size", 0)
    per_layer = config.layers * config.count("hidden_size_per_layer_input", 0)
    return total + per_layer * config.count("vocab_size_per_layer_input", 0)


def _feed_forward(block: Block) -> _FeedForward:
    config, width = block.config, block.config.width
    is_bare = block.kind == layout.RECURRENT and config.kind in _BARE_RECURRENCE
    if is_bare or (config.kind == "nemotron_h" and block.kind == layout.FULL):
        return _FeedForward()
    matrices, mlp = 2 if config.kind in _UNGATED else 3, _mlp_width(block)
    experts = config.count("num_experts", 1) if config.flag("is_moe", True) else 1
    if experts == 1 or not _has_experts(block):
        if config.kind == "granitemoehybrid":
            mlp = config.count("shared_expert_intermediate_size", mlp)
        return _FeedForward(matrices * width * config.count("dense_intermediate_size", mlp))
    expert = config.count("moe_intermediate_size", mlp)
    shared = config.count("num_shared_experts", 0) * expert
    shared = config.count("shared_expert_intermediate_size", shared)
    if config.kind in ("gemma4", "longcat_flash"):
        shared = mlp
    # Some experts work on a narrower projection of the hidden state.
    latent = config.count("moe_latent_size", 0)
    unsplit = width * (experts + 2 * latent)
    routed = matrices * (latent or width) * expert * experts
    # vLLM pads each rank's share of Kimi Linear's narrow experts to 256 columns.
    parts = expert // 256 if config.kind == "kimi_linear" and expert <= 1024 else 0
    return _FeedForward(matrices * width * shared + unsplit, routed, unsplit, parts)


def _mlp_width(block: Block) -> int:
    config = block.config
    width = config.count("intermediate_size", 4 * config.width)
    if config.flag("block_auto_adjust_ff_dim"):
        unit = config.count("block_multiple_of", 256)
        return unit * math.ceil(2 * width // 3 / unit)
    return width * (2 if config.flag("use_double_wide_mlp") and shares_kv(block) else 1)


def _has_experts(block: Block) -> bool:
    config, at = block.config, block.at
    if block.kind in (layout.MLP, layout.MOE):
        return block.kind == layout.MOE
    if config.kind == "longcat_flash":
        return at % 2 == 0
    if period := config.count("expert_layer_period", 0):
        return at % period == config.count("expert_layer_offset", 0)
    if numbers := config.fields.get("moe_layers_enum"):
        return str(at) in str(numbers).strip("[]").replace(" ", "").split(",")
    for listed in (config.items("mlp_layer_types"), config.fields.get("moe_layer_freq")):
        if listed and isinstance(listed, list):
            return at >= len(listed) or listed[at] not in ("dense", 0)
    step = config.count("interleave_moe_layer_step", config.count("decoder_sparse_step", 1))
    return (
        at >= config.count("first_k_dense_replace", config.count("dense_mlp_idx", 0))
        and (at + 1) % step == 0
        and at not in (config.items("mlp_only_layers") or [])
    )
