"""The GPU benchmark's code runs, and notices wrong bytes. Its figures mean nothing here."""

import os
import subprocess
from unittest import mock

import numpy as np
import pytest
from kvtier_bench import targets
from kvtier_bench.errors import BenchError
from kvtier_bench.geometries import TINY

from kvtier.memory import copy
from kvtier.memory.views import tensors
from tests.device.rigs import IS_REAL, daemon_command
from tests.support.daemon import BIN
from tests.support.workers import ROOT

pytestmark = pytest.mark.skipif(IS_REAL, reason="on a GPU, the benchmark itself is run")


@pytest.fixture
def run(rig, monkeypatch, tmp_path):
    """Runs it with torch's CPU tensors standing for those of the late device."""
    from kvtier_bench import gpu

    def read(tensor):
        return tensor.data_ptr(), ("cupy", tensor.shape, tensor.stride(), np.dtype("uint8"), 0)

    def spawn(command, real=subprocess.Popen, **options):
        return real(daemon_command(rig) if command[-1] == "serve" else command, **options)

    monkeypatch.setattr(tensors, "_reader", lambda kind: read if kind is gpu.torch.Tensor else None)
    monkeypatch.setattr(subprocess, "Popen", spawn)
    sizes = gpu.Sizes(TINY, tokens=2048, matrix_side=16, products_per_step=1, steps=3)
    return lambda: gpu.run(sizes, 1, tmp_path, lambda _: None, device="cpu")


def test_every_target_gets_a_row(run):
    rows = run()
    assert [row["target"] for row in rows] == [0.85, 0.85, 1.05, 0.5]
    assert all(row["measured"] > 0 for row in rows)
    assert len(targets.table(rows, "").rows) == 4


def test_a_restore_that_copies_nothing_is_not_timed(run):
    with mock.patch.object(copy, "scatter"), pytest.raises(BenchError, match="wrong bytes"):
        run()


@pytest.mark.parametrize(
    "command",
    [[BIN / "kvtier-bench", "gpu"], [ROOT / "scripts/gpu-check.sh"]],
    ids=["bench", "all"],
)
def test_with_no_gpu_it_fails_and_says_so(command):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "no GPU" in done.stderr and "Traceback" not in done.stderr
