"""SGLang's server in a fork of a process that has imported it."""

import multiprocessing

import torch
from kvtier_bench.sglang import on_cpu

from kvtier.engines.sglang import KvtierStorage
from tests.real_engines.sglang import kernels, pool_reader  # noqa: F401


def _unpinned(make):
    return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)


def _spoiling(get, file):
    def spoil(storage, transfers, extra_info=None):
        loaded = get(storage, transfers, extra_info)
        for transfer in transfers:
            if file.exists() and transfer.name == file.read_text():
                host = storage._pools[transfer.name][0].host
                for index in transfer.host_indices[:: host.page_size].tolist():
                    host.set_from_flat_data_page(index, host.get_dummy_flat_data_page())
        return loaded

    return spoil


def serve(arguments, spoil_file):
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    # LoRA's layers and the recurrent ones pin their small tables, whatever the device.
    torch.tensor, torch.zeros, torch.empty = map(
        _unpinned, (torch.tensor, torch.zeros, torch.empty)
    )
    torch.Tensor.pin_memory = lambda tensor: tensor
    KvtierStorage.batch_get_v2 = _spoiling(KvtierStorage.batch_get_v2, spoil_file)
    if "--load-format" in arguments:
        pool_reader.install()
    on_cpu.serve(arguments)
