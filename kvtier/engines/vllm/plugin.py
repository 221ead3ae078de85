"""The entry point that vLLM calls in each of its processes, whether it uses kvtier or not."""

import functools
from typing import Any

from kvtier.engines.vllm.settings import CONNECTOR_NAME, extra_config_in


def register() -> None:
    """Lets `kv_connector` name the connector without its module, and vLLM share a GPU with it."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    KVConnectorFactory.register_connector(CONNECTOR_NAME, "kvtier.engines.vllm", CONNECTOR_NAME)
    init_device = WorkerWrapperBase.init_device

    # vLLM checks the GPU's free memory here, long before it makes a connector.
    @functools.wraps(init_device)
    def wrapper(worker: Any) -> None:
        transfer = worker.vllm_config.kv_transfer_config
        if transfer is None or (extra := extra_config_in(vars(transfer))) is None:
            init_device(worker)
            return
        from kvtier.engines.vllm.worker.gpu_share import sharing_the_gpu

        with sharing_the_gpu(extra):
            init_device(worker)

    WorkerWrapperBase.init_device = wrapper
