"""The targets for a GPU, through the public API and a real daemon. Every restore is checked.

A part is a generator of findings. `kvtier-bench gpu` runs those that time copies, and
`make gpu-check` runs every part in a process of its own, through `__main__`.
"""

from pathlib import Path
from typing import Any

import torch

from kvtier_bench.errors import require
from kvtier_bench.gpu import copies, overlap
from kvtier_bench.gpu.parts import Setup, Sizes, row_json
from kvtier_bench.report import Progress
from kvtier_bench.targets import Row

__all__ = ["COPY_PARTS", "Sizes", "describe_gpu", "run"]

COPY_PARTS = {"host-tier": copies.host_tier, "gpu-tier": copies.gpu_tier, "overlap": overlap.run}


def run(
    sizes: Sizes, repeats: int, folder: Path, progress: Progress, device: str = "cuda:0"
) -> list[dict[str, Any]]:
    """Rows in the form of `targets.measure`."""
    rows = []
    for name, part in COPY_PARTS.items():
        progress(f"measuring: {name}")
        findings = part(Setup(sizes, repeats, folder, device))
        rows += [row_json(name, found) for found in findings if isinstance(found, Row)]
    return rows


def describe_gpu() -> str:
    require(torch.cuda.is_available(), f"torch {torch.__version__} finds no GPU")
    return torch.cuda.get_device_name(0)
