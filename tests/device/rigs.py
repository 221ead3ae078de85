"""What a scenario needs of a device, so that it runs on the late device and on a real GPU alike.

TEST_DEVICE=cuda picks the real one.
"""

import contextlib
import os
import sys

import numpy as np

from kvtier.cli import serve
from kvtier.memory.gpu import devices
from tests.memory import late_device
from tests.support.workers import ROOT

IS_REAL = os.environ.get("TEST_DEVICE") == "cuda"
_SLOW_CYCLES = 100_000_000


class LateRig:
    def __init__(self, platform):
        self.platform = platform

    def tensor(self, values, device=0):
        tensor = self.platform.device(device).empty(values.shape, values.dtype)
        tensor[...] = values
        return tensor

    def assign_slowly(self, target, source):
        """Queue `target[...] = source` as a model's kernel that is slow to run."""
        stream = self.platform.device(target.gpu).compute_stream()
        stream.enqueue(lambda: np.copyto(target, source))

    def read(self, tensor):
        """Its values, once the model's kernels have run. Waits for no other stream."""
        self.platform.device(tensor.gpu).compute_stream().synchronize()
        return np.array(tensor)

    def undisturbed(self):
        """Within this, no other thread's wait makes the device run."""
        return self.platform.lock

    def used_bytes(self):
        with self.platform.ranges_lock:
            return sum(known.size_bytes for known in list(self.platform.ranges))

    def daemon_command(self, uuids):
        code = f"from {__name__} import serve_late; serve_late({uuids!r})"
        return ["env", f"PYTHONPATH={ROOT}", sys.executable, "-c", code, "serve"]


class CudaRig:
    def __init__(self):
        import torch

        self.torch = torch

    def tensor(self, values, device=0):
        return self.torch.from_numpy(values).to(f"cuda:{device}")

    def assign_slowly(self, target, source):
        with self.torch.cuda.device(target.device):
            self.torch.cuda._sleep(_SLOW_CYCLES)
            target.copy_(source)

    def read(self, tensor):
        return tensor.cpu().numpy()

    def undisturbed(self):
        return contextlib.nullcontext()

    def used_bytes(self):
        free_bytes, total_bytes = self.torch.cuda.mem_get_info(0)
        return total_bytes - free_bytes

    def daemon_command(self, uuids):
        visible = f"CUDA_VISIBLE_DEVICES={','.join(uuids)}"
        return ["env", visible, sys.executable, "-m", "kvtier", "serve"]


class HostRig:
    """Tensors in host memory."""

    def tensor(self, values, device=0):
        return values.copy()

    def assign_slowly(self, target, source):
        target[...] = source

    def read(self, tensor):
        return tensor.copy()

    def undisturbed(self):
        return contextlib.nullcontext()


@contextlib.contextmanager
def open_rig():
    if IS_REAL:
        yield CudaRig()
    else:
        with late_device.installed() as platform:
            yield LateRig(platform)


def daemon_command(rig):
    """The daemon lists the worker's first two devices the other way round."""
    return rig.daemon_command(devices.device_uuids()[:2][::-1])


def serve_late(uuids):
    with late_device.installed(uuids):
        serve.main()
