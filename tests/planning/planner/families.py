"""A config for each family, at full size and with the field names that its publisher uses."""

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


def config(kind, architecture, layers, width, heads, kv_heads, mlp, vocabulary, **fields):
    sizes = {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
        "vocab_size": vocabulary,
    }
    return {
        "model_type": kind,
        "architectures": [f"{architecture}ForCausalLM"],
        "torch_dtype": "bfloat16",
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-6,
        "hidden_act": "silu",
        **{name: size for name, size in sizes.items() if size},
        **fields,
    }


def nested(kind, architecture, text):
    text = {name: value for name, value in text.items() if name != "architectures"}
    if not text["model_type"]:
        del text["model_type"]
    return {
        "model_type": kind,
        "architectures": [f"{architecture}ForConditionalGeneration"],
        "torch_dtype": text.pop("torch_dtype"),
        "text_config": text,
        "vision_config": {},
    }


def every(period, layers, usual, last=FULL):
    return [usual if (at + 1) % period else last for at in range(layers)]


def routed(experts, chosen, width, shared=1, dense=1):
    """DeepSeek's names."""
    return {
        "n_routed_experts": experts,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": width,
        "n_shared_experts": shared,
        "first_k_dense_replace": dense,
        "n_group": 1,
        "topk_group": 1,
    }


def experts(count, chosen, width, **fields):
    """Qwen's names."""
    sizes = {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": width}
    return sizes | fields


def latent(query_rank, plain=128, values=128):
    sizes = {"q_lora_rank": query_rank, "qk_nope_head_dim": plain, "v_head_dim": values}
    return sizes | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}


def indexer(heads, chosen=2048):
    return {"index_head_dim": 128, "index_n_heads": heads, "index_topk": chosen}


def delta_net(value_heads, key_heads=16, key_dim=128, value_dim=128):
    return {
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": key_dim,
        "linear_value_head_dim": value_dim,
        "linear_conv_kernel_dim": 4,
    }


def kimi(layers, heads, **fields):
    full = [at for at in range(1, layers + 1) if at % 4 == 0 or at == layers]
    linear = {"head_dim": 128, "num_heads": heads, "short_conv_kernel_size": 4} | fields
    linear["full_attn_layers"] = full
    linear["kda_layers"] = [at for at in range(1, layers + 1) if at not in full]
    routing = {"moe_layer_freq": 1, "first_k_dense_replace": 1, "num_expert_group": 1}
    return {"linear_attn_config": linear, "mla_use_nope": True} | routing


def nemotron(pattern, heads, state=128):
    mixer = {"mamba_num_heads": heads, "mamba_head_dim": 64, "ssm_state_size": state}
    return mixer | {"hybrid_override_pattern": pattern, "n_groups": 8, "conv_kernel": 4}


def mamba2(heads, head_dim, state, groups=1):
    sizes = {"mamba_n_heads": heads, "mamba_d_head": head_dim, "mamba_d_state": state}
    return sizes | {"mamba_n_groups": groups, "mamba_d_conv": 4, "mamba_expand": 2}


