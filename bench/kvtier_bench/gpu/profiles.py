"""Where the time of some work goes, on the GPU and in Python."""

import cProfile
import io
import pstats
from collections.abc import Callable
from pathlib import Path

import torch

_LINES = 14


def device_profile(work: Callable[[], object], trace: Path) -> str:
    """Kernels, copies and CUDA calls, whichever library made them. Perfetto opens `trace`."""
    with torch.profiler.profile() as profiler:
        work()
    profiler.export_chrome_trace(str(trace))
    events = sorted(
        profiler.key_averages(),
        key=lambda event: -max(event.self_device_time_total, event.self_cpu_time_total),
    )
    lines = [
        f"{event.count:7} {event.self_device_time_total / 1e3:10.3f} "
        f"{event.self_cpu_time_total / 1e3:10.3f}  {event.key:.80}"
        for event in events[:_LINES]
    ]
    return "\n".join(["  calls     GPU ms    host ms", *lines])


def python_profile(work: Callable[[], object]) -> str:
    profiler, text = cProfile.Profile(), io.StringIO()
    profiler.runcall(work)
    pstats.Stats(profiler, stream=text).strip_dirs().sort_stats("tottime").print_stats(_LINES)
    return text.getvalue().strip("\n")
