"""A tiny random model of each recurrent family, and what vLLM needs to run it on a CPU."""

import copy
from typing import NamedTuple

import safetensors.torch
import torch
import transformers

VOCABULARY = 512
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# Large weights, so that the output depends on every layer's state.
WIDTH = TOKENS | {"hidden_size": 128, "num_hidden_layers": 4, "initializer_range": 0.1}
SIZES = WIDTH | {
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_state": 32, "mamba_chunk_size": 64}
DELTA = SIZES | {
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
QWEN = DELTA | {"head_dim": 64}
EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
# transformers has dropped these names of the published config, which vLLM reads.
KIMI = {
    "linear_attn_config": {
        "kda_layers": [1, 2, 3],
        "full_attn_layers": [4],
        "num_heads": 2,
        "head_dim": 64,
        "short_conv_kernel_size": 4,
    },
    "mla_use_nope": True,
    "num_experts": None,
}
# vLLM's gated delta rule for a CPU takes nothing else.
BFLOAT16 = {"dtype": "bfloat16"}
# With vLLM's own for a CPU, these models' output depends on how their prefill is cut.
PLAIN_OPERATORS = {"compilation_config": {"custom_ops": ["none"]}}


class Family(NamedTuple):
    config: transformers.PreTrainedConfig
    options: dict | None = None
    """For `LLM`."""
    stand_in: str | None = None
    """From stand_ins.py."""


FAMILIES = {
    "lfm2": Family(
        transformers.Lfm2Config(
            **SIZES, conv_dim=128, block_dim=128, layer_types=["conv"] * 3 + ["full_attention"]
        ),
        PLAIN_OPERATORS,
    ),
    "qwen3_next": Family(transformers.Qwen3NextConfig(**QWEN, **EXPERTS), BFLOAT16),
    "qwen3_5": Family(transformers.Qwen3_5TextConfig(**QWEN), BFLOAT16),
    "nemotron_h": Family(
        transformers.NemotronHConfig(
            **{name: size for name, size in SIZES.items() if name != "num_hidden_layers"},
            hybrid_override_pattern="M-*M",
            head_dim=32,
            mamba_num_heads=8,
            mamba_head_dim=32,
            ssm_state_size=32,
            n_groups=2,
        ),
        stand_in="mamba2_checkpoints",
    ),
    "granite4": Family(
        transformers.GraniteMoeHybridConfig(
            **SIZES,
            **MAMBA2,
            layer_types=["mamba", "attention"] * 2,
            num_local_experts=0,
            shared_intermediate_size=256,
            attention_multiplier=0.2,
        ),
        stand_in="mamba2_checkpoints",
    ),
    "falcon_h1": Family(
        transformers.FalconH1Config(**SIZES, **MAMBA2, mamba_d_ssm=256, head_dim=32),
        stand_in="mamba2_checkpoints",
    ),
    "zamba2": Family(
        transformers.Zamba2Config(
            **SIZES | {"num_key_value_heads": 4}, layers_block_type=["mamba", "hybrid"] * 2
        ),
        stand_in="mamba2_checkpoints",
    ),
    "jamba": Family(
        transformers.JambaConfig(**SIZES, num_experts=1, attn_layer_period=2, attn_layer_offset=1),
        stand_in="mamba1",
    ),
    # vLLM's CPU kernel for MLA takes only the default head sizes.
    "kimi_linear": Family(
        transformers.KimiLinearConfig(
            **SIZES | {"num_key_value_heads": 4},
            layer_types=DELTA["layer_types"],
            mlp_layer_types=["dense"] * 4,
            linear_num_heads=2,
            linear_head_dim=64,
        ),
        PLAIN_OPERATORS | {"hf_overrides": KIMI},
        "kimi",
    ),
    "mamba": Family(transformers.MambaConfig(**WIDTH), stand_in="mamba1"),
    "falcon_mamba": Family(transformers.FalconMambaConfig(**WIDTH), stand_in="mamba1"),
    "mamba2": Family(
        transformers.Mamba2Config(**WIDTH, num_heads=8, head_dim=32, state_size=32, n_groups=2),
        stand_in="mamba2_checkpoints",
    ),
}


def build(name, folder, **changes):
    torch.manual_seed(0)
    (config := copy.deepcopy(FAMILIES[name].config)).update(changes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    if name == "kimi_linear":
        # transformers writes a dense layer under the name that is for experts.
        tensors = safetensors.torch.load_file(path := folder / "model.safetensors")
        renamed = {key.replace("block_sparse_moe", "mlp"): one for key, one in tensors.items()}
        safetensors.torch.save_file(renamed, path)
