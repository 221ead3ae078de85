"""Plain torch in place of the recurrent kernels that vLLM has only for GPUs.

The layers, their state's layout, the runner and the scheduler stay vLLM's own. It runs in vLLM's
environment.
"""

from importlib import import_module
from itertools import pairwise

import torch
from torch.nn.functional import normalize, silu, softplus
from vllm.platforms import current_platform

_LAYERS = "vllm.model_executor.layers.mamba"


def mamba1():
    mixer = import_module(f"{_LAYERS}.mamba_mixer")
    mixer.selective_scan_fn, mixer.selective_state_update = _selective_scan, _selective_step


def _selective_step(states, x, step, decay, write, read, skip, step_bias, z, out, **batch):
    out.T[:] = _selective_scan(
        *(x.T, states, step.T, decay, write.T, read.T, skip, z.T, step_bias),
        query_start_loc=torch.arange(len(x) + 1),
        cache_indices=batch["state_batch_indices"].flatten(),
        has_initial_state=torch.ones(len(x), dtype=torch.bool),
    )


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
    """States are [rows, heads, values, keys], and each key decays at its own rate."""
    q, k = normalize(q[0], dim=-1) / q.shape[-1] ** 0.5, normalize(k[0], dim=-1)
    decay = log_decay[0].exp().unsqueeze(2)
    out, states = torch.empty_like(v), states.clone()
    for state, (start, end) in zip(states, pairwise(edges), strict=False):
        for at in range(start, end):
            state *= decay[at]
            error = v[0, at] - torch.einsum("hvk,hk->hv", state, k[at])
            state += torch.einsum("h,hv,hk->hvk", beta[0, at], error, k[at])
            out[0, at] = torch.einsum("hvk,hk->hv", state, q[at])
    return out, states


def kimi():
    # Its MLA kernel takes blocks of 16. The runner can cut larger ones, which the platform refuses.
    type(current_platform)._check_aligned_block_size = classmethod(lambda *_: None)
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


def full_drafts():
    """No kernel: on a CPU, the gated delta rule fails on a step with fewer drafts than the most."""

    def propose(self, count, sampled, *_, **__):
        return [[7, 8, 8][:count] if tokens else [] for tokens in sampled]

    import_module("vllm.v1.spec_decode.ngram_proposer").NgramProposer.propose = propose


def install(name):
    # The worker would do this later, and trip over what a stand-in has imported.
    current_platform.register_triton_kernel_overrides()
    type(current_platform).register_triton_kernel_overrides = lambda _: None
    {one.__name__: one for one in (mamba1, mamba2_checkpoints, kimi, full_drafts)}[name]()
