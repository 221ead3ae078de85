"""Sorts vLLM's KV cache groups into parts."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvtier.engines.vllm.drafts import lookahead_tokens
from kvtier.engines.vllm.groups import AttentionWindow, Role, read_groups, refusal

_CHUNK_TOKENS = 256
# A request that runs on is saved this often, which bounds what a preemption loses.
_STRIDE_TOKENS = 1024


class Part(NamedTuple):
    """Groups that have blocks for the same tokens, and so can share chunks."""

    block_tokens: int
    window: AttentionWindow
    groups: tuple[int, ...]


@dataclass(frozen=True)
class KvCacheGeometry:
    """The same in the scheduler and in every worker."""

    parts: tuple[Part, ...]
    block_tokens: int
    """A hit ends at a multiple of this, where every part has whole blocks."""
    chunk_tokens: int
    stride_tokens: int
    dropped_tokens: int
    """Cut from every hit: an EAGLE or MTP draft's KV of a token depends on the next token too."""
    unsettled_tokens: int
    """So many of the last computed tokens have draft KV that a later pass writes again."""
    has_one_table: bool
    """Whether a request can go on from any of its blocks, which vLLM then knows by id."""


def measure(vllm_config: Any, kv_cache_config: Any) -> KvCacheGeometry:
    groups = read_groups(vllm_config, kv_cache_config)
    members: dict[tuple[int, AttentionWindow], list[int]] = {}
    for number, group in enumerate(groups):
        if group.role is Role.RECURRENT:
            raise refusal(vllm_config, "recurrent layers", "MambaSpec")
        if group.role is Role.ATTENTION:
            members.setdefault((group.block_tokens, group.window), []).append(number)
    parts = tuple(Part(*kind, tuple(numbers)) for kind, numbers in members.items())
    block = math.lcm(*(part.block_tokens for part in parts))
    # A chunk must be saved before its first block leaves the narrowest window.
    span = min([_STRIDE_TOKENS, *filter(None, (part.window.window_tokens for part in parts))])
    chunk = max(min(_CHUNK_TOKENS, span) // block, 1) * block
    dropped = -(-lookahead_tokens(vllm_config) // block) * block
    unsettled = max(vllm_config.num_prefill_lookahead_tokens - 1, 0)
    stride = max(span // chunk, 1) * chunk
    has_one_table = len(groups) == 1 and not groups[0].window.window_tokens
    return KvCacheGeometry(parts, block, chunk, stride, dropped, unsettled, has_one_table)
