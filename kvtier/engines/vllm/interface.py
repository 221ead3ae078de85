"""Checks the installed vLLM against what the connector takes from it.

vLLM's interface for connectors changes from release to release, and this one reaches beyond it.
A name that has gone would otherwise fail a request hours later, or leave a hook uncalled.
"""

import inspect
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

from kvtier import InvalidArgument
from kvtier.engines.versions import TESTED
from kvtier.engines.vllm.identity import MEDIA_SETTINGS

_BASE = "distributed.kv_transfer.kv_connector.v1.base"
# By module, or class in it. `a|b` is either, and `f(x,y)` must take these leading parameters.
_USED = {
    "envs": "VLLM_ENABLE_V1_MULTIPROCESSING VLLM_BATCH_INVARIANT",
    "config:VllmConfig": "aux_output_config max_concurrent_batches num_prefill_lookahead_tokens",
    "config:AttentionConfig": "indexer_kv_dtype use_non_causal",
    "config:CacheConfig": "kv_cache_size_tokens cache_dtype enable_prefix_caching use_replayssm",
    "config:ModelConfig": """
        served_model_name disable_sliding_window model_impl multimodal_config skip_tokenizer_init
    """,
    "config:MultiModalConfig": " ".join(("mm_processor_cache_gb", *MEDIA_SETTINGS)),
    "config:ParallelConfig": """
        decode_context_parallel_size cp_kv_cache_interleave_size is_moe_model enable_elastic_ep
    """,
    "config:SpeculativeConfig": """
        draft_model_config target_model_config speculator_config|uses_draft_kv_cache
        speculator_config|use_eagle_block_drop
    """,
    "distributed.kv_transfer": "get_kv_transfer_group()",
    "distributed.parallel_state": "get_tp_group() get_pp_group() get_dp_group() get_pcp_group()",
    _BASE: "KVConnectorRole KVConnectorMetadata KVConnectorWorkerMetadata SupportsHMA",
    f"{_BASE}:KVConnectorTransferResults": "finished_recving failed_recving",
    f"{_BASE}:KVConnectorBase_V1": """
        bind_kv_cache_manager _kv_cache_manager _kv_cache_config _vllm_config on_new_request
        has_pending_block_frees has_pending_push_work requires_kv_delivery reset_cache shutdown
        update_connector_output register_kv_caches bind_connector_metadata wait_for_save
        get_transfer_results get_block_ids_with_load_errors build_connector_worker_meta
        handle_preemptions
    """,
    "model_executor.offloader": "get_offloader()",
    "tokenizers": "cached_tokenizer_from_config(model_config)",
    "v1.core.block_pool:BlockPool": """
        blocks null_block touch(blocks) free_blocks(ordered_blocks) get_num_free_blocks()
        get_new_blocks(num_blocks)
    """,
    "v1.core.kv_cache_manager:KVCacheManager": """
        block_pool free(request) get_blocks(request_id) get_block_ids(request_id)
    """,
    "v1.core.sched.output:SchedulerOutput": """
        num_scheduled_tokens total_num_scheduled_tokens scheduled_encoder_inputs
        free_encoder_mm_hashes scheduled_spec_decode_tokens kv_connector_block_state
    """,
    "v1.core.sched.output:KVConnectorBlockState": "boundary_state_offloads",
    "v1.core.sched.scheduler:Scheduler": """
        get_kv_connector() reset_prefix_cache(reset_running_requests,reset_connector) running
        requests recompute_kv_load_failures defer_block_free deferred_frees
        failed_recving_kv_req_ids _mamba_block_aligned_split need_mamba_block_aligned_split
    """,
    "v1.executor.abstract:Executor": """
        init_kv_output_aggregator(connector) collective_rpc(method,timeout,args) is_sleeping
        shutdown()
    """,
    "v1.kv_cache_interface": "KVCacheGroup|KVCacheGroupSpec",
    "v1.kv_cache_interface:KVCacheConfig": "kv_cache_groups kv_cache_layout kv_tp_replicas",
    "v1.kv_cache_interface:KVCacheSpec": "block_size dcp_sharded",
    "v1.metrics.stats:PrefillStats": "num_external_cached_tokens",
    "v1.outputs:KVConnectorOutput": "kv_connector_worker_meta",
    "v1.request:Request": """
        all_token_ids arrival_time cache_salt get_finished_reason() kv_transfer_params lora_request
        max_tokens mm_features num_computed_tokens num_in_flight_tokens num_nans_in_logits
        num_output_tokens num_preemptions num_prompt_tokens num_stale_output_tokens num_tokens
        prefill_stats prompt_embeds resumable skip_reading_prefix_cache|skip_reading_external_kv
    """,
}


def load_connector() -> Any:
    """Raises `ImportError` if there is no vLLM, and `InvalidArgument` if it does not fit."""
    version = import_module("vllm").__version__
    if not (misfits := list(missing_names(_USED))):
        from kvtier.engines.vllm.connector import KvtierConnector

        if not (misfits := list(unfit_hooks(KvtierConnector))):
            return KvtierConnector
    raise InvalidArgument(
        f"kvtier's connector does not fit vLLM {version}: {'; '.join(misfits)}. Use a release "
        f"that it is tested on ({', '.join(TESTED['vllm'])}), or a kvtier written for this one"
    )


def missing_names(used: Mapping[str, str], package: str = "vllm") -> Iterator[str]:
    for place, names in used.items():
        module, _, kind = place.partition(":")
        try:
            owner = import_module(f"{package}.{module}")
            owner = getattr(owner, kind) if kind else owner
        except (ImportError, AttributeError):
            yield f"it has no {package}.{place}"
            continue
        for name in names.split():
            if not any(_has(owner, one) for one in name.split("|")):
                yield f"{kind or module} has no {name.replace('|', ' or ')}"


def _has(owner: Any, wanted: str) -> bool:
    name, is_call, parameters = wanted.removesuffix(")").partition("(")
    if not is_call:
        return hasattr(owner, name) or any(name in _fields(kind) for kind in _classes(owner))
    if not callable(function := getattr(owner, name, None)):
        return False
    ours = parameters.split(",") if parameters else []
    theirs = [it for it in inspect.signature(function).parameters.values() if it.name != "self"]
    return [it.name for it in theirs[: len(ours)]] == ours and all(
        it.default is not it.empty or it.kind in (it.VAR_POSITIONAL, it.VAR_KEYWORD)
        for it in theirs[len(ours) :]
    )


def _classes(owner: Any) -> tuple[type, ...]:
    return owner.__mro__ if isinstance(owner, type) else ()


def _fields(kind: type) -> set[str]:
    """Those of its instances: what it declares, and what its constructor names."""
    code = getattr(inspect.unwrap(vars(kind).get("__init__", object)), "__code__", None)
    return {*inspect.get_annotations(kind), *(code.co_names if code else ())}


def unfit_hooks(connector: type) -> Iterator[str]:
    for name in sorted(getattr(connector, "__abstractmethods__", ())):
        yield f"it asks a connector for {name}"
    for name, ours in vars(connector).items():
        theirs = next((vars(it)[name] for it in connector.__mro__[1:] if name in vars(it)), None)
        if inspect.isfunction(ours) and inspect.isfunction(theirs):
            passed = inspect.signature(theirs).parameters.values()
            try:
                inspect.signature(ours).bind(
                    *(it for it in passed if it.kind is it.POSITIONAL_OR_KEYWORD),
                    **{it.name: it for it in passed if it.kind is it.KEYWORD_ONLY},
                )
            except TypeError:
                yield f"it calls {name}({', '.join(it.name for it in passed)})"
