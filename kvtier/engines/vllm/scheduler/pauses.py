"""Ends a prefill's step where a snapshot is wanted, since only a step's last state is kept."""

from collections.abc import Callable, Iterable
from typing import Any

from kvtier import InvalidArgument
from kvtier.engines.vllm.geometry import KvCacheGeometry

_Split = Callable[[Any, int, int, int], int]


def possible_pauses(request: Any, wanted: Iterable[int], geometry: KvCacheGeometry) -> list[int]:
    """In order. vLLM would move a step's end away from the others, and never get past them."""
    assert geometry.state is not None
    unit, margin = geometry.state.unit_tokens, geometry.unsettled_tokens + 1
    images = [feature.mm_position for feature in request.mm_features]
    return [
        position
        for position in sorted({position - position % unit for position in wanted})
        if 1 < position < request.num_prompt_tokens - margin
        and not any(-margin <= position - image.offset < image.length for image in images)
    ]


def misread_length(vllm_config: Any, geometry: KvCacheGeometry) -> int | None:
    """The length of a prefill's step that vLLM's V1 runner takes for a token and its drafts.

    It then replays the CUDA graph of such a decode, on the state blocks of an earlier step. Pauses
    and loads make short steps common. Later releases have only the V2 runner.
    """
    assert geometry.state is not None
    is_v1 = not getattr(vllm_config, "use_v2_model_runner", True)
    if not (is_v1 and (drafts := geometry.state.draft_tokens)):
        return None
    # With unsettled tokens, vLLM allows no step that leaves just one.
    if vllm_config.scheduler_config.enable_chunked_prefill and not geometry.unsettled_tokens:
        return drafts + 1
    if vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs():
        raise InvalidArgument(
            "with drafts, and either several MTP modules or no chunked prefill, vLLM's V1 runner "
            "can corrupt a recurrent state after a hit; set VLLM_USE_V2_MODEL_RUNNER=1, or "
            "cudagraph_mode to PIECEWISE"
        )
    return None


def install(
    engine_scheduler: Any,
    block_tokens: int,
    misread_tokens: int | None,
    pauses_of: Callable[[Any], list[int]],
) -> None:
    """vLLM has a method that cuts steps for its own snapshots, and no such hook for a connector."""
    has_own = engine_scheduler.need_mamba_block_aligned_split
    own: _Split = engine_scheduler._mamba_block_aligned_split if has_own else _whole

    def split(request: Any, tokens: int, local_tokens: int = 0, loaded_tokens: int = 0) -> int:
        allowed = own(request, tokens, local_tokens, loaded_tokens)
        start = request.num_computed_tokens + local_tokens + loaded_tokens
        if start >= request.num_tokens - 1:
            return allowed
        # If its kernel leaves states from within a prefill, vLLM would run past this block's end,
        # and then cache the state at `start` as that of the whole block.
        if start % block_tokens:
            allowed = min(allowed, -start % block_tokens)
        for position in pauses_of(request):
            if 0 < (gap := position - start) < (allowed or tokens + 1):
                # vLLM first stops at the last block's edge, and allows nothing short of the next.
                allowed = own(request, gap, local_tokens, loaded_tokens) or gap
                break
        if allowed == misread_tokens and start + allowed <= request.num_prompt_tokens:
            return allowed - 1
        return allowed

    engine_scheduler._mamba_block_aligned_split = split
    engine_scheduler.need_mamba_block_aligned_split = True


def _whole(request: Any, tokens: int, local_tokens: int, loaded_tokens: int) -> int:
    return tokens
