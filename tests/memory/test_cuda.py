"""What can be checked of the CUDA code where there is no GPU."""

import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest

from kvtier import _native
from kvtier.memory.gpu import cuda
from kvtier.memory.gpu.device import BLOCK_THREADS, DeviceError


@pytest.mark.parametrize("architecture", [80, 90])
def test_the_kernel_compiles(architecture):
    image = cuda.compile_kernel(architecture)
    assert image.startswith(b"\x7fELF") and b"copy_pieces" in image


def test_a_device_newer_than_nvrtc_gets_ptx_with_wide_loads_and_no_spills():
    ptx = cuda.compile_kernel(9990).decode()
    assert ".entry copy_pieces" in ptx and f".maxntid {BLOCK_THREADS}" in ptx
    assert ".v2." in ptx and ".local" not in ptx


def test_a_compiler_error_is_reported(monkeypatch):
    monkeypatch.setattr(_native, "KERNEL_SOURCE", "nonsense")
    with pytest.raises(DeviceError, match=r"kernel\.cu"):
        cuda.compile_kernel(90)


class CheckedModule:
    """One of CuPy's modules. A call is checked against the real signature, and is not made."""

    def __init__(self, module, called):
        self._module, self._called = module, called

    def __getattr__(self, name):
        real = getattr(self._module, name)
        return checked(real, self._called) if callable(real) else real


def checked(real, called):
    # Cython puts the signature in the docstring.
    listed = real.__doc__.partition("(")[2].partition(")")[0]
    parameters = listed.split(",") if listed else []
    required = sum("=" not in parameter for parameter in parameters)
    answers = {
        "ipcGetMemHandle": bytes(64),
        "get_current_stream": SimpleNamespace(ptr=7),
        "deviceGetAttribute": 8,
    }

    def call(*arguments):
        assert required <= len(arguments) <= len(parameters), real.__doc__
        called[real.__name__] += 1
        return answers.get(real.__name__, 7)

    return call


def test_cupy_takes_every_call_that_we_make_and_all_that_is_made_is_freed(monkeypatch):
    called = Counter()
    for name in ("driver", "runtime"):
        monkeypatch.setattr(cuda, name, CheckedModule(getattr(cuda, name), called))
    monkeypatch.setattr(cuda, "get_current_stream", checked(cuda.get_current_stream, called))
    monkeypatch.setattr(cuda, "compile_kernel", lambda architecture: b"")

    def use(device):
        memory, stream = device.allocate(64), device.stream()
        pinned, registered = device.allocate_pinned(64), device.register(4096, 64)
        stream.copy(device.open(device.export(memory)).address, pinned.address, 64)
        stream.launch(registered.address, 1, True, 1)
        device.compute_stream("cupy").wait(event := stream.record())
        event.synchronize()

    use(cuda.CudaDevice(0, "GPU-0"))
    assert called["launchKernel"] == called["memcpyAsync"] == called["streamWaitEvent"] == 1
    assert called["free"] == called["malloc"] + 1  # One makes the context.
    for made, freed in [
        ("hostAlloc", "freeHost"),
        ("hostRegister", "hostUnregister"),
        ("ipcOpenMemHandle", "ipcCloseMemHandle"),
        ("streamCreateWithPriority", "streamDestroy"),
        ("eventCreateWithFlags", "eventDestroy"),
    ]:
        assert called[made] == called[freed] == 1


def test_the_attribute_numbers_are_cudas():
    attribute = pytest.importorskip("cuda.bindings.runtime").cudaDeviceAttr
    assert attribute.cudaDevAttrComputeCapabilityMajor == cuda._COMPUTE_CAPABILITY_MAJOR
    assert attribute.cudaDevAttrComputeCapabilityMinor == cuda._COMPUTE_CAPABILITY_MINOR


def test_nothing_loads_cupy_until_asked_and_a_missing_gpu_has_a_reason():
    script = """
import os, sys
import kvtier.memory.layerwise
from kvtier.memory.gpu import devices
assert not {"cupy", "torch"} & set(sys.modules)
os.environ["CUDA_VISIBLE_DEVICES"] = ""
sys.modules["cupy"] = None
for _ in range(2):
    try:
        devices.device_uuids()
    except devices.DeviceError as error:
        print(error)
    del sys.modules["cupy"]
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "needs CuPy" in done.stdout and "finds no GPU" in done.stdout
