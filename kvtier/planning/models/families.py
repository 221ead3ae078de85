"""The model types that the planner knows, those that it refuses, and what their configs omit."""

import re
from collections.abc import Mapping
from typing import Any


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# `make test-engines` compares each with the cache of transformers, of vLLM, or of both.
CHECKED = names("""
    afmoe apertus apertus1p5 arcee aria axk1 axk2 bailing_hybrid bamba beam bert bert-generation
    big_bird biogpt bitnet bloom camembert codegen cohere cohere2 cohere2_moe cohere_compass ctrl
    cwm data2vec-text dbrx deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 diffllama doge dots1
    dots3_note electra emu3_text_model ergo ernie ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe
    falcon falcon_h1 falcon_mamba flex_olmo flint gemma gemma2 gemma3 gemma3n gemma4 git glm glm4
    glm4_moe glm4_moe_lite glm5_next glm_moe_dsa gpt2 gpt_bigcode gpt_neo gpt_neox gpt_neox_japanese
    gpt_oss gptj granite granite_swa granitemoe granitemoe_swa granitemoehybrid granitemoeshared
    helium hunyuan_v1_dense hunyuan_v1_moe hy_v3 hy_v4 hyperclovax inkling inkling2 internlm3
    iquestcoder jais2 jamba jetmoe kimi_linear kolibri1 laguna lara_mini lfm2 lfm2_moe lfm3 llama
    llama4 longcat_flash mamba mamba2 megatron-bert mellum mimo_v2_flash minicpm3 minicpm5_moe
    minimax minimax_m2 minimax_m3_vl ministral ministral3 mistral mixtral modernbert-decoder moshi
    mpt muse_glimmer nanochat nemotron nemotron-nas nemotron_h olmo olmo2 olmo3 olmo_hybrid olmoe
    opt param2moe persimmon phi phi3 phi4_multimodal phimoe qwen2 qwen2_moe qwen3 qwen3_5
    qwen3_5_moe qwen3_moe qwen3_next qwen4 qwen4_exp qwen4_moe rembert roberta roberta-prelayernorm
    roc_bert roformer sarvam_mla sarvam_moe seed_oss smollm3 solar_open stablelm starcoder2 step3p5
    vaultgemma xglm xlm-roberta xlm-roberta-xl xmod youtu zamba2 zaya
""")
_SAME_AS = {"kimi_k2": "deepseek_v3", "mimo_v2": "mimo_v2_flash", "step3p7": "step3p5"}
_SAME_AS |= dict.fromkeys(("minimax_m1", "minimax_text_01"), "minimax")
_SAME_AS |= {"minimax_m3": "minimax_m3_vl", "gemma4_unified": "gemma4", "gpt-sw3": "gpt2"}
_SAME_AS |= {"inkling_model": "inkling", "inkling_mm_model": "inkling"}
_SAME_AS |= dict.fromkeys(("mimo", "qwen2_vl", "qwen2_5_vl", "qwen2_5_omni"), "qwen2")
_SAME_AS |= {"qwen3_vl": "qwen3", "qwen3_vl_moe": "qwen3_moe", "qwen3_omni_moe": "qwen3_moe"}
_SAME_AS |= {"glm4v": "glm4", "glm4v_moe": "glm4_moe"}
_BY_CLASS = {re.sub("[^a-z0-9]", "", kind): kind for kind in CHECKED}

_REFUSED = {
    "it runs its layers several times": "dory hrm inkling2_loop iquestloopcoder ouro",
    "it attends to images that are not among its tokens": "mllama mllama_text_model",
    "it keeps no KV between steps": "openai-gpt",
    "its cache follows rules of its own": (
        "blt cpmant deepseek_v41 kolibri1_1 recurrent_gemma reformer rwkv step3 trocr xlm xlnet "
        "xlstm zamba"
    ),
}
# In a config of another type, such a field shows that the rules here may give a wrong answer.
_TELLING = re.compile(
    "mamba|ssm|linear_(?!bias)|(?<!pre_)conv(?!ert)|recurr|loop|hybrid|state_size|compress|sparse_at"
    "|index_|indexer|swa_|window|chunk_size$|(^|_)kv(_|$)|key_value|query_group|head_(dim|size)"
    "|d_head|dim_head|per_head|block_(configs|types)|layer_group|cla_|cross_attention_layers"
    "|att(n|ention)_(layer|type|interval|pattern)|layer_pattern"
)
# No type that is checked has the first, and only one with recurrent layers the second.
_FOREIGN = re.compile("use_cla|kv_source_layers|cross_attention_layers|n_recurrent_layers")
_RECURRENT = re.compile("(mamba|ssm|linear_(attn|conv|key|value|num))_.*")
_PLAIN = {"num_key_value_heads", "head_dim", "v_head_dim", "kv_channels", "kv_lora_rank"}
_PLAIN |= {"qk_head_dim", "qk_nope_head_dim", "qk_rope_head_dim", "attention_head_dim"}
_PLAIN |= {"sliding_window", "use_sliding_window", "max_window_layers", "sliding_window_pattern"}

