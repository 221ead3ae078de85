"""Runs a transformers model of any size in little memory, to see the shapes of its cache."""

import inspect
import sys
from functools import partial
from unittest import mock

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

# A recurrent layer pads its input to a whole chunk of its scan, which is most of the time here.
_SCAN_TOKENS = 2


class _NoProducts(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is functional.linear:
            return args[0].new_zeros(*args[0].shape[:-1], args[1].shape[0])
        if function.__name__ in ("matmul", "bmm") and not any(args[1].stride()):
            return args[0].new_zeros(*args[0].shape[:-1], args[1].shape[-1])
        return function(*args, **kwargs or {})


def hollow(config):
    """Each tensor of its weights is one zero, seen through strides of 0."""
    for name in ("chunk_size", "mamba_chunk_size"):
        if hasattr(config, name):
            setattr(config, name, _SCAN_TOKENS)
    with torch.device("meta"), no_init_weights():
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="eager"
        )
        model.tie_weights()
    model.parameter_count = model.num_parameters()
    for module in model.modules():
        for held in (module._parameters, module._buffers):
            for name, tensor in held.items():
                if tensor is not None and tensor.is_meta:
                    held[name] = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
    return model.eval()


def cache_of(model, tokens):
    module = vars(sys.modules[type(model).__module__])
    scans = {
        name: partial(scan, chunk_size=_SCAN_TOKENS)
        for name, scan in module.items()
        if inspect.isfunction(scan) and "chunk_size" in inspect.signature(scan).parameters
        if "delta" in name
    }
    with _NoProducts(), torch.no_grad(), mock.patch.dict(module, scans):
        output = model(input_ids=torch.ones(1, tokens, dtype=torch.long), use_cache=True)
    names = ("cache", "past_key_values", "cache_params", "state")
    return next((output[name] for name in names if name in output), None)
