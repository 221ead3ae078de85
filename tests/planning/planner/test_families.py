"""Each family's bytes, against figures that tests/real_engines/planning has read from vLLM 0.32."""

import json

import pytest

from kvtier import InvalidArgument
from kvtier.planning.models.config import Config
from kvtier.planning.models.find import find_model, from_config
from kvtier.planning.models.precision import Serving
from tests.planning.planner.families import CONFIGS

# Bytes for a token, for a token past the windows, for whole windows, and of state. Then billions
# of parameters.
VLLM = {
    "llama-3.1": (131_072, 131_072, 0, 0, 8.03),
    "qwen2.5": (262_144, 262_144, 0, 0, 32.76),
    "qwen3": (262_144, 262_144, 0, 0, 32.76),
    "qwen3-moe": (192_512, 192_512, 0, 0, 235.09),
    "mistral": (131_072, 0, 536_870_912, 0, 7.24),
    "mixtral": (131_072, 131_072, 0, 0, 46.70),
    "phi-4": (204_800, 204_800, 0, 0, 14.66),
    "glm-4.7": (376_832, 376_832, 0, 0, 352.80),
    "minimax-m2": (253_952, 253_952, 0, 0, 228.69),
    "nemotron-nas": (200_704, 200_704, 0, 0, 49.49),
    "gemma-3": (507_904, 81_920, 436_207_616, 0, 27.01),
    "gemma-3n": (40_960, 8192, 16_777_216, 0, 6.84),
    "gemma-4": (225_280, 20_480, 209_715_200, 0, 25.25),
    "gemma-4-edge": (18_432, 6144, 6_291_456, 0, 4.63),
    "gpt-oss": (73_728, 36_864, 4_718_592, 0, 116.83),
    "llama-4": (196_608, 49_152, 1_207_959_552, 0, 107.77),
    "command-a": (262_144, 65_536, 805_306_368, 0, 111.06),
    "exaone-4": (262_144, 65_536, 805_306_368, 0, 32.00),
    "muse-glimmer": (53_248, 13_312, 81_788_928, 0, 27.85),
    "laguna": (163_840, 40_960, 62_914_560, 0, 33.44),
    "step-3.5": (184_320, 49_152, 69_206_016, 0, 196.94),
    "mimo-v2": (222_720, 23_040, 25_559_040, 0, 308.78),
    "deepseek-v3": (70_272, 70_272, 0, 0, 671.03),
    "kimi-k2": (70_272, 70_272, 0, 0, 1026.41),
    "glm-4.7-flash": (54_144, 54_144, 0, 0, 29.94),
    "minicpm3": (952_320, 952_320, 0, 0, 4.07),
    "longcat-flash": (64_512, 64_512, 0, 0, 560.66),
    "deepseek-v3.2": (78_324, 78_324, 0, 0, 671.88),
    "glm-5": (100_152, 100_152, 0, 0, 743.91),
    "glm-5.2": (92_628, 92_628, 0, 0, 743.38),
    "minimax-m3": (137_472, 137_472, 0, 0, 426.17),
    "hy-v4": (40_488, 40_488, 0, 0, 58.28),
    "deepseek-v4": (28_962.25, 3850.25, 3_214_336, 12_206_080, 284.33),
    "qwen3-next": (24_576, 24_576, 0, 39_518_208, 79.67),
    "qwen3.5": (65_536, 65_536, 0, 153_944_064, 26.90),
    "qwen3.5-moe": (20_480, 20_480, 0, 64_389_120, 34.66),
    "olmo-hybrid": (122_880, 122_880, 0, 28_200_960, 7.43),
    "kimi-linear": (8064, 8064, 0, 43_417_600, 49.12),
    "kimi-k3": (27_648, 27_648, 0, 449_372_160, 2779.48),
    "glm-5-next": (11_354.75, 11_354.75, 0, 147_709_952, 313.33),
    "ling-2.5": (8064, 8064, 0, 36_700_160, 124.04),
    "ling-3": (8064, 8064, 0, 75_980_800, 124.41),
    "nemotron-h": (40_960, 40_960, 0, 912_605_184, 56.32),
    "nemotron-3": (8192, 8192, 0, 170_229_760, 120.67),
    "granite-4": (16_384, 16_384, 0, 77_322_240, 32.21),
    "falcon-h1": (147_456, 147_456, 0, 153_206_784, 33.64),
    "jamba": (16_384, 16_384, 0, 8_716_288, 51.57),
    "zamba2": (184_320, 184_320, 0, 37_089_792, 2.66),
    "lfm2": (12_288, 12_288, 0, 81_920, 1.17),
    "lfm2-moe": (12_288, 12_288, 0, 147_456, 8.34),
    "mamba": (0, 0, 0, 12_451_840, 2.77),
    "falcon-mamba": (0, 0, 0, 19_922_944, 7.27),
    "mamba-2": (0, 0, 0, 138_149_888, 7.29),
}


