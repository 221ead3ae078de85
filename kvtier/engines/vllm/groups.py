"""Reads vLLM's KV cache groups, and refuses the kinds that kvtier would get wrong.

In vLLM 0.32 the class of a group's spec tells how its blocks are kept. In later releases the
class of its manager does. Nothing else in the connector sees that difference.
"""

import enum
from typing import Any, NamedTuple

from kvtier import InvalidArgument

# By exact name, since a subclass may keep or drop its blocks in another way.
_FULL = ("FullAttentionManager", "FullAttentionSpec", "MLAAttentionSpec")
_SLIDING = ("SlidingWindowManager", "SlidingWindowSpec", "SlidingWindowMLASpec")
_LOCAL = ("ChunkedLocalAttentionManager", "ChunkedLocalAttentionSpec")
_RECURRENT = ("MambaManager", "MambaSpec")
_RING = ("CircularBufferManager", "CircularBufferSpec")


class Role(enum.Enum):
    ATTENTION = enum.auto()
    RECURRENT = enum.auto()
    REBUILT = enum.auto()
    """vLLM's own hits do without it: a ring that is empty between blocks, or a replayed window."""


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

    def lies_in(self, tokens: int) -> bool:
        """Whether it slides, and never reaches back further."""
        return not self.is_aligned and 1 < self.window_tokens <= tokens


class CacheGroup(NamedTuple):
    """Layers that share a block table."""

    role: Role
    block_tokens: int
    """Of the scheduler's blocks. Under decode context parallelism, each rank has a part of one."""
    window: AttentionWindow
    layers: dict[str, Any]
    """vLLM's spec of each, by name. In the scheduler, only those of the first pipeline stage."""
    settings: Any
    """vLLM's object that has `sliding_window`, `num_speculative_blocks` and the like."""
    description: list[str]
    """All that vLLM says of the form of its blocks, for the key."""


def read_groups(vllm_config: Any, kv_cache_config: Any) -> list[CacheGroup]:
    """In vLLM's order, which is that of a request's block tables."""
    if vllm_config.attention_config.use_non_causal:
        raise refusal(vllm_config, "layers whose KV depends on later tokens", "use_non_causal")
    for layer in vllm_config.compilation_config.static_forward_context.values():
        if (kind := type(layer).__name__) == "PrefillPrefixLMAttention":
            raise refusal(vllm_config, "layers whose KV depends on later tokens", kind)
    groups = [_read(vllm_config, group) for group in kv_cache_config.kv_cache_groups]
    if all(group.role is Role.REBUILT for group in groups):
        model = vllm_config.model_config.model
        raise InvalidArgument(f"{model} has no KV cache for kvtier to keep; remove the connector")
    return groups


def refusal(vllm_config: Any, fault: str, kind: str) -> InvalidArgument:
    return InvalidArgument(
        f"kvtier can't keep the KV of {vllm_config.model_config.model}, which has {fault} "
        f"({kind}); serve it without the connector"
    )


def _read(vllm_config: Any, group: Any) -> CacheGroup:
    if hasattr(group, "manager_config"):
        layers, blocks = group.kv_cache_specs, group
        kinds, settings = [group.manager_cls.__name__], group.manager_config.params
        described = [settings, *layers.values()]
    else:
        whole = group.kv_cache_spec
        specs = getattr(whole, "kv_cache_specs", {})
        layers = {name: specs.get(name, whole) for name in group.layer_names}
        described = list(specs.values()) or [whole]
        # The layers of one group agree in how they are kept.
        blocks = settings = described[0]
        kinds = [type(spec).__name__ for spec in described]
    for kind in kinds:
        if kind not in (*_FULL, *_SLIDING, *_LOCAL, *_RECURRENT, *_RING):
            raise refusal(vllm_config, "a kind of layer that kvtier does not know", kind)
    kind = kinds[0]
    if any(getattr(spec, "non_causal", False) for spec in layers.values()):
        raise refusal(vllm_config, "layers whose KV depends on later tokens", kind)
    is_rebuilt = not blocks.prefix_cacheable and kind in (*_RING, *_SLIDING)
    is_handed_on = blocks.prefix_cacheable and group.enable_kv_transfer and not group.host_resident
    if not (is_rebuilt or is_handed_on):
        raise refusal(vllm_config, "layers whose KV vLLM does not hand to a prefix cache", kind)
    role = Role.REBUILT if is_rebuilt else Role.RECURRENT if kind in _RECURRENT else Role.ATTENTION
    ranks = vllm_config.parallel_config.decode_context_parallel_size if blocks.dcp_sharded else 1
    window, description = _window(kind, settings), list(map(repr, described))
    return CacheGroup(role, blocks.block_size * ranks, window, layers, settings, description)


def _window(kind: str, settings: Any) -> AttentionWindow:
    if kind in _SLIDING:
        return AttentionWindow(settings.sliding_window + settings.extra_retained_tokens)
    if kind in _LOCAL:
        return AttentionWindow(settings.attention_chunk_size, is_aligned=True)
    return AttentionWindow()
