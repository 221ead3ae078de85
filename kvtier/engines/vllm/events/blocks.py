"""Names a chunk's blocks as this engine does, and puts them in its event types."""

from array import array
from collections.abc import Hashable, Sequence
from typing import Any

from msgspec import Struct
from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE, BlockRemoved, BlockStored
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.kv_cache_utils import (
    generate_block_hash_extra_keys,
    hash_block_tokens,
    maybe_convert_block_hash,
    to_event_extra_keys,
)

from kvtier.client.connectors.events import Place
from kvtier.core.prompt import TOKEN_BYTES
from kvtier.engines.vllm.geometry import Part

_MEDIUMS = {Place.MEMORY: MEDIUM_CPU, Place.STORAGE: MEDIUM_STORAGE}


class Blocks(Struct, frozen=True, gc=False):
    """Those of one chunk. As with `KnownChunk`, the garbage collector does not see it."""

    ids: bytes
    hashes: tuple[Hashable, ...]
    """As events have them."""
    parent_hash: bytes | None
    last_hash: bytes
    """These two are whole, for the next to be chained to."""
    lora: tuple[int, str] | None = None
    extra_keys: list[Any] | None = None
    lookahead: list[list[int]] | None = None


class BlockFormat:
    def __init__(self, vllm_config: Any, manager: Any, part: Part) -> None:
        self.block_tokens = part.block_tokens
        self._hash_tokens: int = manager.block_pool.hash_block_size
        self.lookahead_tokens: int = getattr(manager.block_pool, "num_hash_lookahead_tokens", 0)
        """With EAGLE or MTP, later releases hash so many tokens after a block with it."""
        self._hash = get_hash_fn_by_name(vllm_config.cache_config.prefix_caching_hash_algo)
        self._groups = [(at, *manager.kv_cache_event_metadata[at]) for at in part.groups]

    @property
    def is_ready(self) -> bool:
        """vLLM seeds its hashes after it has made the connector."""
        return hasattr(kv_cache_utils, "NONE_HASH")

    def hashed_tokens(self, request: Any) -> int:
        return len(request.block_hashes) * self._hash_tokens

    def last_hash(self, request: Any, end: int) -> bytes:
        last: bytes = request.block_hashes[end // self._hash_tokens - 1]
        return last

    def of_request(self, request: Any, ids: bytes, start: int, end: int) -> Blocks:
        size, ahead, lora = self.block_tokens, self.lookahead_tokens, request.lora_request
        ends = range(start + size, end + 1, size)
        extra_keys = [
            generate_block_hash_extra_keys(request, at - size, at + ahead, 0)[0] for at in ends
        ]
        hashes = [self.last_hash(request, at) for at in ends]
        return Blocks(
            ids,
            tuple(map(maybe_convert_block_hash, hashes)),
            self.last_hash(request, start) if start else None,
            hashes[-1],
            (lora.adapter_id, lora.name) if lora else None,
            to_event_extra_keys(extra_keys) if any(extra_keys) else None,
            [request.all_token_ids[at : at + ahead] for at in ends] if ahead else None,
        )

    def of_text(self, ids: bytes, parent_hash: bytes | None) -> Blocks:
        """For another engine's chunk. That engine's own hashes may have another seed."""
        tokens, size, last, hashes = array("I", ids).tolist(), self._hash_tokens, parent_hash, []
        for end in range(size, len(tokens) + 1, size):
            last = hash_block_tokens(self._hash, last, tokens[end - size : end], None)
            if not end % self.block_tokens:
                hashes.append(maybe_convert_block_hash(last))
        return Blocks(ids, tuple(hashes), parent_hash, last or b"")

    def stored(self, blocks: Blocks, first: int, end: int, place: Place) -> list[Any]:
        """The events for the blocks number `first..end`."""
        parent = blocks.parent_hash and maybe_convert_block_hash(blocks.parent_hash)
        lora_id, lora_name = blocks.lora or (None, None)
        block_bytes = self.block_tokens * TOKEN_BYTES
        ahead = {"lookahead_token_ids": blocks.lookahead[first:end]} if blocks.lookahead else {}
        return [
            BlockStored(
                block_hashes=list(blocks.hashes[first:end]),
                parent_block_hash=blocks.hashes[first - 1] if first else parent,
                token_ids=array("I", blocks.ids[first * block_bytes : end * block_bytes]).tolist(),
                block_size=self.block_tokens,
                lora_id=lora_id,
                medium=_MEDIUMS[place],
                lora_name=lora_name,
                extra_keys=blocks.extra_keys and blocks.extra_keys[first:end],
                group_idx=group,
                kv_cache_spec_kind=kind,
                kv_cache_spec_sliding_window=window,
                **ahead,
            )
            for group, kind, window in self._groups
        ]

    def removed(self, hashes: Sequence[Hashable], place: Place) -> list[Any]:
        return [
            BlockRemoved(block_hashes=list(hashes), medium=_MEDIUMS[place], group_idx=group)
            for group, _, _ in self._groups
        ]
