"""Takes the gpu tier out of vLLM's share of a GPU, where vLLM would otherwise refuse to start."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from vllm.v1.worker import gpu_worker

from kvtier import Client, Error
from kvtier.client.connectors.startup import gpu_tier_bytes
from kvtier.core.units import format_size
from kvtier.engines.vllm.log import log
from kvtier.engines.vllm.settings import ConnectorSettings, read_settings

# The daemon's CUDA context, which it needs beside its pool.
_CONTEXT_BYTES = 2**30


@contextlib.contextmanager
def sharing_the_gpu(extra_config: Mapping[str, Any]) -> Iterator[None]:
    request = gpu_worker.request_memory
    gpu_worker.request_memory = functools.partial(_request, request, read_settings(extra_config))
    try:
        yield
    finally:
        gpu_worker.request_memory = request


def _request(
    request: Callable[..., int],
    settings: ConnectorSettings,
    snapshot: Any,
    cache_config: Any,
    *more: Any,
) -> int:
    try:
        return request(snapshot, cache_config, *more)
    except ValueError:
        tier_bytes = 0
        with (
            contextlib.suppress(Error),
            Client(settings.address, timeout=settings.timeout) as client,
        ):
            tier_bytes = gpu_tier_bytes(client)
        # Later releases leave the setting empty, and choose its default by other settings.
        share = cache_config.gpu_memory_utilization or cache_config.resolved_gpu_memory_utilization
        share -= (tier_bytes + _CONTEXT_BYTES) / snapshot.total_memory
        if not tier_bytes or share <= 0:
            raise
    log.info(
        "kvtier's gpu tier takes %s of this GPU, so gpu_memory_utilization is %.3f",
        format_size(tier_bytes),
        share,
    )
    cache_config.gpu_memory_utilization = share
    return request(snapshot, cache_config, *more)
