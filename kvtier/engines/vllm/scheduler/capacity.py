"""What an engine's pool holds, in the terms of `Cache.report`."""

import dataclasses
from typing import Any

from kvtier import ModelSpec, StateTensor
from kvtier.core.spec import block_bytes, is_state
from kvtier.engines.vllm.geometry import KvCacheGeometry


def capacity(
    vllm_config: Any, geometry: KvCacheGeometry, pool_blocks: int, shard: ModelSpec
) -> tuple[ModelSpec, int]:
    """A spec that tells what a request takes, and `kv_bytes`. `shard` has attention if any does."""
    spec = dataclasses.replace(shard, name=vllm_config.model_config.served_model_name)
    if (state := geometry.state) is None:
        blocks = vllm_config.cache_config.kv_cache_size_tokens // spec.block_tokens
        return spec, blocks * block_bytes(spec)
    # vLLM's count of tokens is for requests of full length, and so hides what their states take.
    usable_blocks, state_blocks = pool_blocks - 1, len(state.groups) * (1 + state.draft_tokens)
    if is_state(spec):
        return spec, usable_blocks // state_blocks * block_bytes(spec)
    # All groups draw on the one pool. A window counts as full attention.
    token_blocks = sum(len(one.groups) / one.block_tokens for one in geometry.parts)
    pool_block_bytes = block_bytes(spec) / spec.block_tokens / token_blocks
    tensors = [StateTensor([int(pool_block_bytes)], "uint8")] * state_blocks
    return dataclasses.replace(spec, state=tensors), round(usable_blocks * pool_block_bytes)
