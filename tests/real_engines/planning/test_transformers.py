"""The planner against every causal LM of transformers, at the size of its default config."""

import json
import re
from collections import Counter

import pytest
import torch
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from kvtier import InvalidArgument
from kvtier.planning.models.config import Config
from kvtier.planning.models.families import CHECKED, names
from kvtier.planning.models.find import from_config
from kvtier.planning.models.precision import Serving
from tests.planning.planner.families import CONFIGS
from tests.real_engines.planning.hollow import cache_of, hollow

pytestmark = pytest.mark.timeout(900)

TOKENS = 2
REFUSED = names("""
    bart bigbird_pegasus blenderbot blenderbot-small marian mbart musicgen musicgen_melody mvp
    pegasus plbart prophetnet whisper
    blt cpmant dory gemma4_unified_assistant hrm_text inkling2_loop_text kolibri1_1 mllama
    openai-gpt recurrent_gemma reformer rwkv trocr xlm xlnet xlstm zamba
""")
# The first has no default config, and the others are tested by their language model's own type.
LEFT_OUT = {"gemma4_assistant", "gemma3n", "qwen4_exp"}
KINDS = [kind for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if kind not in LEFT_OUT]
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
ROUTED = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
INDEXER |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
# What the default config lacks for a model that runs, or for one with every kind of layer.
SETTINGS = {
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": None}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 10_000.0, "clip_qkv": 8.0},
        "d_model": 2048,
        "ffn_config": {"hidden_size": 2048},
    },
    "deepseek_v2": ROUTED,
    "dots1": ROUTED,
    "ergo": {"num_experts": 8},
    "granitemoehybrid": HYBRID,
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 8, "moe_topk": [2] * 32},
    "lfm2": {"full_attn_idxs": [2, 5]},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "minimax_m3_vl_text": {"sparse_attention_config": {"sparse_attention_freq": [0, 1] * 30}},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp_text": INDEXER,
    "xmod": {"default_language": "en_XX"},
}
# They have a vision tower that is large beside them, or parts that the planner does not count.
ROUGH_WEIGHTS = names("""
    electra fuyu git got_ocr2 jetmoe moshi moss_transcribe_diarize phi4_multimodal rembert roc_bert
    xmod
""")


def planned(config, serving=None):
    fields = json.loads(config.to_json_string(use_diff=False))
    return from_config(config.model_type, Config(fields), serving or Serving("bfloat16"))


def tensors(value, name=""):
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from tensors(item, f"{name}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from tensors(item, name)


def measured(cache):
    """In elements: a token by window, a token in indexers, convolutions, and matrices."""
    kv, other = Counter(), Counter()
    other["recurrent_states"] = sum(
        it.numel() for _, it in tensors(vars(cache).get("linear_cache"))
    )
    for layer in getattr(cache, "self_attention_cache", cache).layers:
        for name, tensor in tensors(vars(layer)):
            if name in (".keys", ".values"):
                kv[getattr(layer, "sliding_window", None)] += tensor.numel() // TOKENS
            elif name.startswith(".conv_states"):
                other["channels"] += tensor[..., 0].numel()
                other["conv_states"] += tensor.numel()
                other["state_bytes"] += tensor.nbytes
            elif name.startswith(".recurrent_states"):
                other["recurrent_states"] += tensor.numel()
                other["state_bytes"] += tensor.nbytes
            elif name == ".compressed_states.indexer":
                other["keys"] += tensor.shape[-1]
    return +kv, other


@pytest.mark.parametrize("kind", KINDS)
def test_each_is_counted_right_or_refused(kind):
    config = AutoConfig.for_model(kind, **SETTINGS.get(kind, {}))
    if kind in REFUSED:
        with pytest.raises(
            InvalidArgument, match=f"{re.escape(config.model_type)}: (it is|the pl|no)"
        ):
            planned(config)
        return
    if getattr(config, "is_decoder", None) is False:
        config.is_decoder = True
    model, real = planned(config), hollow(config)
    assert not model.warnings
    if kind not in ROUGH_WEIGHTS:
        assert model.weights.total == pytest.approx(real.parameter_count, rel=0.05)
    kv, other = measured(cache_of(real, TOKENS))

    keys = [layer for layer in model.layers if "indexer" in layer.shape]
    assert other["keys"] == sum(int(re.search(r"\d+", layer.shape)[0]) for layer in keys)
    if kind in ("deepseek_v4", "minicpm3"):
        # Their caches have another form in vLLM, and are tested there.
        assert set(kv) <= {layer.window for layer in model.layers}
        return
    ours = Counter()
    for layer in model.layers:
        ours[layer.window] += layer.token_bytes.on(1) / 2 * (layer not in keys)
    assert +ours == kv

    states = [state for state in model.states if "compressed" not in state.shape]
    if not any(state.is_recurrent for state in states):
        assert sum(state.on(1) for state in states) == other["state_bytes"]
        return
    if other["recurrent_states"]:
        states = planned(config, Serving("bfloat16", "float32")).states
    # vLLM keeps one input of a convolution less than transformers does.
    expected = 2 * (other["conv_states"] - other["channels"]) + 4 * other["recurrent_states"]
    assert sum(state.on(1) for state in states if state.is_recurrent) == expected


def test_every_type_that_the_planner_calls_checked_is():
    configs = (
        AutoConfig.for_model(kind, **SETTINGS.get(kind, {})) for kind in set(KINDS) - REFUSED
    )
    swept = {Config(config.to_dict()).kind for config in configs}
    assert swept | {Config(fields).kind for fields in CONFIGS.values()} == CHECKED
