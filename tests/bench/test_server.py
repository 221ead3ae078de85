"""`kvtier-bench server` at a tiny size. Structure and arithmetic are checked, and speed never."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from kvtier_bench.server.meter import Meter

from tests.bench.test_commands import bench

# A thread that has ended, a child, and the main thread each work for so many seconds.
BUSY = """
import subprocess, sys, threading, time
def work(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass
is_child = len(sys.argv) > 1
if not is_child:
    child = subprocess.Popen([*sys.orig_argv, "child"], stdin=-1, stdout=-1, bufsize=0)
    child.stdout.readline()
print(flush=True)
input()
work(0.2 if is_child else 0.1)
if not is_child:
    (thread := threading.Thread(target=work, args=(0.4,))).start()
    thread.join()
    child.stdin.write(b"\\n")
    child.stdout.readline()
print(flush=True)
sys.stdin.read()
"""


def test_each_figure_is_judged_by_its_target(tmp_path):
    done = bench("server", "--smoke", "--json", "--folder", tmp_path)
    assert done.returncode == 0, done.stderr
    rows = json.loads(done.stdout)["rows"]
    assert [(row["name"], row["target"]) for row in rows] == [
        ("turn", 1.5e-3),
        ("full", 1.5e-3),
        ("ranks", 2),
        ("bare", 1.2),
        *[("chunks", 6e-6)] * 4,
        *[("media", 2)] * 2,
        ("latency", 4),
        ("memory", 50),
    ]
    assert all(row["met"] == (row["measured"] <= row["target"]) for row in rows)
    turn, full, ranks = rows[:3]
    assert turn["detail"]["evicted_chunks"] == 0 < full["detail"]["evicted_chunks"]
    one, many = ranks["detail"]["one"], ranks["detail"]["many"]
    assert turn["measured"] == turn["detail"]["cpu"]["seconds"]
    assert ranks["measured"] == many["cpu"]["seconds"] / one["cpu"]["seconds"]
    for figures in (turn["detail"], one, many):
        assert (figures["turns"], figures["saved_bytes_per_turn"]) == (4 * 3, 64 * 1024)
        total, loop, index = figures["cpu"].values()
        assert min(loop, index) > 0 and loop + index < total
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("fault", "part", "message"),
    [
        ("changed_arena", "turn", "a restore from host gave wrong bytes"),
        ("changed_arena", "ranks", "a rank loaded wrong bytes"),
        ("changed_arena", "media", "a restore from host gave wrong bytes"),
        ("lost_kv", "turn", "a restore loaded {}"),
        ("lost_kv", "ranks", "a request hit 0 tokens, not 256"),
    ],
)
def test_a_planted_fault_ends_the_run(tmp_path, fault, part, message):
    planted = {"PYTHONPATH": str(Path(__file__).with_name("planted")), "PLANTED": fault}
    done = bench("server", "--smoke", "--only", part, "--folder", tmp_path, **planted)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_the_meter_counts_every_thread_and_child():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", BUSY], **pipes) as process:
        meter = Meter(SimpleNamespace(pid=process.pid))
        process.stdout.readline()
        began = meter.when_idle()
        process.stdin.write(b"\n")
        process.stdout.readline()
        assert meter.when_idle().since(began) == pytest.approx((0.7, 0.1, 0.2), abs=0.04)
