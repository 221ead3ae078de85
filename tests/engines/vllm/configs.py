"""vLLM's configuration objects, as far as the connector reads them."""

from collections import defaultdict
from dataclasses import make_dataclass
from types import SimpleNamespace

BLOCK = 16


def layer_spec(kind, block_size=BLOCK, **fields):
    fields = {"block_size": block_size, "prefix_cacheable": True} | fields
    # No field, since the repr is in the key of the stored sample in tests/compat.
    constants = {"dcp_sharded": True}
    return make_dataclass(kind, list(fields), namespace=constants, frozen=True)(**fields)


def full(**fields):
    return layer_spec("FullAttentionSpec", **fields)


def sliding(window, **fields):
    return layer_spec("SlidingWindowSpec", sliding_window=window, extra_retained_tokens=0, **fields)


def local(size):
    return layer_spec("ChunkedLocalAttentionSpec", attention_chunk_size=size)


def recurrent(block_size=None, shapes=((3, 8),), draft_tokens=0):
    """Without a size it is as with prefix caching off, where a request has one block."""
    mode = "align" if block_size else "none"
    fields = {"shapes": shapes, "dtypes": ("float32",), "num_speculative_blocks": draft_tokens}
    return layer_spec("MambaSpec", block_size or 8192, mamba_cache_mode=mode, **fields)


def is_recurrent(spec):
    return hasattr(spec, "mamba_cache_mode")


MLA = layer_spec("MLAAttentionSpec")


def drafts(method, **config):
    return SimpleNamespace(
        method=method,
        draft_model_config=SimpleNamespace(hf_config=SimpleNamespace(to_dict=lambda: config)),
        uses_draft_kv_cache=lambda: method != "ngram",
        use_eagle_block_drop=lambda: method in ("eagle", "mtp"),
    )


def pool_config(specs, layer_names, blocks, replicas):
    groups = [
        SimpleNamespace(
            kv_cache_spec=spec, layer_names=names, enable_kv_transfer=True, host_resident=False
        )
        for spec, names in zip(specs, layer_names, strict=True)
    ]
    return SimpleNamespace(
        kv_cache_groups=groups, num_blocks=blocks, kv_tp_replicas=replicas, kv_cache_layout="LBHNC"
    )


def engine_config(name, extra, changes):
    """`changes` has values by dotted path, such as "model_config.dtype"."""
    backend = SimpleNamespace(get_name=lambda: config.backend)
    layer = SimpleNamespace(get_attn_backend=lambda: backend)
    config = SimpleNamespace(
        backend="FLASH_ATTN",
        kv_events_config=None,
        hf={"rope_theta": 1e4, "transformers_version": "5.1"},
        model_config=SimpleNamespace(
            model="org/model",
            tokenizer="org/model",
            served_model_name=name,
            hf_config=SimpleNamespace(
                model_type=name,
                to_dict=lambda: config.hf,
                get_text_config=lambda decoder: SimpleNamespace(num_hidden_layers=2, hidden_size=8),
            ),
            dtype="torch.bfloat16",
            quantization=None,
            max_model_len=8192,
            disable_sliding_window=False,
            model_impl="auto",
            skip_tokenizer_init=True,
            multimodal_config=SimpleNamespace(
                mm_processor_cache_gb=4,
                mm_processor_kwargs=None,
                video_pruning_rate=None,
                video_pruning_method="evs",
                mm_encoder_attn_dtype=None,
            ),
        ),
        cache_config=SimpleNamespace(
            prefix_caching_hash_algo="sha256",
            cache_dtype="auto",
            enable_prefix_caching=False,
            kv_cache_size_tokens=8192,
            use_replayssm=False,
        ),
        scheduler_config=SimpleNamespace(max_num_seqs=3, enable_chunked_prefill=True),
        attention_config=SimpleNamespace(indexer_kv_dtype="auto", use_non_causal=False),
        aux_output_config=SimpleNamespace(enabled=False),
        lora_config=object(),
        num_prefill_lookahead_tokens=0,
        max_concurrent_batches=1,
        speculative_config=None,
        use_v2_model_runner=True,
        compilation_config=SimpleNamespace(
            static_forward_context=defaultdict(lambda: layer),
            cudagraph_mode=SimpleNamespace(has_full_cudagraphs=lambda: True),
        ),
        parallel_config=SimpleNamespace(
            pipeline_parallel_size=1,
            data_parallel_size=1,
            is_moe_model=True,
            enable_elastic_ep=False,
            decode_context_parallel_size=1,
            prefill_context_parallel_size=1,
            cp_kv_cache_interleave_size=1,
            distributed_executor_backend="mp",
        ),
        kv_transfer_config=SimpleNamespace(
            kv_connector_extra_config=extra,
            is_kv_producer=True,
            is_kv_consumer=True,
        ),
    )
    for path, value in changes.items():
        *owners, last = path.split(".")
        owner = config
        for part in owners:
            owner = getattr(owner, part)
        assert hasattr(owner, last), path
        setattr(owner, last, value)
    return config
