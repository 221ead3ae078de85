"""A worker for vLLM whose passes are scripted, for what its CPU build has no kernels for.

vLLM builds the real model without weights, and all else follows from that as it does on a GPU: the
layers' specs, the groups, the tensors' layout, the ranks, the scheduler and its blocks. Only the
pass is replaced. A state's bytes are a function of its layer and of the tokens up to it, and each
pass checks all states that it would attend to.
"""

import zlib

import numpy as np
import torch
from releases import runner_output
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer import ensure_kv_transfer_initialized, get_kv_transfer_group
from vllm.distributed.parallel_state import get_dcp_group
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import CompilationTimes


def _allow_sparse_attention():
    dense = current_platform.get_attn_backend_cls

    def choose(_, selected_backend, attn_selector_config, num_heads=None):
        if attn_selector_config.use_sparse:
            return AttentionBackendEnum.XPU_MLA_SPARSE.get_path()
        return dense(selected_backend, attn_selector_config, num_heads)

    type(current_platform).get_attn_backend_cls = classmethod(choose)
    # As the class that a GPU uses for these models does.
    MLAAttention.supports_pcp_dcp = True


class ScriptedWorker(CPUWorker):
    def load_model(self, **_):
        _allow_sparse_attention()
        config = self.vllm_config
        with (
            set_current_vllm_config(config),
            set_default_torch_dtype(config.model_config.dtype),
            torch.device("meta"),
        ):
            self.model_runner.model = initialize_model(config)
        self._requests = {}

    def get_model(self):
        return torch.nn.Module()

    def get_supported_tasks(self):
        return ("generate",)

    def determine_available_memory(self):
        return 2**30

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def reset_encoder_cache(self):
        pass

    reset_mm_cache = reset_encoder_cache

    def initialize_from_config(self, kv_cache_config):
        ensure_kv_transfer_initialized(self.vllm_config, kv_cache_config)
        layout = self.cache_config.get_resolved_kv_cache_layout()
        tensors = allocate_kv_cache(kv_cache_config, self.device, layout)
        self._groups = kv_cache_config.kv_cache_groups
        self._bytes = {name: tensor.view(torch.uint8).numpy() for name, tensor in tensors.items()}
        get_kv_transfer_group().register_kv_caches(tensors)
        for group in self._groups:
            print("group", group.manager_config, set(group.kv_cache_specs.values()))

    def execute_model(self, plan):
        connector = get_kv_transfer_group()
        connector.handle_preemptions(plan.kv_connector_metadata)
        connector.bind_connector_metadata(plan.kv_connector_metadata)
        names = list(plan.num_scheduled_tokens)
        starts = self._follow(plan)
        sampled = [self._run(name, starts[name], plan.num_scheduled_tokens[name]) for name in names]
        connector.wait_for_save()
        results = connector.get_transfer_results(set())
        news = KVConnectorOutput(
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            invalid_block_ids=connector.get_block_ids_with_load_errors(),
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
        )
        return runner_output(names, sampled, news)

    def _follow(self, plan):
        """Gives the token at which each request goes on."""
        starts, cached = {}, plan.scheduled_cached_reqs
        for new in plan.scheduled_new_reqs:
            self._requests[new.req_id] = list(new.prefill_token_ids), [*map(list, new.block_ids)]
            starts[new.req_id] = new.num_computed_tokens
        for name, blocks in zip(cached.req_ids, cached.new_block_ids, strict=True):
            for table, more in zip(self._requests[name][1], blocks or (), strict=False):
                table += more
        return starts | dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))

    def _run(self, name, start, count):
        (tokens, tables), end = self._requests[name], start + count
        sums = [0]
        for token in tokens[:end]:
            sums.append(zlib.crc32(b"%d" % token, sums[-1]))
        for group, table in zip(self._groups, tables, strict=True):
            if group.prefix_cacheable:
                for layer in group.layer_names:
                    self._attend(group, layer, np.array(table), np.array(sums[1:]), start)
        if end < len(tokens):
            return []
        tokens.append(sums[-1] % 500)
        return tokens[-1:]

    def _attend(self, group, layer, table, sums, start):
        context, pool = get_dcp_group(), self._bytes[layer]
        ranks = context.world_size if group.dcp_sharded else 1
        window = getattr(group.manager_config.params, "sliding_window", None)
        span = group.kv_cache_specs[layer].tokens_per_state
        # A state is written with the last of its tokens. The ranks take the states in turn.
        last = np.arange(0 if window is None else max(start - window + 1, 0), len(sums))
        last = last[last % span == span - 1]
        last = last[last // span % ranks == context.rank_in_group % ranks]
        blocks, slots = np.divmod(last // span // ranks, pool.shape[2])
        blocks = table[blocks]
        words = (sums[last] ^ zlib.crc32(layer.encode())).astype(np.uint32)
        states = np.tile(words[:, None].view(np.uint8), -(-pool.shape[3] // 4))
        states, old = states[:, None, : pool.shape[3]], last < start
        wrong = (pool[blocks[old], :, slots[old]] != states[old]).any(axis=(1, 2))
        assert not wrong.any(), f"wrong KV in {layer} at {last[old][wrong]}"
        pool[blocks[~old], :, slots[~old]] = states[~old]


class ReplayingWorker(ScriptedWorker):
    """DeepSeek V4 with its windows replayed after a hit, as V4.1 has them. Only ROCm offers it."""

    def load_model(self, **options):
        from vllm.models.deepseek_v4 import attention, compressor

        attention.dsv4_swa_replay_enabled = compressor.dsv4_swa_replay_enabled = lambda _: True
        super().load_model(**options)
        assert any(
            getattr(layer, "bounded_replay", False) for layer in self.model_runner.model.modules()
        )
