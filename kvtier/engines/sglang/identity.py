"""What decides a page's bytes beside its tokens and the weights: the pool and the rank."""

import hashlib
import json
import re
import sys
from typing import Any

from kvtier import InvalidArgument, LayerGroup, ModelSpec
from kvtier.core.spec import DTYPE_BYTES
from kvtier.engines.sglang.pools import HiCachePool

_POOL_TRAITS = ("layout", "storage_format_tag", "dtype", "page_size", "start_layer", "end_layer")
_GEOMETRY = ("layer_num", "head_num", "head_dim", "v_head_dim", "kv_cache_dim")


def served_name(config: Any, pool: Any) -> str:
    """Without the format and the dtype that SGLang appends to it."""
    tag = getattr(pool, "storage_format_tag", None)
    name = re.sub(r"(^|-)dtype_\w+$", "", config.model_name or "")
    name = name.removesuffix(tag).removesuffix("-") if tag else name
    if not name:
        raise InvalidArgument(
            "SGLang gave no model name, so two models could share KV; set --served-model-name"
        )
    return name


def pool_spec(
    config: Any, name: str, served: str, salt: str, page_tokens: int, pool: HiCachePool
) -> ModelSpec:
    """Without a revision, which can change while the engine runs."""
    host = pool.host
    tp_rank, tp_size = (0, 1) if _is_replicated(config, pool) else (config.tp_rank, config.tp_size)
    rank, ranks, stages = tp_rank, tp_size, []
    for kind in ("pp", "attn_cp", "dcp"):
        size = getattr(config, f"{kind}_size", 1)
        rank, ranks = rank * size + getattr(config, f"{kind}_rank", 0), ranks * size
        stages.append(size)
    traits = [
        getattr(sys.modules.get("sglang"), "__version__", ""),
        # With the KV's dtype, which the pool may hold as bytes.
        name + config.model_name.removeprefix(served),
        stages,
        type(host).__name__,
        [getattr(host, trait, None) for trait in (*_POOL_TRAITS, *_GEOMETRY)],
        pool.order,
    ]
    dtype = str(getattr(host, "dtype", "")).removeprefix("torch.")
    return ModelSpec(
        name,
        dtype=dtype if dtype in DTYPE_BYTES else "uint8",
        salt=salt,
        rank=rank,
        ranks=ranks,
        layout=f"sglang/{pool.name}/{getattr(host, 'layout', '')}/{_digest(traits)[:32]}",
        chunk_tokens=page_tokens,
        **(_state_geometry(pool) if pool.is_state else _page_geometry(pool, page_tokens)),
    )


def _page_geometry(pool: HiCachePool, page_tokens: int) -> dict[str, Any]:
    """Beyond the size, it only guides the cost model and the codec."""
    layers = getattr(pool.host, "layer_num", 1)
    layers = layers if layers and not pool.page_bytes % layers else 1
    heads, dim = getattr(pool.host, "head_num", 1), getattr(pool.host, "head_dim", 128)
    return {
        "layers": layers,
        "kv_heads": heads,
        "head_dim": dim,
        "groups": [LayerGroup(layers, heads, dim, block_bytes=pool.page_bytes // layers or None)],
        "block_tokens": page_tokens,
    }


def _state_geometry(pool: HiCachePool) -> dict[str, Any]:
    """Each tensor's dtype is in the key, since --mamba-ssm-dtype has two of the same width."""
    state = [(tuple(tensor.shape), tensor.dtype) for tensor in pool.state_tensors()]
    return {"layers": 0, "kv_heads": 0, "head_dim": 0, "state": state}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()


def _is_replicated(config: Any, pool: HiCachePool) -> bool:
    """Whether all tensor-parallel ranks hold the same bytes, which SGLang has rank 0 write."""
    if not getattr(config, "is_rank_replicated", config.is_mla_model) or pool.is_state:
        return False
    is_mha = any(kind.__name__ == "MHATokenToKVPoolHost" for kind in type(pool.host).__mro__)
    return not (is_mha and pool.name in ("draft", "draft_swa"))