def model(fields, *serving):
    return from_config("model", Config(fields), Serving(*serving))


@pytest.mark.parametrize("family", VLLM)
def test_a_familys_bytes(family):
    token, growing, windows, state, billions = VLLM[family]
    found = model(CONFIGS[family])
    assert (found.session_bytes(1), found.state_bytes()) == (token + state, state)
    assert found.session_bytes(100_000) == 100_000 * growing + windows + state
    assert found.weights.total == pytest.approx(billions * 1e9, rel=0.02)
    assert not found.warnings
    if "text_config" not in CONFIGS[family]:
        inside = model({"model_type": "with_images", "llm_config": CONFIGS[family]})
        assert (inside.layers, inside.states) == (found.layers, found.states)


def test_minimax_as_first_published():
    found = model(CONFIGS["minimax-m1"])
    assert (found.token_bytes(), found.state_bytes()) == (10 * 4096, 70 * 64 * 128 * 128 * 2)
    assert found.weights.total == pytest.approx(456e9, rel=0.002)


def test_ranks_split_state_and_store_a_latent_once_unless_there_is_state():
    kimi, deepseek, granite = (model(CONFIGS[it]) for it in ("kimi-linear", "glm-5", "granite-4"))
    assert (kimi.token_bytes(8), kimi.state_bytes(8)) == (8 * 8064, kimi.state_bytes())
    assert (deepseek.token_bytes(8), deepseek.session_bytes(1, 8)) == (100_152, 8 * 100_152)
    # Its one group of B and C is on every rank.
    assert granite.state_bytes(8) == 8 * 36 * 269_824


def test_deepseek_v4_stores_its_windows_and_state_once_in_256_tokens():
    _, growing, windows, state, _ = VLLM["deepseek-v4"]
    found = model(CONFIGS["deepseek-v4"])
    assert found.token_bytes(8) == pytest.approx(growing + (windows + state) / 256, abs=1)
    assert (found.snapshot_bytes(), found.kv_bytes(1024)) == (0, 1024 * growing + windows + state)


def test_a_type_of_its_own_is_known_by_its_class_or_else_warned_of():
    renamed = model(CONFIGS["deepseek-v4"] | {"model_type": "deepseek_ref"})
    assert renamed.layers == model(CONFIGS["deepseek-v4"]).layers and not renamed.warnings
    novel = {"model_type": "novel", "architectures": ["NovelForCausalLM"]}
    assert "checked on the model type 'novel'" in model(CONFIGS["qwen3"] | novel).warnings[0]
    for family, (token, _, _, state, _) in VLLM.items():
        try:
            found = model(Config(CONFIGS[family]).fields | novel)
        except InvalidArgument as error:
            assert "'novel'" in str(error)
        else:
            # Under its own type, vLLM expands this one's latent.
            assert (found.token_bytes(), found.state_bytes()) == (
                token,
                state,
            ) or family == "minicpm3"


def test_quantization_in_a_file_of_its_own_sets_the_kv_and_the_weights(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["nemotron-3"]))
    settings = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    found = find_model(str(tmp_path))
    assert (found.token_bytes(), found.state_bytes()) == (4096, VLLM["nemotron-3"][3])
    assert found.weight_bytes == pytest.approx(121.7e9, rel=0.002)
    assert find_model(str(tmp_path), Serving("bfloat16")).token_bytes() == 8192


def test_experts_may_be_narrower_than_the_other_weights():
    fp8 = model(CONFIGS["deepseek-v4"] | {"quantization_config": {"quant_method": "fp8"}})
    weights = fp8.weights
    assert fp8.weight_bytes == 2 * weights.embeddings + weights.dense + weights.experts * 4.25 / 8
    group = {"weights": {"num_bits": 4, "group_size": 32, "type": "int"}}
    settings = {"config_groups": {"group_0": group}, "ignore": ["re:.*self_attn.*"]}
    int4 = model(CONFIGS["kimi-k2"] | {"quantization_config": settings})
    experts = int4.weights.experts
    assert int4.weight_bytes == 2 * (int4.weights.total - experts) + experts * 4.5 / 8
