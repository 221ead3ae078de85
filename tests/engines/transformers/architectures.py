"""A tiny random model of any causal-LM architecture, made by shrinking its default config."""

import dataclasses

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.engines.transformers.models import VOCABULARY

KINDS = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_LAYERS = 4
_NAMES_BY_SIZE = {
    1: "n_group topk_group num_expert_group n_groups",
    2: """num_key_value_heads swa_num_key_value_heads num_experts_per_tok num_experts_per_token
        moe_k moe_topk zero_expert_num linear_num_key_heads o_groups index_topk_blocks
        heads_per_ngram split_ngram_parts num_kv_shared_layers n_layers_per_attn_res_block
        hc_sinkhorn_iters""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads
        swa_num_attention_heads num_kv_heads num_query_groups linear_num_heads
        linear_num_value_heads num_experts num_local_experts n_routed_experts moe_num_experts
        rotary_dim index_block_size time_step_rank mamba_dt_rank d_rel
        num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers
        num_decoder_layers num_encoder_layers num_blocks""",
    8: """sliding_window sliding_window_size attention_chunk_size attention_window_size
        window_size local_attention_window_len
        qk_rope_head_dim qk_nope_head_dim state_size ssm_state_size mamba_d_state mamba_n_heads
        mamba_num_heads adapter_rank laurel_rank hc_lowrank hidden_size_per_layer_input
        loop_gate_rank gated_norm_rank""",
    16: """head_dim swa_head_dim global_head_dim v_head_dim d_head dim_head kv_channels
        kv_lora_rank q_lora_rank o_lora_rank linear_head_dim linear_key_head_dim
        linear_value_head_dim index_head_dim indexer_head_dim mamba_d_head mamba_head_dim
        chunk_size mamba_chunk_size block_size local_attention router_hidden_size index_topk
        indexer_budget rel_extent
        index_n_heads index_num_heads indexer_n_heads""",
    64: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size input_embedding_size
        output_embedding_size word_embed_proj_dim lru_width ple_embed_dim shape_embed_dim
        pronunciation_embed_dim hidden_size_global backbone_hidden_size d_inner dff dim_ff
        adapter_in_dim adapter_out_dim adapter_input_size""",
    VOCABULARY: """vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size
        shape_vocab_size encoder_hash_byte_group_vocab ngram_vocab_size_base""",
    1024: "max_position_embeddings n_positions max_target_positions",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
_FEED_FORWARD = ("intermediate_size", "ffn_dim", "ffn_hidden_size")


def alternating(first="linear_attention", second="full_attention", field="layer_types"):
    return {field: [first, second] * (_LAYERS // 2)}


_HEAD = {"head_dim": 16}
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_INDEXER = {
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
_SETTINGS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blenderbot": {"encoder_layers": 4},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [2, 2, 4],
            }
        }
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "hidden_size": 64},
    },
    "deepseek_v2": _EXPERTS,
    # The default range suits its full width. At ours, it makes rounding errors 10,000 times larger.
    "dory": {"n_input_layers": 1, "n_output_layers": 1, "initializer_range": 64**-0.5},
    "dots1": _EXPERTS,
    "dots3_note_text": {
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "swa_kv_lora_rank": 16,
        "swa_q_lora_rank": 16,
    },
    "gemma3n_text": {"intermediate_size": 32},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": alternating(),
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": _HEAD,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2, "index_num_local_tokens": 8, "index_compression": 4},
    "lfm2": alternating("conv"),
    "lfm2_moe": alternating("conv"),
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": alternating("indexed_attention") | {"index_n_heads": 2},
    "ministral": _HEAD,
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": _INDEXER | {"ple_layer_ids": [1]},
    "reformer": {"axial_pos_embds_dim": [32, 32], "attn_layers": ["local", "lsh"]},
    "xmod": {"default_language": "en_XX"},
    "xlstm": {"qk_dim_factor": 1.0},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 0, "num_hidden_layers": 6},
    "zamba2": alternating(second="hybrid", field="layers_block_type"),
}


def build(kind, **settings):
    torch.manual_seed(0)
    config = _default_config(kind)
    if kind == "gemma4_assistant":
        shared = {"num_kv_shared_layers": _LAYERS}
        settings = {"text_config": shrink(config.text_config, shared)}
    config = shrink(config, settings)
    if kind == "gemma3n":
        # Its own vision tower needs timm, and text does not reach it.
        tower = shrink(AutoConfig.for_model("siglip_vision_model"), {})
        tower.update({"rms_norm_eps": 1e-6, "vocab_size": 8, "vocab_offset": VOCABULARY})
        vars(config)["vision_config"] = tower
    name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]
    if kind.startswith("musicgen"):
        return getattr(transformers, name)(config).eval()
    model = AutoModelForCausalLM.from_config(config).eval()
    model.generation_config.update(forced_eos_token_id=None, begin_suppress_tokens=None)
    randomise(model)
    return model


def _default_config(kind):
    if kind == "gemma4_assistant":
        no_inputs = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        return AutoConfig.for_model(kind, text_config=no_inputs)
    if kind.startswith("musicgen"):
        return AutoConfig.for_model(kind).decoder
    return AutoConfig.for_model(kind)


def shrink(default, settings):
    """Lists with an entry for each layer are made anew by the config, or keep one of each kind."""
    layers = getattr(default, "num_hidden_layers", None)
    changed = {}
    for field in dataclasses.fields(default):
        name, value = field.name, vars(default).get(field.name)
        if name in settings:
            continue
        if isinstance(value, PreTrainedConfig):
            changed[name] = shrink(value, {})
        elif name.endswith("_token_id") and name[:3] in ("pad", "bos", "eos"):
            changed[name] = {"pad": 0, "bos": 1, "eos": 2}[name[:3]]
        elif name == "is_decoder":
            changed[name] = True
        elif isinstance(value, list | tuple) and len(value) == layers and "layer_types" in name:
            kinds = list(dict.fromkeys(value))
            changed[name] = (kinds * _LAYERS)[:_LAYERS]
        elif type(value) is int and name in _SIZES:
            changed[name] = min(value, _SIZES[name]) if _SIZES[name] < 1024 else _SIZES[name]
        elif type(value) is int and any(part in name for part in _FEED_FORWARD):
            changed[name] = min(value, 32)
    if "kv_lora_rank" in changed:
        changed["num_key_value_heads"] = changed["num_attention_heads"]
        changed.pop("head_dim", None)
    return type(default)(**changed | _SETTINGS.get(default.model_type, {}) | settings)


@torch.no_grad()
def randomise(model):
    """Many layers start at or near zero, where a wrong state would not show in the logits."""
    for name, weight in model.named_parameters():
        if not weight.is_floating_point():
            continue
        if name.endswith(("A_log", "dt_bias", "time_decay")):
            # The state decays slowly.
            weight.uniform_(-2, -1)
        elif weight.ndim > 1:
            weight.normal_(std=weight.shape[-1] ** -0.5)
        else:
            weight.add_(torch.randn_like(weight), alpha=0.2)
