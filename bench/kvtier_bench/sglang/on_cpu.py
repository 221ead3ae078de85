"""`python -m sglang.launch_server` on a CPU, which HiCache was not written for.

Only its copies between the device pool and the host pool are replaced, and memory is not pinned.
SGLang's processes import this file again as they start, so they get the same.
"""

import sys
from collections.abc import Sequence

from sglang.srt.layers.rotary_embedding import base as rope
from sglang.srt.mem_cache import memory_pool_host
from sglang.srt.mem_cache.pool_host import base, dsa, mamba, mha, mla
from torch import Tensor

Tensors = Sequence[Tensor]


def _copy_rows(
    src_layers: Tensors,
    dst_layers: Tensors,
    src_indices: Tensor,
    dst_indices: Tensor,
    page_size: int,
) -> None:
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


def _to_pages(
    src_ptrs: Tensors, dst_ptrs: Tensors, src_indices: Tensor, dst_indices: Tensor, page_size: int
) -> None:
    layers = len(src_ptrs) // len(dst_ptrs)
    for at, source in enumerate(src_ptrs):
        pages = dst_ptrs[at // layers][:, at % layers]
        pages[dst_indices // page_size, dst_indices % page_size] = source[src_indices]


def _from_pages(
    src_ptrs: Tensors,
    dst_ptrs: Tensors,
    src_indices: Tensor,
    dst_indices: Tensor,
    layer_id: int,
    page_size: int,
) -> None:
    for source, target in zip(src_ptrs, dst_ptrs, strict=True):
        target[dst_indices] = source[src_indices // page_size, layer_id, src_indices % page_size]


def serve(arguments: list[str]) -> None:
    from sglang.launch_server import run_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    run_server(prepare_server_args(arguments))


# Otherwise it imports a kernel from vLLM, which the plain torch code never calls.
rope._is_cpu = True
base.HostKVCache.pin_memory = property(lambda _: False, lambda *_: None)
# It would keep 10 GiB free, even for a pool of a few MiB.
base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 0
for module in (dsa, mamba, memory_pool_host, mha, mla):
    module.transfer_kv_direct = _copy_rows
    module.transfer_kv_all_layer_direct_lf_pf = _to_pages
    module.transfer_kv_per_layer_direct_pf_lf = _from_pages

if __name__ == "__main__":
    serve(sys.argv[1:])
