"""What kind each layer of a config is. Every publisher has fields of its own for that."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kvtier.planning.models.config import Config
from kvtier.planning.models.families import names

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
INDEXED, RECURRENT = "indexed_attention", "linear_attention"
HYBRID, HYBRID_SLIDING = "hybrid", "hybrid_sliding"
"""Attention and a recurrence, side by side."""
COMPRESSED, HEAVILY_COMPRESSED = "compressed_sparse_attention", "heavily_compressed_attention"
MLP, MOE = "mlp", "moe"
"""Neither of the two."""

_KINDS = {FULL, SLIDING, CHUNKED, INDEXED, RECURRENT, HYBRID, HYBRID_SLIDING, MLP, MOE}
_KINDS |= {COMPRESSED, HEAVILY_COMPRESSED}
_SYNONYMS = {"attention": FULL, "mamba": RECURRENT, "conv": RECURRENT}
_SYNONYMS |= dict.fromkeys(("deepseek_sparse_attention", "qwen_sparse_attention"), INDEXED)
_SYNONYMS |= {"minimax_m3_sparse": INDEXED}
_LETTERS = {"M": RECURRENT, "*": FULL, "-": MLP, "E": MOE}
# For each field that lists the layers: what its items stand for.
_CODES: dict[str, dict[Any, str]] = {
    "hybrid_override_pattern": _LETTERS,
    "hybrid_layer_pattern": {0: FULL, 1: SLIDING},
    "attn_type_list": {0: RECURRENT, 1: FULL},
    "compress_ratios": {0: SLIDING, 1: SLIDING, 4: COMPRESSED, 128: HEAVILY_COMPRESSED},
}
_ALL_ALIKE = dict.fromkeys(("mamba", "mamba2", "falcon_mamba"), RECURRENT) | {"falcon_h1": HYBRID}
_ALWAYS_INDEXED = {"deepseek_v32", "glm_moe_dsa", "glm5_next", "qwen4", "qwen4_moe", "qwen4_exp"}
# Their layers differ, by no rule that the other fields tell.
_NEEDS_LIST = names("""
    axk2 beam cwm deepseek_v4 dots3_note ergo flint glm5_next granite_swa granitemoe_swa
    granitemoehybrid hy_v4 inkling2 kimi_linear kolibri1 laguna lara_mini lfm2 lfm2_moe lfm3 mellum
    mimo_v2_flash minimax modernbert-decoder muse_glimmer nemotron_h qwen4 qwen4_moe step3p5
    vaultgemma zamba2 zaya
""")
# Gemma 3n and Hunyuan give these as lists.
_BY_LAYER = names("""
    intermediate_size moe_intermediate_size num_experts num_experts_per_tok num_shared_experts
