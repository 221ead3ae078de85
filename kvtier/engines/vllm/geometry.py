"""Sorts vLLM's KV cache groups into parts, and refuses the models that kvtier would get wrong."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvtier import InvalidArgument

_CHUNK_TOKENS = 256
# A request that runs on is saved this often, which bounds what a preemption loses.
_STRIDE_TOKENS = 1024
# By exact name, since a subclass may keep or drop its blocks in another way.
_FULL = ("FullAttentionSpec", "MLAAttentionSpec")
_SLIDING = ("SlidingWindowSpec", "SlidingWindowMLASpec")
_LOCAL = "ChunkedLocalAttentionSpec"


class AttentionWindow(NamedTuple):
    """How far back a layer attends. vLLM frees the blocks before that."""

    window_tokens: int = 0
    """0 for all the way."""
    is_aligned: bool = False
    """The window jumps from one multiple of its size to the next."""

    def first_token(self, computed: int) -> int:
        """The first token whose KV is needed in order to go on from `computed`."""
        if not self.window_tokens:
            return 0
        if self.is_aligned:
            return computed - computed % self.window_tokens
        return max(computed - self.window_tokens + 1, 0)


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

    @property
    def has_one_table(self) -> bool:
        """Whether a request can go on from any of its blocks, which vLLM then knows by id."""
        first, *others = self.parts
        return not others and len(first.groups) == 1 and not first.window.window_tokens


def layer_specs(group: Any) -> Iterable[Any]:
    spec = group.kv_cache_spec
    return list(spec.kv_cache_specs.values()) if hasattr(spec, "kv_cache_specs") else [spec]


def measure(vllm_config: Any, kv_cache_config: Any) -> KvCacheGeometry:
    model = vllm_config.model_config.model
    _check_parallelism(vllm_config.parallel_config)
    if not kv_cache_config.kv_cache_groups:
        raise InvalidArgument(f"{model} has no KV cache for kvtier to keep; remove the connector")
    members: dict[tuple[int, AttentionWindow], list[int]] = {}
    for number, group in enumerate(kv_cache_config.kv_cache_groups):
        for spec in layer_specs(group):
            if fault := _fault(group, spec):
                raise InvalidArgument(
                    f"kvtier can't keep the KV of {model}, which has {fault} "
                    f"({type(spec).__name__}); serve it without the connector"
                )
        # The layers of one group agree in these.
        members.setdefault((spec.block_size, _window(spec)), []).append(number)
    parts = tuple(Part(*kind, tuple(groups)) for kind, groups in members.items())
    block = math.lcm(*(part.block_tokens for part in parts))
    # A chunk must be saved before its first block leaves the narrowest window.
    span = min([_STRIDE_TOKENS, *filter(None, (part.window.window_tokens for part in parts))])
    chunk = max(min(_CHUNK_TOKENS, span) // block, 1) * block
    speculative = vllm_config.speculative_config
    dropped = block if speculative is not None and speculative.use_eagle_block_drop() else 0
    unsettled = max(vllm_config.num_prefill_lookahead_tokens - 1, 0)
    return KvCacheGeometry(parts, block, chunk, max(span // chunk, 1) * chunk, dropped, unsettled)


def _check_parallelism(parallel: Any) -> None:
    for name in ("decode_context_parallel_size", "prefill_context_parallel_size"):
        if getattr(parallel, name) > 1:
            raise InvalidArgument(f"kvtier does not support context parallelism; set {name} to 1")
    if parallel.distributed_executor_backend == "external_launcher":
        raise InvalidArgument(
            "kvtier does not support the executor external_launcher, whose schedulers would "
            "disagree on hits; use mp or ray"
        )


def _fault(group: Any, spec: Any) -> str:
    kind = type(spec).__name__
    if kind == "MambaSpec":
        return "recurrent layers"
    if kind not in (*_FULL, *_SLIDING, _LOCAL):
        return "a kind of layer that kvtier does not know"
    if getattr(spec, "non_causal", False):
        return "layers whose KV depends on later tokens"
    if not spec.prefix_cacheable or not group.enable_kv_transfer or group.host_resident:
        return "layers whose KV vLLM does not hand to a prefix cache"
    return ""


def _window(spec: Any) -> AttentionWindow:
    kind = type(spec).__name__
    if kind in _SLIDING:
        return AttentionWindow(spec.sliding_window + spec.extra_retained_tokens)
    return (
        AttentionWindow(spec.attention_chunk_size, is_aligned=True)
        if kind == _LOCAL
        else AttentionWindow()
    )
