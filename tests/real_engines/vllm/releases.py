"""Builds what vLLM's releases describe in different ways. It runs in vLLM's environment."""

from dataclasses import dataclass

import torch
from vllm.v1 import kv_cache_interface as kinds
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.outputs import ModelRunnerOutput

_HAS_MANAGER_CONFIGS = hasattr(kinds, "ManagerConfig")


@dataclass(frozen=True)
class Layer:
    """Its blocks hold 8 bytes for each of `slots` tokens, or states."""

    kind: str
    slots: int
    block_size: int
    window_tokens: int = 0
    num_speculative_blocks: int = 0
    num_prefill_checkpoint_blocks: int = 0
    prefill_checkpoint_alignment: int | None = None


def cache_group(config, name, layer):
    shape = {"block_size": layer.block_size}
    if layer.kind == "Mamba":
        shape |= {"shapes": ((layer.slots,),), "dtypes": (torch.int64,)}
        settings = {field: value for field, value in vars(layer).items() if field[:4] == "num_"}
        settings["prefill_checkpoint_alignment"] = layer.prefill_checkpoint_alignment
        is_cached = config.cache_config.enable_prefix_caching
        if _HAS_MANAGER_CONFIGS:
            settings["enable_prefix_caching"] = is_cached
        else:
            config.cache_config.mamba_cache_mode = "align" if is_cached else "none"
            settings["mamba_cache_mode"] = config.cache_config.mamba_cache_mode
    else:
        shape |= {"num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
        field = "sliding_window" if layer.kind == "SlidingWindow" else "attention_chunk_size"
        settings = {field: layer.window_tokens} if layer.window_tokens else {}
    if not _HAS_MANAGER_CONFIGS:
        managers.register_all_kvcache_specs(config)
        spec = getattr(kinds, f"{layer.kind}Spec")(**shape, **settings)
        return kinds.KVCacheGroupSpec([name], spec)
    spec = (kinds.MambaSpec if layer.kind == "Mamba" else kinds.AttentionSpec)(**shape)
    manager = getattr(managers, f"{layer.kind}Manager")
    return kinds.KVCacheGroup.from_layers({name: manager.layer_config(spec, **settings)})


def runner_output(names, sampled, news):
    fields = {"req_ids": names, "sampled_token_ids": sampled, "kv_connector_output": news}
    if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:
        fields["req_id_to_index"] = {name: at for at, name in enumerate(names)}
    return ModelRunnerOutput(**fields)