""")
# Their lists go on over the MTP layers.
_LISTS_MORE = {"deepseek_v4", "step3p5"}


class Block(NamedTuple):
    """One layer of the model."""

    at: int
    kind: str
    config: Config
    """With the fields in which this layer differs."""


def blocks(config: Config) -> list[Block]:
    return [_block(config, at, kind) for at, kind in enumerate(_kinds(config))]


def draft_blocks(config: Config, draft_tokens: int) -> list[Block]:
    """The MTP layers that draft so many tokens. A single one serves for all of them."""
    count = min(config.count("num_nextn_predict_layers", 0), draft_tokens)
    own = _kinds(config)
    if config.kind == "nemotron_h":
        listed = config.items("mtp_layers_block_type")
        kinds = (
            _named(listed) if listed else _decode(config, "mtp_hybrid_override_pattern", _LETTERS)
        )
    elif config.kind in ("deepseek_v4", "mimo_v2_flash", "step3p5"):
        kinds = [SLIDING]
    else:
        kinds = [INDEXED if INDEXED in own else FULL]
    return [_block(config, at, kind) for at, kind in enumerate(kinds * count, len(own))]


def _kinds(config: Config) -> list[str]:
    if config.kind == "longcat_flash":
        # Each of its layers attends twice.
        return [FULL] * 2 * config.changed({"num_hidden_layers": config.count("num_layers")}).layers
    field, kinds = "layer_types", _named(config.items("layer_types") or [])
    if not kinds and (coded := next((name for name in _CODES if config.fields.get(name)), None)):
        field, kinds = coded, _decode(config, coded, _CODES[coded])
    kinds = kinds or list(map(_rule(config), range(config.layers)))
    if config.kind in _LISTS_MORE:
        kinds = kinds[: config.layers]
    if len(kinds) != config.layers:
        raise ValueError(f"{field} names {len(kinds)} layers, but there are {config.layers}")
    is_indexed = config.kind in _ALWAYS_INDEXED
    is_indexed |= config.kind == "deepseek_v3" and "index_topk" in config.fields
    return [INDEXED if kind == FULL and is_indexed else kind for kind in kinds]


def _named(names: Sequence[Any]) -> list[str]:
    kinds = [_SYNONYMS.get(str(name), str(name)) for name in names]
    if unknown := set(kinds) - _KINDS:
        raise ValueError(f"the planner does not know the KV of {min(unknown)!r:.60} layers")
    return kinds


def _decode(config: Config, field: str, codes: dict[Any, str]) -> list[str]:
    items = str(config.fields[field]) if codes is _LETTERS else config.counts(field) or []
    if unknown := [item for item in items if item not in codes]:
        raise ValueError(f"the planner does not know what {unknown[0]!r} in {field} stands for")
    return [codes[item] for item in items]


def _rule(config: Config) -> Callable[[int], str]:
    """For a config that does not list its layers."""
    if config.kind in _ALL_ALIKE:
        return lambda _: _ALL_ALIKE[config.kind]
    if (attending := _attending(config)) is not None:
        return lambda at: FULL if at in attending else RECURRENT
    if sparse := config.inner("sparse_attention_config").counts("sparse_attention_freq"):
        return lambda at: INDEXED if at < len(sparse) and sparse[at] else FULL
    if config.kind == "inkling":
        local = config.counts("local_layer_ids")
        if local is None:
            raise ValueError("local_layer_ids is missing")
        return lambda at: HYBRID_SLIDING if at in local else HYBRID
    if config.kind in _NEEDS_LIST:
        raise ValueError(f"layer_types is missing, which a {config.kind} model needs")
    return lambda at: _windowed(config, at)


def _attending(config: Config) -> Sequence[int] | None:
    """The attention layers of a hybrid."""
    layers = config.layers
    if config.kind == "jamba":
        return range(
            config.count("attn_layer_offset", 0), layers, config.count("attn_layer_period")
        )
    if config.kind == "bamba":
        return config.counts("attn_layer_indices") or []
    if config.kind == "bailing_hybrid":
        period = config.count("layer_group_size")
        # Ling 3, which has convolutions, ends in attention if its last group is short.
        rest = range(layers - layers % period, layers) if has_delta_rule(config) else ()
        return [*range(period - 1, layers, period), *rest]
    if numbers := config.inner("linear_attn_config").counts("full_attn_layers"):
        return [number - (config.kind == "kimi_linear") for number in numbers]
    if period := config.count("full_attention_interval", 0):
        return range(period - 1, layers, period)
    return config.counts("full_attn_idxs")


def has_delta_rule(config: Config) -> bool:
    """Ling 3 has, and Ling 2.5 has not. Their model type is the same."""
    return config.count("short_conv_kernel_size", 0) > 0


def _windowed(config: Config, at: int) -> str:
    if config.count("attention_chunk_size", 0):
        roped = config.items("no_rope_layers") or []
        interval = config.count("no_rope_layer_interval", config.layers + 1)
        is_chunked = roped[at] if at < len(roped) else (at + 1) % interval
        return CHUNKED if is_chunked else FULL
    if not (config.flag("use_sliding_window", True) and config.count("sliding_window", 0)):
        return FULL
    pattern = config.fields.get("sliding_window_pattern")
    if isinstance(pattern, str) and re.fullmatch("[LG]+", pattern):
        is_sliding = pattern[at % len(pattern)] == "L"
    elif period := config.count("sliding_window_pattern", 0):
        is_sliding = (at + 1) % period > 0
    elif config.kind == "qwen2_moe":
        is_sliding = at % 2 == 0 and at < config.count("max_window_layers", 0)
    else:
        is_sliding = config.kind == "qwen3_moe" or at >= config.count("max_window_layers", 0)
    return SLIDING if is_sliding else FULL


def _block(config: Config, at: int, kind: str) -> Block:
    if config.items("block_configs"):
        return _searched(config, at)
    changes: dict[str, Any] = {}
    if "per_layer_config" in config.fields:
        tables = config.inner("per_layer_config")
        key = next((key for key in tables.fields if key.lstrip("0") == str(at or "")), None)
        changes = {} if key is None else dict(tables.table(key))
    elif kind == FULL and (head_dim := config.count("global_head_dim", 0)):
        heads = config.count("num_global_key_value_heads", 0) * config.flag("attention_k_eq_v")
        changes = {"head_dim": head_dim, "num_key_value_heads": heads or config.kv_heads}
    if kind in (SLIDING, HYBRID_SLIDING):
        own = {name[4:]: size for name, size in config.fields.items() if name.startswith("swa_")}
        if config.kind == "mimo_v2_flash":
            # transformers leaves this field out, and doubles the heads.
            changes["num_key_value_heads"] = 2 * config.kv_heads
        changes |= {name: size for name, size in own.items() if size}
    other = Config(config.table("attention_other_setting")).fields
    if other.get("attention_type") == kind:
        changes |= other
    for name in ("num_attention_heads", "num_key_value_heads"):
        if at < len(listed := config.counts(f"{name}_per_layer") or []):
            changes[name] = listed[at]
    for name in _BY_LAYER:
        if isinstance(sizes := config.fields.get(name), list):
            changes[name] = sizes[min(at, len(sizes) - 1)] if sizes else None
    return Block(at, kind, config.changed(changes))


def _searched(config: Config, at: int) -> Block:
    """A layer of a Nemotron that an architecture search has pruned."""
    listed = config.items("block_configs") or []
    if config.kind != "nemotron-nas" or at >= len(listed):
        raise ValueError("the planner does not know how block_configs changes its KV")
    block = config.changed({"block_configs": listed[at]}).inner("block_configs")
    attention, ffn = block.inner("attention"), block.inner("ffn")
    multiple = ffn.fields.get("ffn_mult") or 0
    if not isinstance(multiple, int | float) or not 0 <= multiple < 1000:
        raise ValueError(f"ffn_mult must be a number, not {multiple!r:.60}")
    width = -(-int(2 * multiple * config.width / 3) // 256) * 256
    changes = {"intermediate_size": ffn.count("intermediate_size", max(width, 1))}
    if attention.flag("no_op") or attention.flag("replace_with_linear"):
        return Block(at, MLP, config.changed(changes))
    heads = config.count("num_attention_heads") // attention.count("n_heads_in_group")
    return Block(at, FULL, config.changed(changes | {"num_key_value_heads": heads}))
