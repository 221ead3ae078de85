"""Reads the weights of SGLang's scheduler, which SGLang does not show to a storage backend."""

import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from kvtier import InvalidArgument
from kvtier.engines.names import config_settings, digest_settings
from kvtier.engines.weights import digest_tensors, is_readable

Scheduler = Any
"""SGLang's `Scheduler`: one to a rank, with that rank's shard of the model."""

_SETTINGS = (
    "indexer_kv_cache_dtype",
    "inkling2_loop_num_passes",
    "inkling2_loop_share_cache",
    "kv_cache_dtype",
    "model_impl",
    "qsa_indexer_dtype",
    "speculative_algorithm",
    "speculative_draft_kv_cache_dtype",
    "training_free_loop",
)
# Of the device pool. They can change a page's format and leave its size.
_FORMATS = ("kv_layout", "compressed_kv_layout_option", "uniform_fp8", "kv_scale_ue8m0")
# With these, some weights are kept outside the model's tensors.
_ELSEWHERE = ("kt_weight_path", "enable_paged_experts", "enable_hi_engram")
# Rope's tables follow from the config, but for their length, which --context-length sets.
_ROPE_TABLE = re.compile(r"(cos_sin|cos|sin|freqs)_cache|freqs_cis")


def find_scheduler() -> Scheduler | None:
    """The one that is creating a backend, at its start or for an attach. None outside a server."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        owner = frame.f_locals.get("self")
        if hasattr(type(owner), "init_request_dispatcher") and hasattr(owner, "tp_worker"):
            return owner
    if "sglang.srt.managers.scheduler" in sys.modules:
        raise InvalidArgument(
            "kvtier can't find the weights of this SGLang, and names KV by them; use SGLang 1.0"
        )
    return None


def has_settled_weights(scheduler: Scheduler) -> bool:
    """Not while an update of several calls is open, or their memory is released."""
    updater = scheduler.weight_updater
    return updater._session is None and "weights" not in updater.offload_tags


def read_settings(scheduler: Scheduler) -> str:
    """What changes KV beside the weights. No update changes it."""
    arguments = scheduler.server_args
    scales = arguments.quantization_param_path
    models = [runner.model_config for _, runner in _runners(scheduler)]
    pool = scheduler.tp_worker.model_runner.token_to_kv_pool
    return digest_settings(
        [getattr(arguments, name, None) for name in _SETTINGS],
        scales and Path(scales).read_text(),
        [(config_settings(one.hf_config), one.dtype, one.quantization) for one in models],
        *((name, str(getattr(pool, name))) for name in _FORMATS if hasattr(pool, name)),
    )


def read_weights(scheduler: Scheduler) -> tuple[str, list[str]]:
    """The digest of this rank's weights, a draft model's included, and what it had to leave out."""
    unread = [name for name in _ELSEWHERE if getattr(scheduler.server_args, name, None)]
    readable = []
    for role, runner in _runners(scheduler):
        for name, tensor in _tensors(runner.model):
            # A kernel that has taken a weight leaves an empty one.
            if is_readable(tensor) and not (name.endswith(".weight") and tensor.shape == (0,)):
                # --enable-lora wraps the layers, and leaves their KV as it was.
                readable.append((f"{role}.{name.replace('.base_layer.', '.')}", tensor))
            else:
                unread.append(name)
    return digest_tensors(readable), unread


def _runners(scheduler: Scheduler) -> list[tuple[str, Any]]:
    workers = filter(None, (scheduler.tp_worker, scheduler.draft_worker))
    return [entry for worker in workers for entry in worker.weight_update_runners()]


def _tensors(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from model.named_parameters()
    for prefix, module in model.named_modules():
        # SGLang's own list of buffers that differ between processes, such as addresses.
        local = getattr(module, "_weight_checker_ignored_buffers", ())
        for name, buffer in module.named_buffers(recurse=False):
            if name not in local and not _ROPE_TABLE.search(name):
                yield f"{prefix}.{name}", buffer
