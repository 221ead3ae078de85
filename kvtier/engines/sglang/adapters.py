"""Puts a LoRA adapter's content into the page hashes, where SGLang puts an id.

That id is random for an adapter loaded by a call, and comes from name and path for one that is
loaded at start. So equal adapters would not share, and a rewritten one would hit on stale KV.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from kvtier.engines.names import digest_settings
from kvtier.engines.sglang.scheduler import Scheduler
from kvtier.engines.weights import digest_tensors

_UNRELATED = ("base_model_name_or_path", "inference_mode", "peft_version", "revision")


class AdapterKeys:
    """All of it runs on the scheduler's thread."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._manager = scheduler.tp_worker.model_runner.lora_manager
        self._digests: dict[str, str] = {}
        self._read_new()
        handlers = scheduler._request_dispatcher._mapping
        for kind, handler in handlers.items():
            if "LoRAAdapter" in kind.__name__:
                handlers[kind] = partial(self._load, handler)
        # It is where SGLang finishes each request's key, before any cache or event sees it.
        finish = scheduler._maybe_namespace_elastic_radix_cache
        scheduler._maybe_namespace_elastic_radix_cache = partial(self._rekey, finish)

    def _load(self, handler: Callable[[Any], Any], request: Any) -> Any:
        result = handler(request)
        self._read_new()
        return result

    def _rekey(self, finish: Callable[[Any], None], request: Any) -> None:
        if digest := self._digests.get(request.lora_id):
            request.extra_key = request.extra_key.replace(request.lora_id, digest)
        finish(request)

    def _read_new(self) -> None:
        self._digests = {
            key: self._digests.get(key) or _digest(adapter)
            for key, adapter in self._manager.loras.items()
        }


def _digest(adapter: Any) -> str:
    groups = [layer.weights for layer in adapter.layers]
    groups += [adapter.embedding_layers, adapter.added_tokens_embeddings]
    for tensors in groups:
        # They may map the adapter's file or a trainer's memory, and SGLang reads them again
        # whenever it moves the adapter to the device.
        tensors.update({name: one.clone() for name, one in tensors.items() if not one.is_pinned()})
    config = {k: v for k, v in adapter.config.hf_config.items() if k not in _UNRELATED}
    if isinstance(config.get("target_modules"), list):
        # PEFT writes them in the order of a set.
        config["target_modules"] = sorted(config["target_modules"])
    weights = digest_tensors(entry for tensors in groups for entry in tensors.items())
    return digest_settings(weights, config, adapter.config.added_tokens_config)
