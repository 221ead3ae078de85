"""Plain torch in place of the recurrent kernels that vLLM has only for GPUs.

The layers, their state's layout, the runner and the scheduler stay vLLM's own. It runs in vLLM's
environment, where `STAND_INS` has a function for each kind of layer.
"""

import sys
from importlib import import_module
from itertools import pairwise
from unittest import mock

import torch
from torch.nn.functional import normalize, silu, softplus

_LAYERS = "vllm.model_executor.layers.mamba"


def mamba1():
    import_module(f"{_LAYERS}.mamba_mixer").selective_scan_fn = _selective_scan


def _selective_scan(x, states, step, decay, write, read, skip, gate, step_bias, **batch):
    """All but `states` have their tokens on the last axis."""
    step, out = softplus(step + step_bias[:, None]), skip[:, None] * x
    for row, (start, end) in enumerate(pairwise(batch["query_start_loc"].tolist())):
        slot = batch["cache_indices"][row]
        state = torch.where(batch["has_initial_state"][row], states[slot], 0)
        for at in range(start, end):
            state = state * (step[:, at, None] * decay).exp()
            state += torch.outer(step[:, at] * x[:, at], write[:, at])
            out[:, at] += state @ read[:, at]
        states[slot] = state
    return out * silu(gate)


def mamba2_checkpoints():
    """With prefix caching, vLLM wants states from within a prefill. Its CPU kernel has none."""
    mixer = import_module(f"{_LAYERS}.mamba_mixer2")
    whole = mixer.mamba_chunk_scan_combined_varlen

    def scan(x, step, decay, write, read, *, out, initial_states, **options):
        if not options["return_intermediate_states"]:
            return whole(
                x, step, decay, write, read, out=out, initial_states=initial_states, **options
            )
        firsts, states = options["cu_seqlens"].tolist(), []
        for start, end in pairwise(options["cu_chunk_seqlens"].tolist()):
            if start not in firsts:
                state = states[-1]
            else:
                state = (
                    None if initial_states is None else initial_states[firsts.index(start), None]
                )
            span = slice(start, end)
            one = options | {"cu_seqlens": torch.tensor([0, end - start]), "initial_states": state}
            states.append(
                whole(x[span], step[span], decay, write[span], read[span], out=out[span], **one)
            )
        return torch.cat(states)

    def store(checkpoint, chunks, x, inputs, chunk_states, states, starts, *, state_len):
        for row, offset in enumerate(checkpoint.offsets):
            if offset:
                slot, end = checkpoint.state_indices[row], starts[row] + offset
                inputs[slot, :, :state_len] = x[:, end - state_len : end]
                states[slot] = chunk_states[chunks[row]]

    mixer.mamba_chunk_scan_combined_varlen, mixer.store_prefill_checkpoint = scan, store


def _delta_rule(q, k, v, log_decay, beta, states, edges):
    """States are [rows, heads, values, keys]. A head decays as a whole, or key by key."""
    q, k = normalize(q[0], dim=-1) / q.shape[-1] ** 0.5, normalize(k[0], dim=-1)
    decay = log_decay[0].exp().reshape(*k.shape[:2], 1, -1)
    out, states = torch.empty_like(v), states.clone()
    for state, (start, end) in zip(states, pairwise(edges), strict=False):
        for at in range(start, end):
            state *= decay[at]
            error = v[0, at] - torch.einsum("hvk,hk->hv", state, k[at])
            state += torch.einsum("h,hv,hk->hvk", beta[0, at], error, k[at])
            out[0, at] = torch.einsum("hvk,hk->hv", state, q[at])
    return out, states


def olmo():
    layer = import_module(f"{_LAYERS}.gdn.olmo_gdn_linear_attn")

    def gating(log_rate, a, b, bias, is_doubled):
        return (-log_rate.exp() * softplus(a + bias))[None], b.sigmoid()[None] * (1 + is_doubled)

    def prefill(q, k, v, g, beta, initial_state, cu_seqlens, **_):
        return _delta_rule(q, k, v, g, beta, initial_state, cu_seqlens.tolist())

    def decode(initial_state, ssm_state_indices, **inputs):
        out, initial_state[ssm_state_indices] = prefill(
            initial_state=initial_state[ssm_state_indices], **inputs
        )
        return out, None

    layer.set_triton_allocator = lambda device: None
    layer.fused_olmo_hybrid_gdn_gating = gating
    layer.chunk_gated_delta_rule, layer.fused_recurrent_gated_delta_rule = prefill, decode


def kimi():
    kernels = import_module("vllm.models.kimi_k3.nvidia.ops.third_party.kda")

    def run(q, k, v, inputs, bias, states, edges):
        gate = inputs["raw_g"]
        decay = -inputs["A_log"].view(-1, 1).exp() * softplus(gate + bias.view(gate.shape[2:]))
        return _delta_rule(q, k, v, decay, inputs["raw_beta"].sigmoid(), states, edges)

    def prefill(q, k, v, g_bias, initial_state, cu_seqlens, **inputs):
        return run(q, k, v, inputs, g_bias, initial_state, cu_seqlens.tolist())

    def decode(mixed_qkv, dt_bias, initial_state, state_indices, **inputs):
        tokens, heads = inputs["raw_g"].shape[1:3]
        qkv = mixed_qkv.reshape(1, tokens, 3, heads, -1).unbind(2)
        out, initial_state[state_indices] = run(
            *qkv, inputs, dt_bias, initial_state[state_indices], range(tokens + 1)
        )
        return out, None

    def gather(states, slots, has_state):
        return torch.where(has_state[:, None, None, None], states[slots], 0)

    kernels.chunk_kda_with_fused_gate, kernels.fused_recurrent_kda_packed_decode = prefill, decode
    import_module(f"{_LAYERS}.gdn.kimi_gdn_linear_attn").gather_initial_states = gather
    # The class for NVIDIA's GPUs calls CUDA in its MLA layers too. The one for AMD's does not.
    portable = import_module("vllm.models.kimi_k3.amd.linear").KimiLinearForCausalLM
    import_module("vllm").ModelRegistry.register_model(portable.__name__, portable)


def qwen_without_images():
    """No kernel: vLLM's module for Qwen3.5 imports image processors, and those need torchvision."""
    for name in ("qwen2_vl.image_processing_qwen2_vl", "qwen3_vl.video_processing_qwen3_vl"):
        sys.modules[f"transformers.models.{name}"] = mock.MagicMock()


STAND_INS = {
    one.__name__: one for one in (mamba1, mamba2_checkpoints, olmo, kimi, qwen_without_images)
}
