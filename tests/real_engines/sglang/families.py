"""The smallest model of each family that still has all of its kinds of layer."""

import json
from typing import NamedTuple

from safetensors.torch import load_file, save_file

from tests.real_engines.sglang.models import TINY, tiny


class Family(NamedTuple):
    kind: str
    settings: dict
    flags: str = "--max-mamba-cache-size 16"
    pools: tuple = ("mamba",)
    """Those beside the main one that the logits depend on."""
    dtype: str = "float32"
    page_tokens: int = 64

    def save(self, folder):
        if "architectures" in self.settings:  # For `PoolReader`, which has no weights.
            folder.mkdir()
            config = TINY | {"model_type": self.kind, "dtype": self.dtype} | self.settings
            (folder / "config.json").write_text(json.dumps(config))
            return folder
        tiny(folder, self.kind, **{"num_hidden_layers": 2} | self.settings)
        weights = load_file(folder / "model.safetensors")
        # A state that decays slowly, so that the logits depend on it many tokens later.
        weights |= {name: one * 0 - 4 for name, one in weights.items() if name.endswith("A_log")}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        # transformers leaves out the names that SGLang reads, where it has others for them.
        file = folder / "config.json"
        file.write_text(
            json.dumps(self.settings | json.loads(file.read_text()) | {"dtype": self.dtype})
        )
        return folder


GATED_DELTA = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
MAMBA = {"mamba_n_heads": 2, "mamba_d_state": 16, "mamba_chunk_size": 64, "mamba_expand": 1}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 256,
}
INDEXED = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "index_topk": 2048,
    "index_head_dim": 128,
    "index_n_heads": 64,
}
READ_INDEXER = "--load-format dummy", ("indexer",), "bfloat16"
COMPRESSED = "c4", "c4_indexer", "c4_state", "c4_indexer_state", "c128"

FAMILIES = {
    "qwen3_next": Family(
        "qwen3_next",
        GATED_DELTA | EXPERTS | {"num_experts": 2, "shared_expert_intermediate_size": 32},
        dtype="float16",
    ),
    "qwen3_5": Family("qwen3_5_text", GATED_DELTA, dtype="float16"),
    "nemotron_h": Family(
        "nemotron_h",
        {
            "layers_block_type": ["mamba", "attention", "mlp"],
            "num_hidden_layers": 3,
            "head_dim": 32,
            "ssm_state_size": 16,
            "mamba_num_heads": 2,
            "mamba_n_groups": 1,
            "n_groups": 1,
            "expand": 1,
            "chunk_size": 64,
        },
    ),
    "granite_4": Family(
        "granitemoehybrid",
        MAMBA
        | {
            "layer_types": ["mamba", "attention"],
            "num_local_experts": 0,
            "shared_intermediate_size": 32,
        },
    ),
    "falcon_h1": Family("falcon_h1", MAMBA | {"mamba_d_ssm": 128, "head_dim": 32}),
    "kimi_linear": Family(
        "kimi_linear",
        LATENT
        | EXPERTS
        | {
            "linear_attn_config": {
                "kda_layers": [1],
                "full_attn_layers": [2],
                "head_dim": 32,
                "num_heads": 2,
                "short_conv_kernel_size": 4,
            },
            "mla_use_nope": True,
            "mlp_layer_types": ["sparse", "sparse"],
            "num_local_experts": 2,
            "pad_token_id": 0,
        },
    ),
    # SGLang keeps its state only with pages of one token.
    "lfm2": Family(
        "lfm2",
        {"layer_types": ["conv", "full_attention"], "tie_word_embeddings": False},
        page_tokens=1,
    ),
    "minimax_m2": Family(
        "minimax_m2",
        {
            "head_dim": 32,
            "rotary_dim": 32,
            "num_local_experts": 2,
            "scoring_func": "sigmoid",
            "use_routing_bias": True,
            "use_qk_norm": True,
        }
        | EXPERTS,
        "",
        (),
    ),
    "deepseek_v3": Family(
        "deepseek_v3",
        LATENT
        | {
            "q_lora_rank": 32,
            "first_k_dense_replace": 2,
            "moe_layer_freq": 1,
            "rope_parameters": YARN,
        },
        "",
        (),
    ),
    "deepseek_v32": Family(
        "deepseek_v32", INDEXED | {"architectures": ["DeepseekV32ForCausalLM"]}, *READ_INDEXER
    ),
    "glm_5": Family(
        "glm_moe_dsa", INDEXED | {"architectures": ["GlmMoeDsaForCausalLM"]}, *READ_INDEXER
    ),
    "minimax_m3": Family(
        "minimax_m2",
        {
            "architectures": ["MiniMaxM3SparseForCausalLM"],
            "head_dim": 128,
            "sparse_attention_config": {
                "sparse_attention_freq": [0, 1, 1, 1],
                "sparse_disable_index_value": [0, 1, 1, 1],
                "sparse_index_dim": 128,
                "sparse_block_size": 128,
            },
        },
        *READ_INDEXER,
        page_tokens=128,
    ),
    "deepseek_v4": Family(
        "deepseek_v4",
        {
            "architectures": ["DeepseekV4ForCausalLM"],
            "compress_ratios": [0, 4, 128, 4],
            "num_key_value_heads": 1,
            "head_dim": 512,
            "qk_rope_head_dim": 64,
            "index_head_dim": 128,
            "index_n_heads": 64,
            "index_topk": 512,
            "hc_mult": 4,
            "sliding_window": 128,
        },
        "--load-format dummy --swa-full-tokens-ratio 1",
        ("swa", *(f"deepseek_v4_{name}" for name in COMPRESSED)),
        "bfloat16",
        page_tokens=256,
    ),
}
