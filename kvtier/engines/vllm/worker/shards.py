"""Describes a worker's KV tensors to kvtier: a spec and a block pool for each part."""

import functools
import math
import platform
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
import vllm
from vllm import envs

from kvtier import LayerGroup, ModelSpec, Paged
from kvtier.engines.names import model_name
from kvtier.engines.vllm.geometry import KvCacheGeometry, Part
from kvtier.engines.vllm.groups import Role, read_groups
from kvtier.engines.vllm.identity import digest, model_revision
from kvtier.engines.vllm.messages import Tables
from kvtier.engines.vllm.worker.placement import place
from kvtier.engines.vllm.worker.state import StateShard, in_memory_order


@dataclass(frozen=True)
class Shard:
    """This worker's layers of one part."""

    part: int
    spec: ModelSpec
    layers: list[Any]
    table_numbers: list[int]
    """For each of the spec's layer groups, the KV cache group whose block table it uses.

    The spec repeats its layers for each block that is kept of a span.
    """
    kind: Part

    def paged(self, tables: Tables, start: int, end: int) -> Paged:
        """The caller has waited for the step that last used these blocks.

        A copy thread's current stream is the default one, on which later steps may be queued.
        """
        by_group = [self.kind.stored_tables(tables[number]) for number in self.table_numbers]
        ours = [table for tables in zip(*by_group, strict=True) for table in tables]
        return Paged(self.layers, ours, tokens=end, start=start, idle=True)

    def any_span(self) -> Paged:
        """One of kvtier's blocks, from the start of the pool."""
        kept, step = self.kind.span_blocks, self.kind.span_tokens // self.kind.block_tokens
        groups = range(max(self.table_numbers) + 1)
        tables = tuple([group * kept + at % kept for at in range(step)] for group in groups)
        return self.paged(tables, 0, self.kind.span_tokens)


def describe(
    vllm_config: Any,
    kv_cache_config: Any,
    geometry: KvCacheGeometry,
    tensors: Mapping[str, Any],
    given_revision: str,
) -> list[Shard | StateShard]:
    model, placement = vllm_config.model_config, place(vllm_config, kv_cache_config)
    cache_groups = read_groups(vllm_config, kv_cache_config)
    tokenizer = model.served_model_name if model.tokenizer == model.model else model.tokenizer
    spec_of = functools.partial(
        ModelSpec,
        name=_name(model),
        dtype="uint8",
        revision=model_revision(vllm_config, given_revision),
        tokenizer=tokenizer,
        rank=placement.rank,
        ranks=placement.ranks,
        chunk_tokens=geometry.chunk_tokens,
    )

    def layout_of(forms: list[object], pool: Any) -> str:
        layout = kv_cache_config.kv_cache_layout
        inner = digest(forms, layout, _hardware(pool), *placement.token_split)
        # Such an engine promises the same bits in every run, which other kernels' KV would break.
        kernels = " batch-invariant" if envs.VLLM_BATCH_INVARIANT else ""
        return f"vllm {vllm.__version__} {inner}{kernels}"

    shards: list[Shard | StateShard] = []
    for number, part in enumerate(geometry.parts):
        layers, groups, table_numbers, forms = [], [], [], []
        for table in part.groups:
            group = cache_groups[table]
            pools = [_by_block(tensors[name], kv_cache_config) for name in group.layers]
            for size_bytes, run in groupby(map(_block_bytes, pools)):
                groups.append(LayerGroup(len(list(run)), 1, 1, block_bytes=size_bytes))
                table_numbers.append(table)
            layers += pools
            forms += [_form(vllm_config, *layer) for layer in zip(group.layers, pools, strict=True)]
            forms.append(group.description)
        if not layers:
            continue
        layers, groups = layers * part.span_blocks, groups * part.span_blocks
        spec = spec_of(
            layers=len(layers),
            kv_heads=1,
            head_dim=1,
            groups=groups,
            layout=layout_of(forms, layers[0]),
            block_tokens=part.span_tokens,
        )
        shards.append(Shard(number, spec, layers, table_numbers, part))
    by_group: dict[int, list[Any]] = {}
    forms = []
    for table in sorted(geometry.group_tokens) if geometry.state else ():
        group, by_group[table] = cache_groups[table], []
        for name, layer in group.layers.items():
            pool = _by_block(tensors[name], kv_cache_config)
            by_group[table].append(in_memory_order(pool))
            # Engines share states whether or not they have prefix caching on.
            is_state = group.role is Role.RECURRENT
            contents = (layer.shapes, layer.dtypes) if is_state else repr(layer)
            forms.append((_form(vllm_config, name, pool), contents))
    if layers := [pool for pools in by_group.values() for pool in pools]:
        state = [(tuple(pool.shape[1:]), "uint8") for pool in layers]
        layout = layout_of(forms, layers[0])
        spec = spec_of(layers=0, kv_heads=0, head_dim=0, state=state, layout=layout)
        shards.append(StateShard(len(geometry.parts), spec, by_group))
    return shards


def _name(model: Any) -> str:
    """vLLM serves a model under its path or hub id, unless it is given a name."""
    served: str = model.served_model_name
    return model_name(served, model.hf_config) if served == model.model else served


def _by_block(tensor: Any, kv_cache_config: Any) -> Any:
    """A kernel may cut each of the scheduler's blocks into several of its own."""
    blocks = kv_cache_config.num_blocks
    return tensor if tensor.shape[0] == blocks else tensor.unflatten(0, (blocks, -1))


def _block_bytes(pool: Any) -> int:
    return int(math.prod(pool.shape[1:]) * pool.element_size())


def _form(vllm_config: Any, name: str, pool: Any) -> object:
    """What decides the order of a block's bytes, of which the shape tells only some."""
    layer = vllm_config.compilation_config.static_forward_context[name]
    axes = sorted(range(1, pool.ndim), key=pool.stride)
    order = [axis for axis in axes if pool.shape[axis] > 1]
    return name, layer.get_attn_backend().get_name(), pool.dtype, list(pool.shape[1:]), order


def _hardware(pool: Any) -> object:
    """A backend picks its kernels, and their layouts, by the instructions that it finds."""
    if pool.is_cuda:
        return torch.version.hip is not None, torch.cuda.get_device_capability(pool.device)
    return platform.machine(), torch.cpu._is_amx_tile_supported()
