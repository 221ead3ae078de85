"""What a scripted worker computes with: a model, a draft model, and adapters as vLLM keeps them."""

import zlib
from pathlib import Path
from types import SimpleNamespace

import torch


class Model(torch.nn.Module):
    def __init__(self, shard):
        super().__init__()
        self.shard = shard
        self.weight = torch.nn.Parameter(torch.zeros(1, dtype=torch.int64), requires_grad=False)
        self.register_buffer("_k_scale", torch.tensor(1.0))
        self._v_scale_float = 1.0
        self.register_buffer("scratch", torch.rand(4), persistent=False)
        self.load("first")

    def load(self, weights):
        self._name = weights
        self.weight.data.fill_(zlib.crc32(f"{weights} {self.shard}".encode()))

    def state(self):
        scales = self._k_scale.item(), self._v_scale_float
        return self._name if scales == (1, 1) else f"{self._name} {scales}"


def adapter(folder, number, weights=None, *, load_inplace=False):
    """A `LoRARequest`. With `weights`, this writes its files."""
    if weights is not None:
        folder.mkdir(exist_ok=True)
        (folder / "adapter_model.safetensors").write_text(weights)
    return SimpleNamespace(
        lora_int_id=number,
        lora_path=str(folder),
        load_inplace=load_inplace,
        is_3d_lora_weight=False,
    )


class LoraManager:
    """It has room for two, and evicts the one that was used longest ago."""

    def __init__(self):
        self.loaded, self.reads = {}, 0
        self._adapter_manager = SimpleNamespace(
            add_adapter=lambda one: self.loaded.setdefault(one.id, one)
        )

    def list_adapters(self):
        return set(self.loaded)

    def _load_adapter(self, request):
        content = Path(request.lora_path, "adapter_model.safetensors").read_bytes()
        self.reads += 1
        layer = SimpleNamespace(lora_a=torch.tensor(list(content)), scaling=1)
        return SimpleNamespace(
            id=request.lora_int_id,
            content=content,
            loras={"k_proj": layer},
            modules_to_save={},
            is_3d_lora_weight=False,
        )

    def add_adapter(self, request):
        number = request.lora_int_id
        if number not in self.loaded or request.load_inplace:
            one = self._load_adapter(request)
            self.loaded.pop(number, None)
            if len(self.loaded) == 2:
                del self.loaded[next(iter(self.loaded))]
            self._adapter_manager.add_adapter(one)
        self.loaded[number] = self.loaded.pop(number)
        return self.loaded[number].content
