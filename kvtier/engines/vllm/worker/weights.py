"""Names the weights that a worker has in memory, in whatever form its kernels keep them."""

import dataclasses
import inspect
import re
import secrets
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from vllm.distributed.parallel_state import get_dp_group
from vllm.model_executor.offloader import get_offloader

from kvtier import InvalidArgument
from kvtier.engines.vllm.drafts import has_draft_kv
from kvtier.engines.vllm.identity import digest
from kvtier.engines.vllm.log import warn_rarely
from kvtier.engines.weights import digest_tensors

# The KV scales that some backends read from Python, and all that a layer makes of max_model_len.
_SCALARS = (
    *("_q_scale_float", "_k_scale_float", "_v_scale_float"),
    *("use_long_rope", "attn_temperature_tuning", "max_position_embeddings"),
)
_WEIGHT_NAME = re.compile("weight|packed|prepared|scale|bias|zero_point|precision_config")
_MATRIX_NAME = re.compile("(?!.*(scale|bias|zero_point)).*(weight|packed|prepared)")
# Where MLA keeps kv_b_proj's weight on a CPU with AMX.
_IN_BACKEND = ("_w_uk_packed", "_w_uv_packed", "_w_scale")
_PROBE_ROWS = 256
# An int8 kernel quantises its input, and a fixed scale may round 1 to 0.
_INT8_PROBE = 1024

_Named = Iterator[tuple[str, torch.Tensor]]


class WeightsHasher:
    def __init__(self, vllm_config: Any) -> None:
        self._has_draft = has_draft_kv(vllm_config)
        self._parallel = vllm_config.parallel_config
        self._packed: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()
        self._ours: str | None = None
        self._whole: str | None = None

    def name(self, worker: Any, was_updated: bool) -> str | None:
        """One pass over the weights. None if they can't be read, as in the midst of an update."""
        ours = None
        try:
            if not getattr(worker, "_weight_update_active", False):
                draft = worker.get_draft_model() if self._has_draft else None
                ours = digest(self._digest(worker.get_model()), draft and self._digest(draft))
        except Exception:  # noqa: BLE001 - the engine serves without kvtier
            warn_rarely("kvtier failed to read the weights, and keeps no KV", with_trace=True)
        # Only experts are spread over the engines.
        if self._parallel.data_parallel_size == 1 or not self._parallel.is_moe_model:
            return ours
        return self._name_across_engines(ours, was_updated)

    def _name_across_engines(self, ours: str | None, was_updated: bool) -> str | None:
        """The engines can compare their parts only at start, when all of them are here at once."""
        if self._whole is None and not self._parallel.enable_elastic_ep:
            group = get_dp_group()
            parts = [None] * group.world_size
            torch.distributed.all_gather_object(parts, ours, group.cpu_group)
            self._whole = digest(parts) if all(parts) else secrets.token_hex(16)
        elif was_updated or ours != self._ours:
            self._whole = secrets.token_hex(16)
        self._ours = ours
        return ours and self._whole

    def _digest(self, model: Any) -> str:
        # LoRA wraps a layer, and leaves its KV as it is for requests without an adapter.
        layers = [(name.replace(".base_layer", ""), it) for name, it in model.named_modules()]
        scalars = [
            (name, field, value)
            for name, layer in layers
            for field in _SCALARS
            if isinstance(value := vars(layer).get(field), int | float)
        ]
        packed = [
            (name, self._digest_packed(layer, kernel))
            for name, layer in layers
            if (kernel := _kernel_of(layer)) is not None
        ]
        files = {
            inspect.getfile(type(layer))
            for _, layer in layers
            if type(layer).__module__.startswith("transformers_modules.")
        }
        remote_code = {Path(file).read_text() for file in files}
        tensors = (named for name, layer in layers for named in _tensors_of(name, layer))
        offloaded = _offloaded()
        tensors = ((name, offloaded.get(id(tensor), tensor)) for name, tensor in tensors)
        return digest(digest_tensors(_once_each(tensors)), scalars, packed, remote_code)

    def _digest_packed(self, layer: Any, kernel: object) -> str:
        """A kernel's copy never changes: new weights get a new kernel."""
        if kernel not in self._packed:
            self._packed[kernel] = digest_tensors(_unpacked(layer))
        return self._packed[kernel]