_TIED = {"tie_word_embeddings": True}
_GEMMA = _TIED | {"head_dim": 256}
_EVERY_FOURTH = {"full_attention_interval": 4}
# A config leaves out what equals its class's default. Source: transformers, configuration_*.py.
DEFAULTS: dict[str, dict[str, Any]] = {
    "cohere": _TIED,
    "cohere2": _TIED | {"sliding_window_pattern": 4},
    "deepseek_v4": {"index_head_dim": 128},
    "falcon": {"multi_query": True},
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"sliding_window": 4096, "sliding_window_pattern": 2},
    "gemma3": _GEMMA
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262_208}
    | {"sliding_window": 4096, "sliding_window_pattern": 6},
    "gemma3n": _GEMMA | {"sliding_window_pattern": 5},
    "gemma4": _GEMMA | {"sliding_window_pattern": 6, "global_head_dim": 512},
    "gpt2": _TIED,
    "gpt_bigcode": {"multi_query": True},
    "gpt_oss": {"sliding_window_pattern": 2},
    "hunyuan_v1_moe": {"num_shared_experts": 1},
    "lfm2": _TIED | {"block_auto_adjust_ff_dim": True},
    "lfm2_moe": _TIED,
    "llama4": {"no_rope_layer_interval": 4, "num_shared_experts": 1},
    "mamba": _TIED,
    "minicpm3": _TIED,
    "mistral": {"sliding_window": 4096},
    "nemotron_h": {"mamba_ssm_cache_dtype": "float32", "mtp_hybrid_override_pattern": "*E"},
    "olmo3": {"sliding_window_pattern": 4},
    "olmo_hybrid": _EVERY_FOURTH,
    "qwen2": {"use_sliding_window": False},
    "qwen3": {"use_sliding_window": False, "head_dim": 128},
    "qwen3_5": _EVERY_FOURTH,
    "qwen3_5_moe": _EVERY_FOURTH,
    "qwen4_exp": _EVERY_FOURTH,
    "zamba2": _TIED,
    # These two come with an MTP layer that their configs don't name.
    "mimo_v2_flash": {"num_nextn_predict_layers": 1},
    "qwen3_next": _EVERY_FOURTH | {"num_nextn_predict_layers": 1},
}


def family(model_type: object, architectures: object) -> str:
    """A model with a type of its own often names the class of a known one."""
    kind = str(model_type or "").removesuffix("_text")
    kind = _SAME_AS.get(kind, kind)
    if kind in CHECKED or _refusal(kind) or not (isinstance(architectures, list) and architectures):
        return kind
    name = str(architectures[0]).removesuffix("ForCausalLM").lower().replace("_", "")
    return _BY_CLASS.get(name, kind)


def check_family(kind: str, fields: Mapping[str, Any], is_recurrent: bool) -> tuple[str, ...]:
    """Raises `ValueError` if its bytes could be wrong. Returns a warning if it is not known."""
    if reason := _refusal(kind):
        raise ValueError(f"the planner does not know the KV of {kind} models, as {reason}")
    if kind in CHECKED:
        # A model that brings code of its own may keep the type of the one that it was made from.
        for name in filter(fields.get, fields):
            if _FOREIGN.fullmatch(name) or (_RECURRENT.fullmatch(name) and not is_recurrent):
                raise ValueError(f"the planner does not know how {name} changes its KV")
        return ()
    named = f"the model type {kind!r:.60}" if kind else "a config with no model_type"
    for name, value in fields.items():
        if value and name not in _PLAIN and _TELLING.search(name):
            raise ValueError(f"the planner does not know {named}, nor how {name} changes its KV")
    return (
        f"The planner has not been checked on {named}, and takes its layers for ordinary "
        "attention. Compare the bytes with your engine's.",
    )


def _refusal(kind: str) -> str | None:
    return next((reason for reason, kinds in _REFUSED.items() if kind in kinds.split()), None)
