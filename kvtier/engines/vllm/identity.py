"""What names an engine's KV besides its weights: the settings that change it."""

import hashlib
import json
from typing import Any

from kvtier.engines.vllm.drafts import has_draft_kv

# Some models copy max_model_len into their config. What they make of it is read from their layers.
_UNRELATED = frozenset(
    [
        *("_name_or_path", "name_or_path", "_commit_hash", "transformers_version"),
        *("max_model_len", "use_cache", "initializer_range"),
    ]
)
MEDIA_SETTINGS = (
    *("mm_processor_kwargs", "mm_encoder_attn_dtype"),
    *("video_pruning_rate", "video_pruning_method"),
)


def digest(*values: object) -> str:
    """The same in every process, whatever its hash seed."""
    text = json.dumps(_plain(values), default=str)
    return hashlib.sha256(text.encode()).hexdigest()


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        items = [(str(key), _plain(item)) for key, item in value.items() if key not in _UNRELATED]
        return sorted(items, key=lambda item: item[0])
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def model_revision(vllm_config: Any, given: str) -> str:
    """The settings that change what is computed with the weights."""
    model, speculative = vllm_config.model_config, vllm_config.speculative_config
    media = model.multimodal_config
    return digest(
        given,
        model.hf_config.to_dict(),
        model.dtype,
        model.quantization,
        getattr(model, "quantization_config", None),
        model.disable_sliding_window,
        model.model_impl,
        vllm_config.cache_config.cache_dtype,
        has_draft_kv(vllm_config)
        and (speculative.method, speculative.draft_model_config.hf_config.to_dict()),
        vllm_config.attention_config.indexer_kv_dtype,
        getattr(vllm_config.cache_config, "sliding_window_cache_dtype", None),
        media and [getattr(media, name) for name in MEDIA_SETTINGS],
    )
