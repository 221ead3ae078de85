"""What hybrid models need to run on a CPU. Their Triton kernels run in Triton's interpreter."""

import contextlib
import sys

import numpy as np
import torch
import triton.language as tl
from sglang.kernels.ops.attention.fla import chunk_delta_h, kda
from sglang.srt.arg_groups import mamba_hook
from sglang.srt.layers.attention.mamba import causal_conv1d, mamba
from sglang.srt.models import minimax_m2
from sglang.srt.models.deepseek_common import attention_backend_handler as mla
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_binary_op, _dot = InterpreterBuilder.binary_op, InterpreterBuilder.create_dot


def _typed_comparisons(builder, left, right, operation):
    """The interpreter gives a comparison its operands' type, and then refuses it as a mask."""
    result = _binary_op(builder, left, right, operation)
    return TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result


def _widened_dot(builder, left, right, *others):
    """The interpreter would multiply bfloat16's bits as integers."""
    left, right = (
        builder.cast_impl(one, tl.float32) if one.dtype == tl.bfloat16 else one
        for one in (left, right)
    )
    return _dot(builder, left, right, *others)


def _looked_up_late(name):
    """The interpreter replaces Triton's functions as a kernel starts, and misses their aliases."""
    return lambda *arguments, **options: getattr(tl, name)(*arguments, **options)


InterpreterBuilder.binary_op = _typed_comparisons
InterpreterBuilder.create_dot = _widened_dot
for module in [module for name, module in sys.modules.items() if name.startswith("sglang.kernels")]:
    for name in ("exp", "exp2", "log", "log2", "gather"):
        if tl.core.is_builtin(vars(module).get(name)):
            setattr(module, name, _looked_up_late(name))
# It has no libdevice, and its loops count in plain ints.
kda.libdevice = tl
chunk_delta_h.range = lambda count: (tl.full((), at, tl.int32) for at in range(count))
# There is no GPU to time them on.
Autotuner.prune_configs = lambda tuner, _: tuner.configs[:1]
# The kernels' launchers select their tensors' GPU.
torch.cuda.device = torch.cpu.device = lambda _: contextlib.nullcontext()
# The kernels that keep a state in mid-prompt are Triton's too.
mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True
# Mamba's layer imports these for GPUs alone.
mamba.causal_conv1d_fn = mamba.causal_conv1d_fn_triton = causal_conv1d.causal_conv1d_fn
mamba.causal_conv1d_update = causal_conv1d.causal_conv1d_update
mamba.causal_conv1d_update_triton = causal_conv1d._causal_conv1d_update_triton
# The torch backend reads K and V from the pool, which for MLA only the absorbed form allows.
mla.AttentionBackendRegistry.register("torch_native", lambda *_: mla.AttnForwardMethod.MLA)
# Its kernel's launcher takes only CUDA tensors.
minimax_m2.MiniMaxM2QKRMSNorm._forward_naive = lambda norm, q, k: (
    torch.rms_norm(q, q.shape[-1:], norm._q_norm.weight),
    torch.rms_norm(k, k.shape[-1:], norm._k_norm.weight),
)
