"""Estimates a model's weights from its config. Norms, biases and any vision tower are left out."""

from kvtier.core.spec import DTYPE_BYTES
from kvtier.planning.models.architecture import ParameterCounts
from kvtier.planning.models.config import Config
from kvtier.planning.models.layers import layer_config, layer_kinds

# Their MLP has two matrices. That of newer models has a gate too.
_UNGATED = {"apertus", "arcee", "bloom", "codegen", "falcon", "gpt2", "gpt_bigcode", "gpt_neo"}
_UNGATED |= {"gpt_neox", "gptj", "mpt", "nemotron", "opt", "persimmon", "phi", "starcoder2"}
_UNGATED |= {"biogpt", "gpt_neox_japanese", "jais2", "nanochat", "xglm"}
_METHOD_BITS = {"fp8": 8.0, "fbgemm_fp8": 8.0, "mxfp4": 4.25}


def count_weights(config: Config) -> ParameterCounts:
    width = config.count("hidden_size")
    matrices = width * (2 if config.kind in _UNGATED else 3)
    # Gemma 3n lists a width for each layer.
    if isinstance(widths := config.fields.get("intermediate_size"), list):
        config = config.changed({"intermediate_size": widths[0] if widths else None})
    mlp = config.count("intermediate_size", 4 * width)
    experts = config.count("num_experts", 1) if config.flag("is_moe", True) else 1
    expert = config.count("moe_intermediate_size", mlp)
    shared = config.count("num_shared_experts", int(config.kind == "llama4")) * expert
    shared = config.count("shared_expert_intermediate_size", shared)
    dense = routed = 0
    for at, kind in enumerate(layer_kinds(config)):
        dense += _attention(layer_config(config, at, kind))
        if experts > 1 and _has_experts(config, at):
            dense += matrices * shared + width * experts
            routed += matrices * expert * experts
        else:
            dense += matrices * config.count("intermediate_size_mlp", mlp)
    tables = 1 if config.flag("tie_word_embeddings") else 2
    embeddings = tables * width * config.count("vocab_size", 0)
    per_layer = config.layers * config.count("hidden_size_per_layer_input", 0)
    embeddings += per_layer * config.count("vocab_size_per_layer_input", 0)
    share = min(config.count("num_experts_per_tok", 1) / experts, 1.0)
    return ParameterCounts(embeddings, dense, routed, share)


def weight_bytes(config: Config, weights: ParameterCounts, dtype: str) -> tuple[int, str]:
    """And how they are stored, in words."""
    plain = max(DTYPE_BYTES[dtype], 2)
    settings = config.table("quantization_config")
    if not settings:
        return weights.total * plain, f"in {8 * plain} bits"
    if (bits := _bits(Config(settings))) is None:
        return weights.total * plain, f"in {8 * plain} bits, as their quantization is unknown"
    is_partial = settings.get("quant_method") == "mxfp4" and weights.experts
    packed = weights.experts + (0 if is_partial else weights.dense)
    size_bytes = int(packed * bits / 8 + (weights.total - packed) * plain)
    return size_bytes, f"mostly in {bits:g} bits"


def _bits(settings: Config) -> float | None:
    for group in settings.table("config_groups").values():
        if isinstance(group, dict):
            return Config(Config(group).table("weights")).count("num_bits", 0) or None
    for bits in (4, 8):
        if settings.flag(f"load_in_{bits}bit"):
            return bits
    return settings.count("bits", 0) or _METHOD_BITS.get(str(settings.fields.get("quant_method")))


def _attention(config: Config) -> int:
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    if not (latent := config.count("kv_lora_rank", 0)):
        return 2 * width * config.head_dim * (heads + config.kv_heads)
    rope, plain = config.count("qk_rope_head_dim", 0), config.count("qk_nope_head_dim")
    queries, values = heads * (rope + plain), heads * config.count("v_head_dim")
    rank = config.count("q_lora_rank", 0)
    query = rank * (width + queries) if rank else width * queries
    return query + width * (latent + rope + values) + latent * (heads * plain + values)


def _has_experts(config: Config, at: int) -> bool:
    if kinds := config.items("mlp_layer_types"):
        return at >= len(kinds) or kinds[at] != "dense"
    step = config.count("interleave_moe_layer_step", config.count("decoder_sparse_step", 1))
    return (
        at >= config.count("first_k_dense_replace", 0)
        and (at + 1) % step == 0
        and at not in (config.items("mlp_only_layers") or [])
    )
