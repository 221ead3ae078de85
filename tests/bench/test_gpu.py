"""The GPU benchmark's code runs on the stand-in device, and notices wrong bytes."""

import contextlib
import gc
import json
import os
import subprocess
import sys
from unittest import mock

import pytest
from kvtier_bench import gpu, targets
from kvtier_bench.errors import BenchError
from kvtier_bench.gpu import conversation
from kvtier_bench.gpu.__main__ import main
from kvtier_bench.gpu.parts import Setup

from kvtier.engines.transformers.inputs.feed import TextFeed
from kvtier.memory import copy
from tests.device.rehearsal import SIZES, rehearsing
from tests.support.daemon import BIN


@pytest.fixture(autouse=True)
def _on_the_stand_in():
    gc.collect()  # An earlier test's traceback may hold an arena, which then stays pinned.
    with rehearsing():
        yield


def test_every_copy_target_gets_a_row(tmp_path):
    rows = gpu.run(SIZES, 1, tmp_path, lambda _: None, device="cpu")
    assert [row["target"] for row in rows] == [0.85, 0.85, 0.5, 2.0, 1.05, 1.05]
    assert all(row["measured"] > 0 for row in rows)
    assert len(targets.table(rows, "").rows) == 6


@pytest.mark.parametrize(("part", "figures", "profiles"), [("start", 3, 0), ("conversation", 3, 2)])
def test_a_part_writes_its_findings(part, figures, profiles, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", part, str(tmp_path / "events")])
    main(SIZES, 1, "cpu")
    events = map(json.loads, (tmp_path / "events").read_text().splitlines())
    kinds = [event["kind"] for event in events]
    assert (kinds.count("figure"), kinds.count("profile")) == (figures, profiles)


@pytest.mark.parametrize("part", [*gpu.COPY_PARTS.values(), conversation.run])
def test_a_restore_that_copies_nothing_is_not_timed(part, tmp_path):
    # New tensors could otherwise be given the memory that the last turn's KV was in.
    with (
        mock.patch.object(copy, "scatter"),
        mock.patch.object(conversation.torch, "empty", conversation.torch.zeros),
        pytest.raises(BenchError, match=r"wrong bytes|is not that of the turn before"),
    ):
        list(part(Setup(SIZES, 1, tmp_path, "cpu")))


def test_logits_from_exact_kv_that_is_wrongly_used_miss_their_target(tmp_path):
    def logits_row():
        findings = conversation.run(Setup(SIZES, 1, tmp_path, "cpu"))
        with contextlib.closing(findings):
            return next(found for found in findings if isinstance(found, targets.Row))

    def with_other_tokens(feed, inputs, start, end, real=TextFeed.forward):
        if start:
            feed._input_ids = feed._input_ids.flip(1)
        return real(feed, inputs, start, end)

    assert logits_row().is_met
    with mock.patch.object(TextFeed, "forward", with_other_tokens):
        assert not logits_row().is_met


def test_with_no_gpu_it_fails_and_says_so():
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [BIN / "kvtier-bench", "gpu"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "no GPU" in done.stderr and "Traceback" not in done.stderr
