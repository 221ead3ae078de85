"""What speculative decoding adds to an engine's KV."""

from typing import Any


def has_draft_kv(vllm_config: Any) -> bool:
    """Whether a model drafts, and not a lookup in the tokens."""
    speculative = vllm_config.speculative_config
    if speculative is None:
        return False
    if hasattr(speculative, "uses_draft_kv_cache"):
        return bool(speculative.uses_draft_kv_cache())
    has_own_model = speculative.draft_model_config is not speculative.target_model_config
    return bool(has_own_model or speculative.speculator_config.uses_target_hidden_states)


def lookahead_tokens(vllm_config: Any) -> int:
    """How many later tokens a draft's KV of a token depends on, as under EAGLE and MTP."""
    if hasattr(vllm_config, "num_hash_lookahead_tokens"):
        return int(vllm_config.num_hash_lookahead_tokens)
    speculative = vllm_config.speculative_config
    return int(speculative is not None and speculative.use_eagle_block_drop())
