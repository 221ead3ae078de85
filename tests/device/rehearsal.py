"""Runs the GPU benchmark on the stand-in device, at small sizes. Its figures mean nothing.

python -m tests.device.rehearsal PART EVENTS_FILE
"""

import contextlib
import subprocess
from unittest import mock

import numpy as np
import torch
from kvtier_bench.geometries import TINY
from kvtier_bench.gpu import Sizes
from kvtier_bench.gpu.__main__ import main

from kvtier.memory.views import tensors
from tests.device.rigs import LateRig, daemon_command
from tests.memory import late_device

SIZES = Sizes(
    TINY,
    tokens=2048,
    matrix_side=16,
    products_per_step=1,
    steps=3,
    first_tokens=2048,
    large_arena_bytes=16 * 2**20,
    context_tokens=512,
    new_tokens=8,
    model={
        "vocab_size": 512,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    },
)


def _read_as_on_device(tensor):
    array = tensor.detach().numpy()
    return tensor.data_ptr(), ("cupy", array.shape, array.strides, np.dtype(array.dtype), 0)


@contextlib.contextmanager
def rehearsing():
    """Torch's CPU tensors stand for those of the device, and daemons get the stand-in too."""
    with late_device.installed() as platform:
        real_reader, real_spawn = tensors._reader, subprocess.Popen

        def reader(kind):
            return _read_as_on_device if kind is torch.Tensor else real_reader(kind)

        class Spawn(real_spawn):
            def __init__(self, command, **options):
                is_daemon = command[-1] == "serve"
                super().__init__(
                    daemon_command(LateRig(platform)) if is_daemon else command, **options
                )

        with (
            mock.patch.object(tensors, "_reader", reader),
            mock.patch.object(subprocess, "Popen", Spawn),
        ):
            yield


if __name__ == "__main__":
    with rehearsing():
        main(SIZES, 1, "cpu")
