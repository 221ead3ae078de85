"""Names the LoRA adapters that a worker loads, and notices when it loads others in their place."""

import functools
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from kvtier.engines.vllm.identity import digest
from kvtier.engines.vllm.log import warn_rarely
from kvtier.engines.vllm.messages import AdapterName, WorkerMetadata
from kvtier.engines.weights import digest_tensors

# A file that is younger may be written again without a change of its times.
_SETTLED_SECONDS = 2.0


class AdapterTracker:
    """vLLM loads an adapter whenever a pass needs one that it lacks, from the files of the time."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._loaded: dict[int, str] = {}
        self._last: dict[int, str] = {}
        """For each id, the name that the scheduler may be using."""
        self._read: dict[int, tuple[object, str]] = {}
        self._changed: set[int] = set()
        self._evicted: set[int] = set()
        store = manager._adapter_manager
        store.add_adapter = functools.partial(self._add, store.add_adapter)

    def _add(self, add: Any, adapter: Any) -> Any:
        present = self._manager.list_adapters()
        if adapter.id not in present:
            # Before vLLM merges and scales its tensors, so that `name` gets the same from files.
            self._loaded[adapter.id] = self._note(adapter.id, _digest_or_random(adapter))
            for number in self._loaded.keys() - present - {adapter.id}:
                del self._loaded[number]
                self._evicted.add(number)
        return add(adapter)

    def _note(self, number: int, name: str) -> str:
        if self._last.get(number, name) != name:
            self._changed.add(number)
        self._last[number] = name
        return name

    def name(self, request: Any) -> AdapterName | None:
        """What a pass would use for this `LoRARequest` now. It unloads no other adapter."""
        number = request.lora_int_id
        try:
            if number in self._manager.list_adapters():
                # Its first pass would. Until then, its id would stand for two adapters at once.
                if request.load_inplace:
                    self._manager.add_adapter(request)
                return AdapterName(self._note(number, self._loaded[number]), is_loaded=True)
            stamp = _stamp(request)
            if stamp is None or self._read.get(number, (None, ""))[0] != stamp:
                self._read[number] = stamp, _digest(self._manager._load_adapter(request))
            return AdapterName(self._note(number, self._read[number][1]), is_loaded=False)
        except Exception as error:  # noqa: BLE001 - what becomes of the request is vLLM's affair
            warn_rarely("kvtier keeps no KV for the adapter %s: %r", request.lora_path, error)
            return None

    def report(self, worker_metadata: WorkerMetadata) -> None:
        worker_metadata.changed_adapters, self._changed = self._changed, set()
        worker_metadata.evicted_adapters, self._evicted = self._evicted, set()


def _stamp(request: Any) -> object:
    """Changes whenever the adapter's files do. None if that can't be told."""
    folder = Path(request.lora_path).expanduser()
    stats = {file: file.stat() for file in folder.iterdir()} if folder.is_dir() else {}
    if not stats or max(it.st_ctime for it in stats.values()) > time.time() - _SETTLED_SECONDS:
        return None
    files = {file: (it.st_ino, it.st_size, it.st_ctime_ns) for file, it in stats.items()}
    return files, request.is_3d_lora_weight


def _digest_or_random(adapter: Any) -> str:
    try:
        return _digest(adapter)
    except Exception:  # noqa: BLE001 - vLLM's pass must go on
        warn_rarely("kvtier failed to read an adapter, and shares no KV of it", with_trace=True)
        return secrets.token_hex(16)


def _digest(adapter: Any) -> str:
    scalings = {name: layer.scaling for name, layer in adapter.loras.items()}
    return digest(digest_tensors(_tensors(adapter)), scalings, adapter.is_3d_lora_weight)


def _tensors(adapter: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for layers in (adapter.loras, adapter.modules_to_save):
        for name, layer in layers.items():
            for field, value in vars(layer).items():
                for number, part in enumerate(value if isinstance(value, list) else [value]):
                    if isinstance(part, torch.Tensor):
                        yield f"{name}.{field}.{number}", part
