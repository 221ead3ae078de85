"""A brief soak across network namespaces, and that its judge tells right answers from wrong."""

import json
import subprocess

import pytest
from kvtier_bench.network.switch import is_isolated
from kvtier_bench.network.traffic import Talk
from kvtier_bench.soak.record import Violation

from tests.support.daemon import BIN


@pytest.mark.skipif(is_isolated(), reason="a whole soak follows")
def test_a_brief_soak_breaks_no_promise(tmp_path):
    faults = {"split-nodes-one-way", "cut-from-s3", "step-clock"}
    arguments = ["--duration", "8s", "--nodes", "2", "--only", ",".join(faults), "--json"]
    command = [BIN / "kvtier-bench", "fleet-soak", *arguments, "--folder", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["faults"].keys() == faults and report["network"]["dropped"] > 0
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("found", "at", "is_unchecked", "words"),
    [
        ((2, 5), 101.0, False, "an earlier history"),
        ((), 101.0, False, "an earlier history"),
        ((2, 9), 101.0, True, "nobody saved"),
        ((1, 5), 101.0, False, "after its delete"),
        ((1, 5), 200.0, True, "after its delete"),
    ],
)
def test_a_stale_lost_or_deleted_history_is_a_violation(found, at, is_unchecked, words):
    talk = Talk("talk", (2, 5, 6), {(2, 5, 6, 7)}, {(), (1, 5), (2, 5)}, 2, {1: 100.0})
    for right, is_stale in (((2, 5, 6), False), ((2, 5, 6, 7), False), ((1, 5), True)):
        talk.judge(right, 101.0, is_stale)
    with pytest.raises(Violation, match=words):
        talk.judge(found, at, is_unchecked)
