"""`python -m sglang.launch_server` on a CPU, which HiCache was not written for.

Only its copies between the device pool and the host pool are replaced, and memory is not pinned.
SGLang's processes import this file again as they start, so they get the same.
"""

import sys

import torch
from sglang.srt.layers.rotary_embedding import base as rope
from sglang.srt.mem_cache.pool_host import base, mha, mla


def _copy_rows(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


def _to_pages(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    layers = len(src_ptrs) // len(dst_ptrs)
    for at, source in enumerate(src_ptrs):
        pages = dst_ptrs[at // layers][:, at % layers]
        pages[dst_indices // page_size, dst_indices % page_size] = source[src_indices]


def _from_pages(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
    for source, target in zip(src_ptrs, dst_ptrs, strict=True):
        target[dst_indices] = source[src_indices // page_size, layer_id, src_indices % page_size]


def _unpinned(make):
    return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)


if "--enable-lora" in sys.argv:
    # Its layers pin their small tables, whatever the device.
    torch.tensor, torch.zeros = _unpinned(torch.tensor), _unpinned(torch.zeros)
    torch.Tensor.pin_memory = lambda tensor: tensor
# Otherwise it imports a kernel from vLLM, which the plain torch code never calls.
rope._is_cpu = True
base.HostKVCache.pin_memory = property(lambda _: False, lambda *_: None)
# It would keep 10 GiB free, even for a pool of a few MiB.
base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 0
for module in (mha, mla):
    module.transfer_kv_direct = _copy_rows
    module.transfer_kv_all_layer_direct_lf_pf = _to_pages
    module.transfer_kv_per_layer_direct_pf_lf = _from_pages

if __name__ == "__main__":
    from sglang.launch_server import run_server
    from sglang.srt.server_args import prepare_server_args

    run_server(prepare_server_args(sys.argv[1:]))
