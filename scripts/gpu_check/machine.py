"""Describes the machine, and fails if it has no GPU: python -m gpu_check.machine EVENTS_FILE"""

import ctypes
import os
import platform
import re
import resource
import subprocess
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from gpu_check.events import emit

_GPU_FIELDS = "name,driver_version,memory.total,memory.used,pci.bus_id,pcie.link.gen.max"


def _output(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=15)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return (done.stdout or done.stderr).strip()


def host_facts() -> Iterator[tuple[str, object]]:
    model = re.search(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    yield "processor", model[1] if model else platform.machine()
    yield "cores", len(os.sched_getaffinity(0))
    yield "memory", f"{os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') / 2**30:.0f} GiB"
    yield "NUMA nodes", len(list(Path("/sys/devices/system/node").glob("node[0-9]*")))
    yield "shared huge pages", _output("cat", "/sys/kernel/mm/transparent_hugepage/shmem_enabled")
    yield "memlock limit in bytes", resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    yield "kernel", platform.release()
    yield "Python", platform.python_version()
    yield "commit", _output("git", "describe", "--always", "--dirty")
    yield _GPU_FIELDS, _output("nvidia-smi", f"--query-gpu={_GPU_FIELDS}", "--format=csv,noheader")


def gpu_facts() -> Iterator[tuple[str, object]]:
    ctypes.CDLL("libcuda.so.1")
    torch, cupy = import_module("torch"), import_module("cupy")
    yield "torch", torch.__version__
    yield "CuPy", cupy.__version__
    yield "GPUs", cupy.cuda.runtime.getDeviceCount()
    if not torch.cuda.is_available():
        raise RuntimeError(f"torch {torch.__version__} can't use CUDA")
    yield "GPU", torch.cuda.get_device_name(0)


def main(events: Path, *, needs_gpu: bool) -> None:
    for what, value in host_facts():
        emit(events, kind="fact", what=what, value=str(value))
    try:
        for what, value in gpu_facts() if needs_gpu else ():
            emit(events, kind="fact", what=what, value=str(value))
    except (ImportError, OSError, RuntimeError) as error:
        sys.exit(
            f"{sys.executable} finds no GPU: {error}. The check needs an NVIDIA GPU, and a "
            "GPU_PYTHON with torch and CuPy for CUDA"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), needs_gpu=os.environ["TEST_DEVICE"] == "cuda")
