"""Sorts vLLM's KV cache groups into parts."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from kvtier import InvalidArgument
from kvtier.engines.vllm.drafts import lookahead_tokens
from kvtier.engines.vllm.groups import AttentionWindow, CacheGroup, Role, read_groups

_CHUNK_TOKENS = 256
# A request that runs on is saved this often, which bounds what a preemption loses.
_STRIDE_TOKENS = 1024


class Part(NamedTuple):
    """Groups that have blocks for the same tokens, and so can share chunks."""

    block_tokens: int
    window: AttentionWindow
    groups: tuple[int, ...]
    span_tokens: int
    """The tokens of one of kvtier's blocks: as a rule, those of one of vLLM's.

    A window may be narrower than the distance between the places where a hit can end, as DeepSeek
    V4's are. Then this is that distance, and only the blocks at the end of each span are kept.
    """

    @property
    def span_blocks(self) -> int:
        """How many of vLLM's blocks are kept of each span."""
        if self.span_tokens == self.block_tokens:
            return 1
        return -(-(self.window.window_tokens - 1) // self.block_tokens)

    def stored_tables(self, table: list[int]) -> list[list[int]]:
        """For each block that is kept of a span, its id in every span."""
        step = self.span_tokens // self.block_tokens
        if step == 1:
            return [table]
        return [table[first::step] for first in range(step - self.span_blocks, step)]

    def first_stored(self, freed_blocks: int) -> int:
        """The first token of the first span that has all its blocks."""
        step = self.span_tokens // self.block_tokens
        return (freed_blocks + self.span_blocks - 1) // step * self.span_tokens


class StatePart(NamedTuple):
    """The recurrent groups. Among a worker's shards, it has the number after the last `Part`."""

    block_tokens: int
    """The state moves on to another block after so many. Without prefix caching it never does."""
    groups: tuple[int, ...]
    draft_tokens: int
    unit_tokens: int
    """The engine can go on from a snapshot at any multiple of this."""


@dataclass(frozen=True)
class KvCacheGeometry:
    """The same in the scheduler and in every worker."""

    parts: tuple[Part, ...]
    block_tokens: int
    """Every part has whole blocks at a multiple of this. A hit ends there, or at a snapshot."""
    chunk_tokens: int
    stride_tokens: int
    dropped_tokens: int
    """Cut from every hit: an EAGLE or MTP draft's KV of a token depends on the next token too."""
    unsettled_tokens: int
    """So many of the last computed tokens have draft KV that a later pass writes again."""
    has_one_table: bool
    """Whether a request can go on from any of its blocks, which vLLM then knows by id."""
    state: StatePart | None

    @cached_property
    def group_tokens(self) -> dict[int, int]:
        """The block size of each group that kvtier keeps."""
        parts: list[Part | StatePart] = [*self.parts, *filter(None, [self.state])]
        return {group: part.block_tokens for part in parts for group in part.groups}


def measure(vllm_config: Any, kv_cache_config: Any) -> KvCacheGeometry:
    groups = read_groups(vllm_config, kv_cache_config)
    members: dict[tuple[int, AttentionWindow], list[int]] = {}
    for number, group in enumerate(groups):
        if group.role is Role.ATTENTION:
            members.setdefault((group.block_tokens, group.window), []).append(number)
    block = math.lcm(*(size for size, _ in members))
    state = _state_part(vllm_config, groups, block)
    if state is not None and vllm_config.cache_config.enable_prefix_caching:
        block = math.lcm(block, state.block_tokens)
    parts = tuple(
        # A snapshot may lie anywhere, and needs the window there.
        Part(size, window, tuple(numbers), block if not state and window.lies_in(block) else size)
        for (size, window), numbers in members.items()
    )
    # A chunk must be saved before its first block leaves the narrowest window.
    span = min([_STRIDE_TOKENS, *filter(None, (part.window.window_tokens for part in parts))])
    chunk = max(min(_CHUNK_TOKENS, span) // block, 1) * block
    # A state can't be wound back. A draft that starts from other KV is only accepted less often.
    dropped = 0 if state else -(-lookahead_tokens(vllm_config) // block) * block
    unsettled = max(vllm_config.num_prefill_lookahead_tokens - 1, 0)
    stride = max(span // chunk, 1) * chunk
    has_one_table = len(groups) == 1 and not (state or groups[0].window.window_tokens)
    return KvCacheGeometry(parts, block, chunk, stride, dropped, unsettled, has_one_table, state)


def _state_part(vllm_config: Any, groups: list[CacheGroup], block_tokens: int) -> StatePart | None:
    numbers = tuple(at for at, group in enumerate(groups) if group.role is Role.RECURRENT)
    if not numbers:
        return None
    # Its pass leaves the state after the accepted drafts, which the scheduler can't name ahead.
    if vllm_config.cache_config.use_replayssm:
        raise InvalidArgument(
            "kvtier can't tell which tokens a recurrent state has taken in under "
            "--use-replayssm; serve without that flag, or without the connector"
        )
    # vLLM's runners take these from the first such group too.
    first = groups[numbers[0]]
    is_cached = vllm_config.cache_config.enable_prefix_caching
    size = first.block_tokens if is_cached else vllm_config.model_config.max_model_len
    # In mid-block, such a layer has tokens that are in none of the blocks that kvtier keeps.
    needs_whole_blocks = any(
        group.role is Role.REBUILT
        or any(getattr(spec, "tokens_per_state", 1) > 1 for spec in group.layers.values())
        for group in groups
    )
    alignment = getattr(first.settings, "prefill_chunk_alignment", 1)
    unit = math.lcm(block_tokens if needs_whole_blocks else 1, alignment)
    return StatePart(size, numbers, first.settings.num_speculative_blocks, unit)
