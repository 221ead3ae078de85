"""The planner's models against those that transformers really builds."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from kvtier import InvalidArgument
from kvtier.planning.models.config import Config
from kvtier.planning.models.find import find_model, from_config
from tests.engines.transformers.models import SIZES, ids, tiny

MLA = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 12,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 6,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 16,
    "first_k_dense_replace": 1,
}
WINDOW = {"sliding_window": 8, "num_hidden_layers": 6}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
OLD = {"intermediate_size": None, "n_positions": 32}
CASES = {
    "gqa": ("llama", {}),
    "mha": ("llama", {"num_key_value_heads": 4}),
    "wide-heads": ("qwen3", {"head_dim": 24}),
    "mqa": ("gpt_bigcode", OLD | {"num_key_value_heads": 1}),
    "old-names": ("gpt2", OLD | {"num_key_value_heads": None}),
    "mla": ("deepseek_v3", MLA),
    "mla-v2": ("deepseek_v2", MLA | {"q_lora_rank": None, "n_shared_experts": 2}),
    "all-sliding": ("mistral", WINDOW),
    "no-window": ("mistral", {"sliding_window": None}),
    "window-unused": ("qwen2", WINDOW),
    "late-sliding": ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 4}),
    "qwen-moe": ("qwen2_moe", WINDOW | EXPERTS | {"use_sliding_window": True}),
    "alternating": ("gemma2", WINDOW | {"head_dim": 8}),
    "five-to-one": ("gemma3_text", WINDOW | {"head_dim": 8}),
    "three-to-one": ("cohere2", WINDOW),
    "sinks": ("gpt_oss", WINDOW | {"head_dim": 8, "num_local_experts": 4}),
    "chunked": ("llama4_text", {"attention_chunk_size": 8, "num_hidden_layers": 4, "head_dim": 8}),
    "shared-layers": (
        "gemma4_text",
        WINDOW
        | {"num_hidden_layers": 12, "num_kv_shared_layers": 6, "head_dim": 8}
        | {"global_head_dim": 16, "hidden_size_per_layer_input": 0},
    ),
}


def cache_bytes(model, tokens):
    """What attention reads at the last token. Between steps, a window keeps one token less."""
    with torch.no_grad():
        cache = model(input_ids=ids(tokens), use_cache=True).cache
    total = 0
    for layer in cache.layers:
        if getattr(layer, "keys", None) is not None:
            kept = layer.keys.shape[2]
            total += (layer.keys.nbytes + layer.values.nbytes) // kept * min(kept + 1, tokens)
    return total


@pytest.mark.parametrize("case", CASES)
def test_bytes_equal_those_of_a_real_cache(tmp_path, case):
    kind, settings = CASES[case]
    real = tiny(kind, **settings)
    real.config.dtype = real.dtype
    real.config.save_pretrained(tmp_path)
    model = find_model(str(tmp_path))
    assert model.token_bytes() * 5 == cache_bytes(real, 5)
    assert model.session_bytes(30) == cache_bytes(real, 30)
    assert model.weights.total == pytest.approx(real.num_parameters(), rel=0.08)

    # Most configs on the Hub are older than layer_types.
    fields = json.loads((tmp_path / "config.json").read_text())
    fields.pop("layer_types", None)
    if fields.pop("per_layer_config", None):
        fields["global_head_dim"] = settings["global_head_dim"]
    assert from_config("old", Config(fields)).layers == model.layers


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_dtype_is_the_configs(tmp_path, plan, dtype):
    real = tiny().to(dtype)
    real.save_pretrained(tmp_path)
    answer = plan("--context 20 --turns 1 --model", tmp_path / "config.json")
    assert answer["kv_bytes_per_session"] == cache_bytes(real, 20)
    assert (
        plan("--dtype FP8 --turns 1 --model", tmp_path)["kv_bytes_per_token"]
        == cache_bytes(real, 1) // 2
    )


@pytest.mark.parametrize("kind", ["llama", "mixtral", "deepseek_v3", "gpt_oss"])
def test_weights_at_full_size(kind):
    config = AutoConfig.for_model(kind)
    with torch.device("meta"):
        real = AutoModelForCausalLM.from_config(config)
    model = from_config(kind, Config(config.to_dict()))
    assert model.weights.total == pytest.approx(real.num_parameters(), rel=0.002)


def test_a_multimodal_config_that_leaves_out_its_defaults():
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34}
    fields = {"text_config": text | {"sliding_window": 1024}, "torch_dtype": "float16"}
    whole = AutoConfig.for_model("gemma3", **json.loads(json.dumps(fields))).to_dict()
    model = from_config("sparse", Config(fields))
    assert model.layers == from_config("whole", Config(whole)).layers
    assert model.session_bytes(8192) == (5 * 8192 + 29 * 1024) * 4 * 256 * 2 * 2
    assert model.dtype == "float16"


def test_gpus_hold_copies_of_heads_that_they_cant_split():
    grouped = from_config("gqa", Config(SIZES))
    latent = from_config("mla", Config(SIZES | MLA))
    assert [grouped.session_bytes(1, gpus) for gpus in (1, 2, 8)] == [128, 128, 512]
    assert [latent.session_bytes(1, gpus) for gpus in (1, 2, 8)] == [64, 128, 512]
    assert (grouped.token_bytes(8), latent.token_bytes(8)) == (512, 64)


@pytest.mark.parametrize(
    ("settings", "bits"),
    [
        ({"quant_method": "awq", "bits": 4}, 4),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32}, 4.5),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 4.5),
        ({"quant_method": "fp8"}, 8),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False}, 4),
        ({"config_groups": {"group_0": {"weights": {"num_bits": 8}}}}, 8),
        ({"quant_method": "unheard-of"}, 16),
    ],
)
def test_quantized_weights_leave_the_kv_as_it_is(settings, bits):
    model = from_config("packed", Config(SIZES | {"quantization_config": settings}))
    assert model.weight_bytes == model.weights.dense * bits // 8 + 2 * 2 * 128 * 32
    assert model.token_bytes() == 128


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1,\n}', "line 2: not JSON"),
        ("[]", "one JSON object"),
        ("{}", "num_hidden_layers is missing"),
        ({"num_hidden_layers": 2.5}, "whole number"),
        ({"num_hidden_layers": 10**9}, "more than any model"),
        ({"num_key_value_heads": [2, 4]}, "num_key_value_heads must be a whole number"),
        ({"layer_types": ["full_attention"]}, "names 1 layers"),
        ({"layer_types": ["novel", "novel"]}, "'novel' layers"),
        ({"layer_types": ["sliding_attention"] * 2}, "sliding_window is missing"),
        ({"mamba_d_state": 16}, "no model_type, nor how mamba_d_state"),
        ({"model_type": "novel", "num_kv_heads": 1}, "'novel', nor how num_kv_heads"),
        ({"model_type": "novel", "layer_types": ["mamba"] * 2}, "state of its linear_attention"),
        ({"model_type": "llama", "mamba_d_state": 16}, "how mamba_d_state changes"),
        ({"model_type": "mllama_text_model"}, "attends to images"),
        ({"model_type": "rwkv"}, "KV of rwkv models"),
        ({"model_type": "granitemoehybrid"}, "layer_types is missing"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M?"}, "what '.' in hybrid_over"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M*"}, "mamba_d_state is missing"),
        ({"quantization_config": {"kv_cache_quant_algo": "NVFP4"}}, "needs --dtype"),
        ({"is_encoder_decoder": True}, "encoder-decoder"),
        ({"use_sliding_window": "maybe"}, "true or false"),
        ({"dtype": "float128"}, "float128"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_config_that_cant_be_counted_is_refused(tmp_path, text, message):
    (tmp_path / "config.json").write_text(
        text if isinstance(text, str) else json.dumps(SIZES | text)
    )
    with pytest.raises(InvalidArgument, match=message):
        find_model(str(tmp_path))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(tmp_path, encoding):
    text = json.dumps(SIZES | {"num_hidden_layers": "2", "hidden_size": 32.0}, indent=2)
    (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
    assert find_model(str(tmp_path)).token_bytes() == 128