_DEEPSEEK = (61, 7168, 128, 128, 18432, 129_280)
_V3 = routed(256, 8, 2048, dense=3) | latent(1536) | {"num_nextn_predict_layers": 1}
_GLM = (78, 6144, 64, 64, 12288, 154_880)
_GLM_5 = routed(256, 8, 2048, dense=3) | latent(2048, 192, 256) | indexer(32)
_GLM_5 |= {"num_nextn_predict_layers": 1}
_QWEN3_5 = {"head_dim": 256, "mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1}
_SUPER = "MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*E" + "MEMEMEME"
_LING = (42, 2560, 32, 32, 6144, 157_184)
_LING_MIXERS = {"layer_group_size": 6, "head_dim": 128, "first_k_dense_replace": 2} | latent(None)
_LING_MIXERS |= experts(512, 8, 768, num_shared_experts=1, moe_shared_expert_intermediate_size=768)
_LING_MIXERS |= {"n_group": 8, "topk_group": 4, "use_bias": False, "use_qkv_bias": False}
_MAMBA = {"state_size": 16, "conv_kernel": 4, "expand": 2}

# fmt: off
CONFIGS = {
    "llama-3.1": config("llama", "Llama", 32, 4096, 32, 8, 14336, 128_256),
    "qwen2.5": config(
        "qwen2", "Qwen2", 64, 5120, 40, 8, 27648, 152_064,
        sliding_window=131_072, use_sliding_window=False, max_window_layers=70,
    ),
    "qwen3": config("qwen3", "Qwen3", 64, 5120, 64, 8, 25600, 151_936, head_dim=128),
    "qwen3-moe": config(
        "qwen3_moe", "Qwen3Moe", 94, 4096, 64, 4, 12288, 151_936, head_dim=128,
        **experts(128, 8, 1536),
    ),
    "mistral": config("mistral", "Mistral", 32, 4096, 32, 8, 14336, 32000, sliding_window=4096),
    "mixtral": config(
        "mixtral", "Mixtral", 32, 4096, 32, 8, 14336, 32000,
        num_local_experts=8, num_experts_per_tok=2, sliding_window=None,
    ),
    "phi-4": config("phi3", "Phi3", 40, 5120, 40, 10, 17920, 100_352, sliding_window=None),
    "glm-4.7": config(
        "glm4_moe", "Glm4Moe", 92, 5120, 96, 8, 12288, 151_552, head_dim=128,
        num_nextn_predict_layers=1, **routed(160, 8, 1536, dense=3),
    ),
    "minimax-m2": config(
        "minimax_m2", "MiniMaxM2", 62, 3072, 48, 8, 1536, 200_064, head_dim=128, rotary_dim=64,
        num_local_experts=256, num_experts_per_tok=8, attn_type_list=[1] * 62,
        shared_intermediate_size=0, scoring_func="sigmoid",
    ),
    "nemotron-nas": config(
        "nemotron-nas", "DeciLM", 80, 8192, 64, None, None, 128_256,
        block_configs=[
            {
                "attention": {"n_heads_in_group": None if gone else 8, "no_op": gone},
                "ffn": {"ffn_mult": 1.3125 if gone else 5.25, "no_op": False},
            }
            for gone in [False] * 41 + [True] * 31 + [False] * 8
        ],
    ),
    "gemma-3": nested("gemma3", "Gemma3", config(
        "gemma3_text", "", 62, 5376, 32, 16, 21504, None, head_dim=128, sliding_window=1024,
    )),
    "gemma-3n": config(
        "gemma3n_text", "Gemma3n", 35, 2048, 8, 2, [16384] * 35, 262_400, head_dim=256,
        sliding_window=512, layer_types=every(5, 35, SLIDING), num_kv_shared_layers=15,
        activation_sparsity_pattern=[0.0] * 35,
        hidden_size_per_layer_input=256, vocab_size_per_layer_input=262_144,
    ),
    "gemma-4": config(
        "gemma4_text", "Gemma4", 30, 2816, 16, 8, 2112, 262_144, head_dim=256,
        sliding_window=1024, layer_types=every(6, 30, SLIDING), global_head_dim=512,
        num_global_key_value_heads=2, attention_k_eq_v=True, hidden_size_per_layer_input=0,
        enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704,
    ),
    "gemma-4-edge": config(
        "gemma4_text", "Gemma4", 35, 1536, 8, 1, 6144, 262_144, head_dim=256,
        sliding_window=512, layer_types=every(5, 35, SLIDING), global_head_dim=512,
        num_kv_shared_layers=20, use_double_wide_mlp=True,
        hidden_size_per_layer_input=256, vocab_size_per_layer_input=262_144,
    ),
    "gpt-oss": config(
        "gpt_oss", "GptOss", 36, 2880, 64, 8, 2880, 201_088, head_dim=64, sliding_window=128,
        layer_types=every(2, 36, SLIDING), num_local_experts=128, num_experts_per_tok=4,
    ),
    "llama-4": config(
        "llama4_text", "Llama4", 48, 5120, 40, 8, 8192, 202_048, head_dim=128,
        attention_chunk_size=8192, num_local_experts=16, num_experts_per_tok=1,
        interleave_moe_layer_step=1, intermediate_size_mlp=16384, no_rope_layers=[],
    ),
    "command-a": config(
        "cohere2", "Cohere2", 64, 12288, 96, 8, 36864, 256_000, head_dim=128,
        sliding_window=4096, sliding_window_pattern=4,
    ),
    "exaone-4": config(
        "exaone4", "Exaone4", 64, 5120, 40, 8, 27392, 102_400, head_dim=128, sliding_window=4096,
        sliding_window_pattern="LLLG", layer_types=every(4, 64, SLIDING),
    ),
    "muse-glimmer": config(
        "muse_glimmer_text", "MuseGlimmer", 52, 6656, 32, 2, 19968, 202_048, head_dim=128,
        sliding_window=2048, layer_types=every(4, 52, SLIDING), qk_scale_factor=3.87,
    ),
    "laguna": config(
        "laguna", "Laguna", 40, 2048, 48, 8, 8192, 100_352, head_dim=128, sliding_window=512,
        layer_types=[FULL, SLIDING, SLIDING, SLIDING] * 10,
        num_attention_heads_per_layer=[48, 64, 64, 64] * 10,
        mlp_layer_types=["dense"] + ["sparse"] * 39,
        **experts(256, 8, 512, shared_expert_intermediate_size=512),
    ),
    "step-3.5": config(
        "step3p5", "Step3p5", 45, 4096, 64, None, 11264, 128_896, head_dim=128,
        num_attention_groups=8, sliding_window=512, num_nextn_predict_layers=3,
        layer_types=[FULL, SLIDING, SLIDING, SLIDING] * 12,
        attention_other_setting={
            "attention_type": SLIDING,
            "num_attention_heads": 96,
            "num_attention_groups": 8,
            "head_dim": 128,
        },
        moe_layers_enum=",".join(map(str, range(3, 45))), moe_num_experts=288, moe_top_k=8,
        moe_intermediate_size=1280, share_expert_dim=1280, use_moe=True, att_impl_type="GQA",
        moe_router_activation="sigmoid", use_moe_router_bias=True, need_fp32_gate=True,
    ),
    "mimo-v2": config(
        "mimo_v2_flash", "MiMoV2Flash", 48, 4096, 64, 4, 16384, 152_576,
        head_dim=192, v_head_dim=128, sliding_window=128, sliding_window_size=128,
        attention_chunk_size=128, swa_num_attention_heads=64, swa_num_key_value_heads=8,
        swa_head_dim=192, swa_v_head_dim=128, hybrid_layer_pattern=[0, *every(6, 48, 1, 0)[1:]],
        moe_layer_freq=[0] + [1] * 47, layernorm_epsilon=1e-5, **routed(256, 8, 2048, None, 0),
    ),
    "deepseek-v3": config("deepseek_v3", "DeepseekV3", *_DEEPSEEK, **_V3),
    "kimi-k2": config(
        "kimi_k2", "DeepseekV3", 61, 7168, 64, 64, 18432, 163_840,
        **routed(384, 8, 2048), **latent(1536),
    ),
    "glm-4.7-flash": config(
        "glm4_moe_lite", "Glm4MoeLite", 47, 2048, 20, 20, 10240, 154_880,
        **routed(64, 4, 1536), **latent(768, 192, 256),
    ),
    "minicpm3": config(
        "minicpm3", "MiniCPM3", 62, 2560, 40, 40, 6400, 73448, kv_lora_rank=256, q_lora_rank=768,
        qk_nope_head_dim=64, qk_rope_head_dim=32,
    ),
    "longcat-flash": config(
        "longcat_flash", "LongcatFlash", None, 6144, 64, None, None, 131_072, num_layers=28,
        ffn_hidden_size=12288, expert_ffn_hidden_size=2048, n_routed_experts=512, moe_topk=12,
        zero_expert_num=256, zero_expert_type="identity", mla_scale_q_lora=True,
        mla_scale_kv_lora=True, router_bias=False, **latent(1536),
    ),
    "deepseek-v3.2": config("deepseek_v32", "DeepseekV32", *_DEEPSEEK, **_V3, **indexer(64)),
    "glm-5": config("glm_moe_dsa", "GlmMoeDsa", *_GLM, **_GLM_5),
    "glm-5.2": config(
        "glm_moe_dsa", "GlmMoeDsa", *_GLM, index_topk_freq=4, index_skip_topk_offset=3, **_GLM_5
    ),
    "minimax-m3": nested("minimax_m3_vl", "MiniMaxM3Sparse", config(
        None, "", 60, 6144, 64, 4, 3072, 200_064, head_dim=128,
        dense_intermediate_size=12288, shared_intermediate_size=3072, n_shared_experts=1,
        num_local_experts=128, num_experts_per_tok=4, moe_layer_freq=[0] * 3 + [1] * 57,
        sparse_attention_config={
            "use_sparse_attention": True,
            "sparse_attention_freq": [0] * 3 + [1] * 57,
            "sparse_disable_index_value": [0] * 3 + [1] * 57,
            "sparse_index_dim": 128,
            "sparse_num_index_heads": 4,
            "sparse_block_size": 128,
            "sparse_topk_blocks": 16,
            "sparse_init_block": 0,
            "sparse_local_block": 1,
            "sparse_score_type": "max",
        },
        hidden_act="swigluoai", num_mtp_modules=1,
    )) | {"architectures": ["MiniMaxM3SparseForCausalLM"]},
    "hy-v4": config(
        "hy_v4", "HYV4", 34, 2816, 32, 32, 6912, 120_832, hc_mult=4,
        layer_types=["deepseek_sparse_attention"] * 34,
        indexer_types=["full", *["full", "shared", "shared", "shared"] * 8, "full"],
        mlp_layer_types=["dense"] + ["sparse"] * 33, **indexer(16), **routed(256, 8, 768),
        **latent(1536, 192, 256),
    ),
    "deepseek-v4": config(
        "deepseek_v4", "DeepseekV4", 43, 4096, 64, 1, None, 129_280, head_dim=512,
        compress_ratios=[0, 0, *[4, 128] * 20, 4, 0], sliding_window=128, q_lora_rank=1024,
        o_lora_rank=1024, o_groups=8, qk_rope_head_dim=64, num_hash_layers=3, hc_mult=4,
        num_nextn_predict_layers=1, expert_dtype="fp4", **indexer(64, 512),
        **routed(256, 6, 2048, dense=0), hc_eps=1e-6, hc_sinkhorn_iters=20, swiglu_limit=10.0,
        norm_topk_prob=True, scoring_func="sqrtsoftplus", compress_rope_theta=160_000,
        rope_scaling={"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
    ),
    "qwen3-next": config(
        "qwen3_next", "Qwen3Next", 48, 2048, 16, 2, 5120, 151_936, head_dim=256,
        full_attention_interval=4, **delta_net(32),
        **experts(512, 10, 512, shared_expert_intermediate_size=512),
    ),
    "qwen3.5": nested("qwen3_5", "Qwen3_5", config(
        "qwen3_5_text", "", 64, 5120, 24, 4, 17408, 248_320, layer_types=every(4, 64, LINEAR),
        **_QWEN3_5, **delta_net(48),
    )),
    "qwen3.5-moe": nested("qwen3_5_moe", "Qwen3_5Moe", config(
        "qwen3_5_moe_text", "", 40, 2048, 16, 2, None, 248_320, layer_types=every(4, 40, LINEAR),
        **_QWEN3_5, **delta_net(32), **experts(256, 8, 512, shared_expert_intermediate_size=512),
    )),
    "olmo-hybrid": config(
        "olmo_hybrid", "OlmoHybrid", 32, 3840, 30, 30, 11008, 100_352,
        layer_types=every(4, 32, LINEAR), **delta_net(30, 30, 96, 192),
    ),
    "kimi-linear": config(
        "kimi_linear", "KimiLinear", 27, 2304, 32, 32, 9216, 163_840, head_dim=72,
        num_experts=256, num_experts_per_token=8, num_shared_experts=1,
        moe_intermediate_size=1024, **latent(None), **kimi(27, 32),
    ),
    "kimi-k3": config(
        "kimi_linear", "KimiLinear", 93, 7168, 96, 96, 33792, 163_840, num_experts=896,
        num_experts_per_token=16, num_shared_experts=2, moe_intermediate_size=3072,
        routed_expert_hidden_size=3584, mla_use_output_gate=True, **latent(1536),
        **kimi(93, 96, use_full_rank_gate=True),
    ),
    "glm-5-next": config(
        "glm5_next_text", "Glm5Next", 45, 4096, 64, 64, 12288, 154_880, index_kpool=16,
        mhc=True, mla_use_nope=True, indexer_rope_interleave=True, scoring_func="sigmoid",
        topk_method="noaux_tc", num_nextn_predict_layers=1,
        layer_types=every(4, 45, LINEAR, "deepseek_sparse_attention"), **indexer(32),
        linear_attn_config={"head_dim": 128, "num_heads": 64, "short_conv_kernel_size": 4},
        **routed(288, 8, 2048, dense=3), **latent(1536, 256, 256) | {"qk_rope_head_dim": 0},
    ),
    "qwen4-exp": config(
        "qwen4_exp_text", "Qwen4Exp", 48, 2560, 24, 2, None, 248_320, head_dim=256,
        layer_types=every(4, 48, LINEAR), indexer_n_heads=4, indexer_kv_heads=1,
        indexer_head_dim=128, indexer_budget=2048, indexer_compress_ratio=4, hc_count=4,
        hc_lowrank=320, mamba_ssm_dtype="float32", ple_layer_ids=[2], ple_conv_kernel_size=4,
        ple_embed_dim=2560, ngram_size=3, heads_per_ngram=8, ngram_vocab_size_base=20_000_000,
        eos_token_id=248_044, partial_rotary_factor=0.25, output_gate_type="sigmoid",
        **delta_net(48),
        **experts(512, 10, 640, shared_expert_intermediate_size=640),
    ),
    "ling-2.5": config("bailing_hybrid", "BailingMoeV2_5", *_LING, **_LING_MIXERS),
    "ling-3": config(
        "bailing_hybrid", "BailingMoeV3", *_LING, short_conv_kernel_size=4, no_kda_lora=True,
        kda_safe_gate=True, kda_lower_bound=-5.0, **_LING_MIXERS,
    ),
    "nemotron-h": config(
        "nemotron_h", "NemotronH", 118, 8192, 64, 8, 32768, 131_072, attention_head_dim=128,
        **nemotron("M-M-M-M*-" + "M-M-M-M-M*-" * 9 + "M-" * 5, 256, 256),
    ),
    "nemotron-3": config(
        "nemotron_h", "NemotronH", 88, 4096, 32, 2, 2688, 131_072, head_dim=128,
        mamba_ssm_cache_dtype="float32", moe_latent_size=1024, num_nextn_predict_layers=1,
        moe_shared_expert_intermediate_size=5376, mtp_hybrid_override_pattern="*E",
        **nemotron(_SUPER, 128), **routed(512, 22, 2688, dense=0),
    ),
    "granite-4": config(
        "granitemoehybrid", "GraniteMoeHybrid", 40, 4096, 32, 8, 768, 100_352,
        layer_types=(["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4, num_local_experts=72,
        num_experts_per_tok=10, shared_intermediate_size=1536, tie_word_embeddings=True,
        position_embedding_type="nope", **mamba2(128, 64, 128),
    ),
    "falcon-h1": config(
        "falcon_h1", "FalconH1", 72, 5120, 20, 4, 21504, 261_120, head_dim=128,
        attn_layer_indices=None, mamba_d_ssm=4096, mlp_expansion_factor=8,
        **mamba2(32, 128, 256, 2),
    ),
    "jamba": config(
        "jamba", "Jamba", 32, 4096, 32, 8, 14336, 65536, attn_layer_period=8,
        attn_layer_offset=4, expert_layer_period=2, expert_layer_offset=1, num_experts=16,
        num_experts_per_tok=2, mamba_d_state=16, mamba_d_conv=4, mamba_expand=2,
        mamba_dt_rank=256, sliding_window=None,
    ),
    "zamba2": config(
        "zamba2", "Zamba2", 54, 2560, 32, 32, 10240, 32000, attention_head_dim=160,
        kv_channels=80, layers_block_type=every(6, 54, "mamba", "hybrid"), n_mamba_heads=80,
        mamba_headdim=64, mamba_ngroups=1, mamba_d_state=64, mamba_d_conv=4, mamba_expand=2,
        num_mem_blocks=2, hidden_act="gelu",
    ),
    "lfm2": config(
        "lfm2", "Lfm2", 16, 2048, 32, 8, None, 65536, block_ff_dim=12288, conv_L_cache=3,
        conv_dim=2048, full_attn_idxs=[2, 5, 8, 10, 12, 14], block_auto_adjust_ff_dim=True,
        block_multiple_of=256, block_ffn_dim_multiplier=1.0, block_dim=2048, num_heads=32,
    ),
    "lfm2-moe": config(
        "lfm2_moe", "Lfm2Moe", 24, 2048, 32, 8, 7168, 65536, conv_L_cache=3, num_dense_layers=2,
        layer_types=["conv", "conv", FULL, "conv"] * 6, **experts(32, 4, 1792),
    ),
    "mamba": config(
        "mamba", "Mamba", None, 2560, None, None, 5120, 50280, n_layer=64, num_hidden_layers=64,
        time_step_rank=160, **_MAMBA,
    ),
    "falcon-mamba": config(
        "falcon_mamba", "FalconMamba", 64, 4096, None, None, 8192, 65024, time_step_rank=256,
        tie_word_embeddings=False, **_MAMBA,
    ),
    "mamba-2": config(
        "mamba2", "Mamba2", 64, 4096, None, None, 8192, 32768, num_heads=128, head_dim=64,
        n_groups=8, **_MAMBA | {"state_size": 128},
    ),
    "minimax-m1": config(
        "minimax_m1", "MiniMaxM1", 80, 6144, 64, 8, 9216, 200_064, head_dim=128,
        attn_type_list=every(8, 80, 0, 1), num_local_experts=32, num_experts_per_tok=2,
        shared_intermediate_size=0, sliding_window=None,
    ),
}
# fmt: on
