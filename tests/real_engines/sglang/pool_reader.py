"""Stands in for the layers of models whose attention is CUDA's alone.

SGLang still builds that family's device pools, host pools and radix cache from its config.
"""

import hashlib

import torch
from sglang.srt.layers.attention import attention_registry, minimax_sparse
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.models.registry import ModelRegistry

_ARCHITECTURES = (
    "DeepseekV32ForCausalLM",
    "DeepseekV4ForCausalLM",
    "GlmMoeDsaForCausalLM",
    "MiniMaxM3SparseForCausalLM",
)


def _generator(*parts):
    digest = hashlib.sha256(
        b"".join(part if type(part) is bytes else b"%d," % part for part in parts)
    )
    return torch.Generator().manual_seed(int.from_bytes(digest.digest()[:7]))


def _page(pool, info, slot):
    """The bytes of each layer's page that holds the slot."""
    size, described = pool.page_size, info.buffer_info
    if _is_window(info):
        slot = pool.translate_loc_from_full_to_swa(slot)
    page = int(slot) // size
    layers = getattr(described, "buffers", None) or [state.pages for state in described.states]
    layers = layers if isinstance(layers, tuple | list) else (*layers.k, *layers.v)
    # A buffer has a row for each token, or else for each page.
    return [
        (layer[page * size :][:size] if len(layer) >= pool.size else layer[page]).view(torch.uint8)
        for layer in layers
    ]


def _is_window(info):
    return "swa" in (info.pool_name, info.indices_from_pool)


class PoolReader(torch.nn.Module):
    """It fills a page of every pool as it ends. The logits hash all that attention would read."""

    def __init__(self, config, **_):
        super().__init__()
        self.config = config
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def load_weights(self, weights):
        pass

    def forward(self, input_ids, positions, forward_batch, **_):
        backend = get_attn_backend()
        pool, (request,) = backend.token_to_kv_pool, forward_batch.req_pool_indices
        slots = backend.req_to_token_pool.req_to_token[request]
        parts = (pool.main_pool, pool.index_k_pool) if hasattr(pool, "index_k_pool") else (pool,)
        infos = [info for part in parts for info in part.get_device_pool_infos()]
        ends = range(pool.page_size - 1, int(positions[-1]) + 1, pool.page_size)
        for token, position in zip(input_ids.tolist(), positions.tolist(), strict=True):
            if position in ends:
                generator = _generator(token, position)
                for info in infos:
                    for layer in _page(pool, info, slots[position]):
                        layer.random_(1, 256, generator=generator)
        read = [
            layer.numpy().tobytes()
            for info in infos
            for end in (ends[-1:] if _is_window(info) else ends)
            for layer in _page(pool, info, slots[end])
        ]
        generator = _generator(int(input_ids[-1]), *read)
        logits = 3 * torch.randn((1, self.config.vocab_size), generator=generator)
        return LogitsProcessorOutput(next_token_logits=logits)


def install():
    # SGLang chooses the format of their pools by it.
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    ModelRegistry.models.update(dict.fromkeys(_ARCHITECTURES, PoolReader))
    backends = attention_registry.ATTENTION_BACKENDS
    backends["dsa"] = backends["dsv4"] = backends["torch_native"]
    minimax_sparse.build_minimax_attn_backend = lambda runner, backend: backend
