"""What can be checked of the CUDA code where there is no GPU."""

import contextlib
import ctypes.util
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest

from kvtier import _native
from kvtier.memory.gpu import cuda
from kvtier.memory.gpu.device import BLOCK_THREADS, DeviceError

CONTEXT, OTHER_CONTEXT = 2**40 + 1, 2**40 + 2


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


class Driver:
    """libcuda's state for one thread, which begins in another device's context."""

    def __init__(self):
        self.context, self.capture_mode, self.called = OTHER_CONTEXT, 0, Counter()

    def cuCtxGetCurrent(self, context):
        context._obj.value = self.context

    def cuCtxSetCurrent(self, context):
        self.context = context.value

    def cuThreadExchangeStreamCaptureMode(self, mode):
        self.capture_mode, mode._obj.value = mode._obj.value, self.capture_mode

    def checked(self, real):
        """CuPy checks the number and the types of the arguments, and then finds no driver."""
        answers = {
            "ipcGetMemHandle": bytes(64),
            "get_current_stream": SimpleNamespace(ptr=7),
            "deviceGetAttribute": 8,
            "deviceGetPCIBusId": "0000:3B:00.0",
        }

        def call(*arguments):
            with contextlib.suppress(RuntimeError):
                real(*arguments)
            if real.__name__ == "setDevice":
                self.context = CONTEXT
                return None
            assert (self.context, self.capture_mode) == (CONTEXT, cuda._CAPTURE_MODE_RELAXED)
            self.called[real.__name__] += 1
            return answers.get(real.__name__, 7)

        return call


@pytest.fixture
def driver(monkeypatch):
    if ctypes.util.find_library("cuda"):
        pytest.skip("a real driver would follow these made-up addresses")
    driver = Driver()
    for name in ("driver", "runtime"):
        items = vars(getattr(cuda, name)).items()
        checked = {key: driver.checked(item) if callable(item) else item for key, item in items}
        monkeypatch.setattr(cuda, name, SimpleNamespace(**checked))
    monkeypatch.setattr(cuda, "get_current_stream", driver.checked(cuda.get_current_stream))
    monkeypatch.setattr(cuda, "compile_kernel", lambda architecture: b"")
    monkeypatch.setattr(cuda, "_libcuda", lambda: driver)
    return driver


def test_cupy_takes_every_call_that_we_make_and_all_that_is_made_is_freed(driver):
    def use(device):
        memory, stream = device.allocate(64), device.stream()
        pinned, registered = device.allocate_pinned(64), device.register(4096, 64)
        stream.copy(device.open(device.export(memory)).address, pinned.address, 64)
        stream.launch(registered.address, 1, True, 1)
        device.compute_stream("cupy").wait(event := stream.record())
        event.synchronize()
        assert device.pci_address == "0000:3b:00.0"

    use(cuda.CudaDevice(0, "GPU-0"))
    called = driver.called
    assert called["launchKernel"] == called["memcpyAsync"] == called["streamWaitEvent"] == 1
    for made, freed in [
        ("malloc", "free"),
        ("hostAlloc", "freeHost"),
        ("hostRegister", "hostUnregister"),
        ("ipcOpenMemHandle", "ipcCloseMemHandle"),
        ("streamCreateWithPriority", "streamDestroy"),
    ]:
        assert called[made] == called[freed] == 1
    assert (driver.context, driver.capture_mode) == (OTHER_CONTEXT, 0)


def test_a_refused_call_leaves_the_thread_as_it_was(driver):
    def refuse():
        raise RuntimeError("out of memory")

    with pytest.raises(DeviceError, match="refuse failed on GPU-0: out of memory"):
        cuda.CudaDevice(0, "GPU-0").call(refuse)
    assert (driver.context, driver.capture_mode) == (OTHER_CONTEXT, 0)


def test_an_event_is_used_again_only_once_it_is_garbage(driver):
    stream = cuda.CudaDevice(0, "GPU-0").stream()
    for _ in range(3):
        held = [stream.record(), stream.record()]
        held.clear()
    assert driver.called["eventCreateWithFlags"] == 2


def test_the_attribute_numbers_are_cudas():
    attribute = pytest.importorskip("cuda.bindings.runtime").cudaDeviceAttr
    assert attribute.cudaDevAttrComputeCapabilityMajor == cuda._COMPUTE_CAPABILITY_MAJOR
    assert attribute.cudaDevAttrComputeCapabilityMinor == cuda._COMPUTE_CAPABILITY_MINOR
    mode = pytest.importorskip("cuda.bindings.driver").CUstreamCaptureMode
    assert mode.CU_STREAM_CAPTURE_MODE_RELAXED == cuda._CAPTURE_MODE_RELAXED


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
