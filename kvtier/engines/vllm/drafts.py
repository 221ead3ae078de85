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
    speculative = vllm_config.speculative_config
    # Later releases put those tokens in a block's hash, where earlier ones drop the block.
    drops_block = getattr(speculative, "use_eagle_block_drop", lambda: False)
    return max(getattr(vllm_config, "num_hash_lookahead_tokens", 0), int(drops_block()))
