"""Turns kvtier's KV events on where vLLM's own are."""

from typing import Any

from kvtier import InvalidArgument
from kvtier.engines.vllm.geometry import KvCacheGeometry
from kvtier.engines.vllm.interface import missing_names
from kvtier.engines.vllm.log import log
from kvtier.engines.vllm.scheduler.scheduler import ConnectorScheduler
from kvtier.engines.vllm.settings import ConnectorSettings

# As in interface.py.
_USED = {
    "distributed.kv_events": "MEDIUM_CPU MEDIUM_STORAGE AllBlocksCleared KVEventBatch",
    "distributed.kv_events:BlockStored": """
        block_hashes parent_block_hash token_ids block_size lora_id medium lora_name extra_keys
        group_idx kv_cache_spec_kind kv_cache_spec_sliding_window
    """,
    "distributed.kv_events:BlockRemoved": "block_hashes medium group_idx",
    "utils.hashing": "get_hash_fn_by_name",
    "v1.core.block_pool:BlockPool": "hash_block_size",
    "v1.core.kv_cache_manager:KVCacheManager": "kv_cache_event_metadata",
    "v1.core.kv_cache_utils": """
        maybe_convert_block_hash(hash_bytes) to_event_extra_keys(extra_keys) init_none_hash
        hash_block_tokens(hash_function,parent_block_hash,curr_block_token_ids,extra_keys)
        generate_block_hash_extra_keys(request,start_token_idx,end_token_idx,start_mm_idx)
    """,
    "v1.core.sched.scheduler:Scheduler": "kv_event_publisher",
    "v1.request:Request": "block_hashes",
}


def start_events(
    vllm_config: Any,
    settings: ConnectorSettings,
    geometry: KvCacheGeometry,
    scheduler: ConnectorScheduler,
    engine_scheduler: Any,
) -> None:
    """They end with vLLM's publisher."""
    config = vllm_config.kv_events_config
    if not (settings.events and config and config.enable_kv_cache_events):
        return
    if misfits := list(missing_names(_USED)):
        raise InvalidArgument(
            f'kvtier\'s KV events do not fit this vLLM: {"; ".join(misfits)}. Set "events": false '
            "in kv_connector_extra_config"
        )
    from kvtier.engines.vllm.events.blocks import BlockFormat
    from kvtier.engines.vllm.events.publisher import EventPublisher

    manager = engine_scheduler.kv_cache_manager
    # Routers go by the layers that attend all the way, if there are any.
    parts = sorted(enumerate(geometry.parts), key=lambda it: bool(it[1].window.window_tokens))
    if not parts or parts[0][1].block_tokens % manager.block_pool.hash_block_size:
        log.info("kvtier publishes no KV events, since vLLM hashes no attention blocks here")
        return
    number, part = parts[0]
    # An engine's ranks save together, so one of their namespaces stands for all.
    spec = next(share.spec for at, share in scheduler.shares if at == number)
    publisher = EventPublisher(
        settings,
        BlockFormat(vllm_config, manager, part),
        spec,
        scheduler.origins,
        engine_scheduler.kv_event_publisher,
        scheduler.loads_kv,
    )
    scheduler.on_loaded = scheduler.saves.on_saved = publisher.note
