"""The commands at a tiny size. Structure and arithmetic are checked, and speed never."""

import json
import os
import statistics
import subprocess
from itertools import groupby

import psutil
import pytest
from kvtier_bench.cli import app
from rich.text import Text
from typer.testing import CliRunner

from tests.support.daemon import BIN

SMALL = ["--geometries", "tiny", "--tokens", "600", "--limit-size", "4MiB"]


def bench(*arguments, **env):
    command = [BIN / "kvtier-bench", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | env)


def test_swap_reports_every_path_beside_its_limit(disk_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("out") / "new"
    done = bench("swap", *SMALL, "--repeats", 3, "--folder", disk_folder, "--out", out, "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report == json.loads((out / "swap.json").read_text())
    assert (out / "swap.png").read_bytes().startswith(b"\x89PNG")
    assert "round 3 of 3" in done.stderr
    assert list(disk_folder.iterdir()) == []
    assert [(row["path"], row["state"], row["limit"]) for row in report["rows"]] == [
        ("restore from host", "idle", "memcpy"),
        ("restore from host", "during write-behind", "memcpy"),
        ("save to host", "idle", "memcpy"),
        ("save to host", "during write-behind", "memcpy"),
        ("restore from disk", "idle", "O_DIRECT read"),
        ("restore from disk", "during write-behind", "O_DIRECT read"),
        ("write-behind to disk", "idle", "O_DIRECT write"),
        ("write-behind to disk", "idle", "O_DIRECT write + sync"),
    ]
    for row in report["rows"]:
        seconds, limits = row["seconds"], row["baseline_seconds"]
        assert row["size_bytes"] == 600 * 256
        assert row["samples"] == len(seconds) == len(limits) == 3
        assert [row["p50_seconds"], row["p99_seconds"]] == sorted(seconds)[1:]
        assert row["gb_per_second"] == pytest.approx(600 * 256e-9 / sorted(seconds)[1])
        assert row["limit_gb_per_second"] == pytest.approx(600 * 256e-9 / sorted(limits)[1])
        assert row["ratio"] == sorted(b / a for a, b in zip(seconds, limits, strict=True))[1]
        assert row["state"] == "idle" or 0 <= row["overlap"] <= 1


def test_swap_prints_a_table_and_ignores_the_users_settings(tmp_path):
    arguments = ["--geometries", "3x1x5", "--tokens", "5000", "--limit-size", "4MiB", "--no-disk"]
    done = bench("swap", *arguments, "--folder", tmp_path, KVTIER_CONFIG=str(tmp_path / "none"))
    assert done.returncode == 0, done.stderr
    lines = [line for line in done.stdout.splitlines() if "3x1x5" in line]
    assert len(lines) == 2
    assert "restore from host" in lines[0] and "save to host" in lines[1]


def test_targets_judge_each_figure_by_its_target(disk_folder):
    done = bench("targets", "--smoke", "--repeats", 1, "--folder", disk_folder, "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    rows = report["rows"]
    named = {name: list(group) for name, group in groupby(rows, lambda row: row["name"])}
    assert report["smoke"]
    assert [(row["name"], row["bound"], row["target"]) for row in rows] == [
        *[("restore-host", "at least", 0.9)] * 2,
        *[("save-host", "at least", 0.6)] * 2,
        *[("restore-disk", "at least", 0.9)] * 2,
        *[("write-behind", "at least", 0.85)] * 2,
        *[("hybrid", "at least", target) for target in (0.6, 0.9, 0.9)],
        *[("new-tier", "at least", 0.85)] * 3,
        *[("drives", "at least", 3.5)] * 2,
        *[("small-chunks", "at most", 40e-6)] * 4,
        ("verify", "at least", 0.7),
        ("lookup", "at most", 3),
        ("append", "at most", 3),
        ("memory", "at most", 200 * 2**20 + 1024 * named["memory"][0]["detail"]["chunks"]),
        ("memory", "at most", 200 * 2**20 + 1024 * 500),
        ("memory", "at most", 1024),
        *[("disk-files", "at most", 4 * 2**20)] * 2,
    ]
    for row in rows:
        low, high = row["measured"], row["target"]
        assert row["met"] == (low <= high if row["bound"] == "at most" else high <= low)
    for row, samples in ((*named["lookup"], 10), (*named["append"], 7)):
        pairs = list(zip(row["detail"]["seconds"], row["detail"]["baseline_seconds"], strict=True))
        assert len(pairs) == samples
        assert row["measured"] == statistics.median(ours / theirs for ours, theirs in pairs)
    few, many = (named["memory"][2]["detail"][key]["anonymous_bytes"] for key in ("few", "many"))
    assert named["memory"][2]["measured"] == (many - few) / 400
    for row in named["small-chunks"]:
        assert row["measured"] == row["detail"]["seconds"][0] / 150
    for row in named["disk-files"]:
        assert row["detail"]["turnovers"] >= 20
        assert 2 * 2**20 < row["measured"] <= 4 * 2**20


@pytest.mark.parametrize(
    ("command", "paths"),
    [
        (["remote"], ["restore", "save"] * 8),
        (["s3"], ["restore from S3", "restore from host, S3 hanging"]),
    ],
)
def test_remote_and_s3_report_each_path_beside_its_limit(command, paths, tmp_path):
    case = "--geometry", "tiny", "--tokens", 600, "--repeats", 1
    done = bench(*command, *case, "--folder", tmp_path, "--json")
    assert done.returncode == 0, done.stderr
    rows = json.loads(done.stdout)["rows"]
    assert [row["path"] for row in rows] == paths
    first = rows[0]
    assert first["ratio"] == pytest.approx(first["gb_per_second"] / first["limit_gb_per_second"])
    assert not list(tmp_path.iterdir())


def test_only_chooses_rows(tmp_path):
    done = bench("targets", "--smoke", "--only", "lookup", "--folder", tmp_path)
    assert done.returncode == 0, done.stderr
    (row,) = [line for line in done.stdout.splitlines() if " pass " in line or " miss " in line]
    assert "lookup of 512 tokens" in row
    assert "smoke run" in done.stdout


def test_sigterm_ends_the_daemon_and_deletes_its_folder(tmp_path):
    arguments = [*SMALL, "--no-disk", "--repeats", "1000000", "--folder", tmp_path]
    command = [BIN / "kvtier-bench", "swap", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("round 1 of" in line for line in process.stderr)
            (daemon,) = psutil.Process(process.pid).children()
        finally:
            process.terminate()
            process.communicate()
    assert not daemon.is_running()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("command", "flag", "value"),
    [
        ("swap", "--geometries", "gpt"),
        ("swap", "--geometries", "0x8x128"),
        ("swap", "--tokens", "256,0"),
        ("swap", "--limit-size", "1KiB"),
        ("targets", "--only", "lookups"),
        ("sglang", "--only", "servers"),
    ],
)
def test_a_wrong_flag_is_named(command, flag, value):
    done = CliRunner().invoke(app, [command, flag, value])
    assert done.exit_code == 2
    assert f"Invalid value for {flag}" in Text.from_ansi(done.output).plain


def test_gateway_gives_its_rates_beside_a_bare_proxys(tmp_path):
    sizes = ["--processes", 1, "--callers", 2, "--turns", 2, "--chunks", 20, "--no-large"]
    done = bench("gateway", *sizes, "--folder", tmp_path, "--json")
    assert done.returncode == 0, done.stderr
    for name in ("requests", "chunks"):
        rates = json.loads(done.stdout)[f"{name}_per_core_second"]
        assert 0 < rates["ratio"] == rates["gateway"] / rates["bare_proxy"]
    assert list(tmp_path.iterdir()) == []
