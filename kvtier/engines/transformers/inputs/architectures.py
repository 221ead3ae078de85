"""What is known of how each architecture takes media and token types, beyond the probe's findings.

Images may attend to each other or to later text, and the tokens around one may count too. So media
are reused only for an architecture that the tests have compared with plain `generate`.
"""

from typing import Any

import torch
import transformers

from kvtier.engines.transformers.caches.probe import FAILURES, token_ids

_CHECKED = """
    aria aya_vision chameleon cohere2_vision cohere_compass cosmos3_edge cosmos3_omni deepseek_vl
    dots3_note ernie4_5_vl_moe exaone4_5 fuyu gemma3 gemma4 gemma4_unified glm46v glm4v glm4v_moe
    glm5_next glm_ocr glmga got_ocr2 granite4_vision granite_docling hunyuan_vl hy_v4_vl
    hyperclovax_vision_v2 idefics2 idefics3 inkling2 inkling2_loop internvl kimi_k25 lfm2_vl lfm3_vl
    lighton_ocr llama4 llava llava_next llava_next_video llava_onevision llava_onevision1_5
    minicpm_ocr minicpmv4_6 minicpmv4_7 minimax_m3_vl mistral3 mistral_large4 molmo2 muse_glimmer
    muse_spark ovis2 ovis2_5 paddleocr_vl pp_chart2table qianfan_ocr qwen2_5_omni_thinker qwen2_5_vl
    qwen2_audio qwen2_vl qwen3_5 qwen3_5_moe qwen3_omni_moe_thinker qwen3_vl qwen3_vl_moe qwen4
    qwen4_exp qwen4_moe shieldgemma2 smolvlm step3p7 video_llama_3 video_llava vipllava
"""
CHECKED_MODELS = frozenset(_CHECKED.split())

_RELEASE = tuple(map(int, transformers.__version__.split(".")[:2]))
# MiniMax's do so in its encoder in 5.19.
JOINT_MODELS = ["molmo2", *(["minimax_m3_vl"] if _RELEASE < (5, 27) else [])]
"""Every image attends to every other, the later ones too."""

DELIMITERS = {
    "glm5_next": ("video_start_token_id", "image_start_token_id"),
    "ovis2": ("visual_indicator_token_ids",),
    "ovis2_5": (
        "image_start_token_id",
        "image_end_token_id",
        "video_start_token_id",
        "video_end_token_id",
    ),
}
"""The config's names for tokens around an item that count only in a step that has the item."""


def is_checked(model: Any) -> bool:
    """Code from the hub, or a subclass, may do anything under a known `model_type`."""
    is_own = type(model).__module__.startswith("transformers.models.")
    return is_own and model.config.model_type in CHECKED_MODELS


@torch.no_grad()
def is_causal_with(model: Any, token_types: torch.Tensor) -> bool:
    """A prefix LM lets the tokens of one type attend to later ones. This runs two short rows."""
    ids = torch.cat(token_ids(model)).flip(1)
    for value in set(token_types.flatten().tolist()):
        types = torch.full_like(ids, value)
        try:
            output = model(input_ids=ids, token_type_ids=types, use_cache=False, return_dict=True)
        except FAILURES:
            return False
        # The rows begin alike, and end differently.
        apart = (output.logits[0] - output.logits[1]).float().nan_to_num().norm(dim=-1)
        if apart[0] > apart[-1] / 1000:
            return False
    return True
