"""Runs in vLLM's environment: builds models on the meta device, and reports one rank's caches.

Standard input is a JSON list of {config, ranks, options}. The first argument names the file that
gets a JSON line for each.
"""

import importlib
import json
import os
import sys
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from transformers import AutoConfig, PreTrainedConfig
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform
from vllm.triton_utils import triton
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.kv_cache_interface import CircularBufferSpec, MambaSpec


class LingConfig(PreTrainedConfig):
    """Stands for the class that this model's folder brings along."""

    model_type = "bailing_hybrid"


class NasConfig(PreTrainedConfig):
    """So does this."""

    model_type = "nemotron-nas"

    def __init__(self, block_configs=(), **fields):
        super().__init__(**fields)
        self.tie_word_embeddings = False
        self.rope_parameters = {"rope_type": "default", "rope_theta": 10_000.0}
        as_objects = {"object_hook": lambda fields: SimpleNamespace(**fields)}
        self.block_configs = json.loads(json.dumps(block_configs), **as_objects)

    def to_dict(self):
        return super().to_dict() | {"block_configs": []}


def describe(name, spec):
    if isinstance(spec, MambaSpec | CircularBufferSpec):
        return {"state_bytes": spec.real_page_size_bytes}
    token_bytes = spec.real_page_size_bytes / spec.block_size
    window = getattr(spec, "sliding_window", None) or getattr(spec, "attention_chunk_size", None)
    # vLLM keeps the tokens that wait for DeepSeek V4's compressors as a window.
    if name.endswith(".state_cache"):
        return {"state_bytes": token_bytes * window}
    return {"token_bytes": token_bytes, "window": window}


def measure(folder, config, ranks, options):
    (folder / "config.json").write_text(json.dumps(config))
    arguments = EngineArgs(
        str(folder),
        skip_tokenizer_init=True,
        load_format="dummy",
        enforce_eager=True,
        max_model_len=1024,
        language_model_only=True,
        enable_prefix_caching=False,
        **options,
    )
    engine = arguments.create_engine_config()
    if engine.engram_config:
        # Host memory would have to be pinned for them.
        engine.engram_config.cpu_offload = False
    with set_current_vllm_config(engine):
        if not torch.distributed.is_initialized():
            parallel_state.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(1, 1)
        # Building a model takes no collective, so this process can stand for the first rank.
        engine.parallel_config.tensor_parallel_size = ranks
        parallel_state.get_tp_group().world_size = ranks
        with set_default_torch_dtype(engine.model_config.dtype), torch.device("meta"):
            model = initialize_model(engine)
            if engine.speculative_config:
                initialize_model(engine, model_config=engine.speculative_config.draft_model_config)
        CpuPlatform.update_block_size_for_backend(engine)
        specs = {
            name: layer.get_kv_cache_spec(engine)
            for name, layer in engine.compilation_config.static_forward_context.items()
            if isinstance(layer, AttentionLayerBase)
            and not getattr(layer, "kv_sharing_target_layer_name", None)
        }
    return {
        "caches": [describe(name, spec) for name, spec in specs.items() if spec],
        "block_tokens": engine.cache_config.block_size,
        "parameters": sum(
            parameter.numel()
            for name, parameter in model.named_parameters()
            if "ngram_embedding" not in name
        ),
    }


def build_as_on_a_gpu():
    """Lets a CPU build the layers that it could not run. None of this touches a cache's spec."""
    torch.cuda.Event = torch.cuda.Stream = triton.set_allocator = MagicMock()
    fused_moe.config.current_platform = MagicMock(wraps=CpuPlatform(), is_xpu=lambda: True)
    kernels = fused_moe.unquantized_fused_moe_method
    kernels.select_unquantized_moe_backend = lambda **_: (MagicMock(), MagicMock())
    CpuPlatform._check_aligned_block_size = MagicMock()
    os.environ["VLLM_KIMI_K3_GEMM_AR"] = "0"
    # Some models import torchvision, for images alone.
    for name in ("", ".transforms", ".transforms.v2", ".transforms.functional"):
        sys.modules["torchvision" + name] = MagicMock()
    importlib.import_module("vllm.models.qwen4_exp.nvidia.model")
    sparse = sys.modules["vllm.models.qwen4_exp.nvidia.qsa"]
    sparse.is_flash_attn_varlen_func_available = lambda: True
    choose = CpuPlatform.get_attn_backend_cls
    CpuPlatform.get_attn_backend_cls = staticmethod(
        lambda selected, attn_selector_config, **_: choose(
            selected, attn_selector_config._replace(use_sparse=False)
        )
    )
    # A CPU with this instruction would keep all state in float32, which a GPU does not.
    torch.cpu._is_avx512_bf16_supported = lambda: False


def main():
    build_as_on_a_gpu()
    for kind in (LingConfig, NasConfig):
        AutoConfig.register(kind.model_type, kind, exist_ok=True)
    # A process for each architecture would take minutes.
    registry._run_in_subprocess = lambda inspect: inspect()
    with tempfile.TemporaryDirectory() as root, open(sys.argv[1], "w") as file:
        for number, case in enumerate(json.load(sys.stdin)):
            (folder := Path(root, str(number))).mkdir()
            try:
                found = measure(folder, **case)
            except Exception:  # noqa: BLE001 - the test of this case fails with it.
                found = {"error": traceback.format_exc()}
            print(json.dumps(found), file=file, flush=True)


if __name__ == "__main__":
    main()
