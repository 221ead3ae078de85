"""`make gpu-check` goes on past planted failures, and reports each of them."""

import importlib
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from tests.support.daemon import wait_until
from tests.support.workers import ROOT

PLANTED = """
import ctypes, os, sys, types
import pytest

@pytest.fixture
def fails_late():
    yield
    raise OSError("planted in a teardown")

def test_passes(): pass
def test_fails(): assert 1 + 1 == 3
def test_fails_late(fails_late): pass
def test_skips(): pytest.skip("planted")

@pytest.mark.parametrize("case", [0, 1])
def test_crashes(case): ctypes.string_at(0)

def test_exits(): os._exit(0)
def test_hangs_with_the_gil(): ctypes.PyDLL(None).sleep(600)

def test_breaks_cuda():
    def synchronize():
        raise RuntimeError("an illegal memory access")
    cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)
    sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)

def test_comes_last(): assert "torch" not in sys.modules
"""
FIGURE = """
import sys
from pathlib import Path
from gpu_check.events import emit
emit(Path(sys.argv[1]), kind="figure", met={met}, cells=["a | b", "at least 1x", "2x", "pass", ""])
"""


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs stages, each given as the arguments of `Stage`, and reads the report."""
    monkeypatch.syspath_prepend(ROOT / "scripts")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "scripts"))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.chdir(tmp_path)
    check = importlib.import_module("gpu_check.check")

    def run(*stages, seconds=170):
        made = [check.Stage(*stage) for stage in stages]
        has_passed = check.check(made, tmp_path / "out", seconds, is_rehearsal=False)
        report = json.loads((tmp_path / "out/gpu-check.json").read_text())
        assert report["passed"] == has_passed
        return SimpleNamespace(
            has_passed=has_passed,
            stages={stage["name"]: stage for stage in report["stages"]},
            outcomes=[stage["outcome"] for stage in report["stages"]],
            text=(tmp_path / "out/gpu-check.md").read_text(),
        )

    return run


def script(name, code, seconds=100, *more):
    return name, seconds, [sys.executable, "-c", code, "{events}"], *more


def pytest_stage(*paths, test_seconds=10):
    options = "--continue-on-collection-errors", "-p", "gpu_check.plugin"
    return "tests", 100, [sys.executable, "-m", "pytest", *options, *paths], False, test_seconds


def test_every_test_gets_its_own_outcome(run, tmp_path):
    (tmp_path / "test_planted.py").write_text(PLANTED)
    (tmp_path / "test_typo.py").write_text("import no_such_module")
    report = run(pytest_stage("."))
    tests = {test["id"].rpartition("::")[2]: test for test in report.stages["tests"]["tests"]}
    assert {name: test["outcome"].split()[0] for name, test in tests.items()} == {
        "test_typo.py": "failed",
        "test_passes": "passed",
        "test_fails": "failed",
        "test_fails_late": "failed",
        "test_skips": "skipped",
        "test_crashes[0]": "crashed",
        "test_crashes[1]": "crashed",
        "test_exits": "crashed",
        "test_hangs_with_the_gil": "hung",
        "test_breaks_cuda": "failed",
        "test_comes_last": "passed",
    }
    assert report.outcomes == ["tests failed"] and not report.has_passed
    for cause in ("no_such_module", "planted in a teardown", "illegal memory", "in test_hangs"):
        assert cause in report.text


@pytest.mark.parametrize(
    ("body", "outcome"),
    [
        ("def test_it(): pass", "passed"),
        ("def test_it(): pytest.skip()", "no test ran"),
        ("ctypes.string_at(0)", "crashed (Segmentation fault)"),
    ],
)
def test_tests_pass_only_if_some_ran(run, tmp_path, body, outcome):
    (tmp_path / "test_one.py").write_text(f"import ctypes, pytest\n{body}")
    report = run(pytest_stage(".", test_seconds=60), script("next", FIGURE.format(met=True)))
    assert report.outcomes == [outcome, "passed"]
    assert report.has_passed == (outcome == "passed")


def test_a_stage_keeps_what_it_found_before_it_died_and_the_next_one_runs(run):
    cut_short = "open(sys.argv[1], 'a').write('{\"kind'); import ctypes; ctypes.string_at(0)"
    report = run(
        script("crashes", FIGURE.format(met=True) + cut_short),
        script("raises", "raise KeyError('planted')"),
        ("absent", 100, ["./no-such-program"]),
        script("misses", FIGURE.format(met=False)),
    )
    crashed = "crashed (Segmentation fault)"
    assert report.outcomes == [crashed, "exit status 1", "did not start", "missed a target"]
    assert report.text.count(r"| a \| b | at least 1x | 2x |") == 2 and "planted" in report.text


def test_a_hung_stage_leaves_its_stack_no_process_and_time_for_the_next(run, tmp_path):
    code = """
import subprocess, pathlib
daemon = subprocess.Popen(["sleep", "600"])
pathlib.Path("pid").write_text(str(daemon.pid))
daemon.wait()"""
    report = run(script("hangs", code, 2), script("next", "", 98), seconds=100)
    assert report.outcomes == ["out of time", "passed"] and "in wait" in report.text

    def is_gone():
        try:
            return psutil.Process(int((tmp_path / "pid").read_text())).status() == "zombie"
        except psutil.NoSuchProcess:
            return True

    wait_until(is_gone)


def test_with_no_gpu_it_fails_and_reports_why(tmp_path):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OUT": str(tmp_path)}
    command = [ROOT / "scripts/gpu-check.sh"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "no GPU" in done.stderr and "Traceback" not in done.stderr
    text = (tmp_path / "gpu-check.md").read_text()
    assert "no GPU" in text and "| conversation | not run |" in text