def _tensors_of(name: str, layer: Any) -> _Named:
    found = dict(layer._parameters)
    # The others are scratch space, or tables that follow from the config.
    found |= {
        field: buffer
        for field, buffer in layer._buffers.items()
        if field not in layer._non_persistent_buffers_set and not field.endswith("_buffer")
    }
    # Some kernels take their weights out of the parameters.
    method, has_moved = getattr(layer, "quant_method", None), _has_moved_weights(layer)
    if (method is not None or has_moved) and not _is_wrapper(layer):
        for prefix, owner in (("", layer), ("quant_method.", method)):
            fields = getattr(owner, "__dict__", {})
            found |= {prefix + at: it for at, it in fields.items() if _WEIGHT_NAME.search(at)}
    if (backend := getattr(layer, "impl", None)) is not None:
        found |= {f"impl.{field}": getattr(backend, field, None) for field in _IN_BACKEND}
    if has_moved and not any(
        tensor.numel()
        for field, value in found.items()
        if _MATRIX_NAME.match(field)
        for _, tensor in _tensors_in(field, value)
    ):
        raise InvalidArgument(f"a kernel keeps the weights of {name} where they can't be read")
    for field, value in found.items():
        yield from _tensors_in(f"{name}.{field}", value)


def _has_moved_weights(layer: Any) -> bool:
    """Whether it has given up a weight that neither `_unpacked` nor `_IN_BACKEND` accounts for."""
    if _kernel_of(layer) is not None or vars(layer).get("_cpu_skip_gemm_dispatch"):
        return False
    # A norm may have no weight to begin with.
    fields = ("w13_weight", "weight") if hasattr(layer, "quant_method") else ("w13_weight",)
    weights = [layer._parameters[field] for field in fields if field in layer._parameters]
    return any(weight is None or weight.shape == (0,) for weight in weights)


def _offloaded() -> dict[int, torch.Tensor]:
    """By the id of a parameter that vLLM prefetches, and that holds other layers' data between."""
    return {
        id(one._param): one._cpu_storage
        for layer in getattr(get_offloader(), "module_offloaders", ())
        for one in layer._param_offloaders.values()
    }


def _is_wrapper(layer: Any) -> bool:
    return "base_layer" in layer._modules


def _tensors_in(name: str, value: Any) -> _Named:
    if isinstance(partitions := getattr(value, "partitions", None), dict):
        for number, partition in partitions.items():
            yield f"{name}.{number}", partition
    elif isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, tuple | list):
        for number, part in enumerate(value):
            yield from _tensors_in(f"{name}.{number}", part)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from _tensors_in(f"{name}.{field.name}", getattr(value, field.name, None))


def _once_each(tensors: _Named) -> _Named:
    """A tied weight is read once. Its other names only say what they are tied to."""
    first_names: dict[int, str] = {}
    for name, tensor in tensors:
        first = first_names.setdefault(id(tensor), name)
        yield (name, tensor) if first == name else (f"{name}={first}", torch.empty(0))


def _kernel_of(layer: Any) -> object:
    """On a CPU, vLLM hands a linear layer's weight to a kernel, and keeps none or an empty one."""
    fields = vars(layer)
    if "cpu_linear" in fields:
        is_packed = not (layer.weight.numel() or fields.get("_cpu_skip_gemm_dispatch"))
        return layer.cpu_linear if is_packed else None
    return getattr(getattr(fields.get("scheme"), "kernel", None), "dnnl_handler", None)


def _unpacked(layer: Any) -> _Named:
    """A product with the identity matrix gives the weight back: exactly, or in int8 as scaled."""
    width = getattr(layer, "input_size_per_partition", layer.input_size)
    is_int8 = "cpu_linear" not in vars(layer)
    dtype = layer.params_dtype if is_int8 else layer.weight.dtype
    for first in range(0, width, _PROBE_ROWS):
        rows = torch.zeros(min(_PROBE_ROWS, width - first), width, dtype=dtype)
        rows.diagonal(first).fill_(_INT8_PROBE if is_int8 else 1)
        if is_int8:
            yield str(first), layer.scheme.apply_weights(layer, rows, None)
        else:
            yield str(first), layer.cpu_linear(rows, layer.weight, None)
