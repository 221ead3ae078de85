"""Which part of an engine's KV a worker holds."""

from typing import Any, NamedTuple

from vllm.distributed.parallel_state import get_pcp_group, get_pp_group, get_tp_group


class Placement(NamedTuple):
    rank: int
    """Workers that hold the same KV have the same."""
    ranks: int
    token_split: tuple[int, ...]
    """How a block's tokens are dealt to the ranks. Empty if each has all of them."""


def place(vllm_config: Any, kv_cache_config: Any) -> Placement:
    parallel, replicas = vllm_config.parallel_config, kv_cache_config.kv_tp_replicas
    tensor, pipeline = get_tp_group(), get_pp_group()
    rank, ranks = tensor.rank_in_group // replicas, tensor.world_size // replicas
    token_split: tuple[int, ...] = ()
    # Prefill context parallelism alone gathers all KV on each of its ranks.
    if parallel.decode_context_parallel_size > 1:
        context = get_pcp_group()
        rank, ranks = context.rank_in_group * ranks + rank, context.world_size * ranks
        token_split = (
            parallel.decode_context_parallel_size,
            context.world_size,
            parallel.cp_kv_cache_interleave_size,
        )
    rank, ranks = pipeline.rank_in_group * ranks + rank, pipeline.world_size * ranks
    return Placement(rank, ranks, token_split)
