"""The overload benchmark: its targets on the fake clock, and its command at a tiny size."""

import json

from kvtier_bench.cli import app
from kvtier_bench.overload.figures import summarize
from kvtier_bench.overload.workload import Workload
from typer.testing import CliRunner

from tests.server.admission.surge import Surge


def test_a_surge_spares_paid_conversations_and_moves_the_ladder_once():
    workload = Workload(phases=(30, 50, 35))
    surge = Surge(workload)
    found = summarize(workload, surge.record)
    assert [name for name, target in found["targets"].items() if not target["met"]] == []
    assert found["targets"]["ladder"]["ups"] == 8
    overload = found["phases"]["overload"]
    assert overload["refused_new"] > 500
    assert overload["refused_existing_paid"] == 0
    late = [reading for reading in surge.record.readings if 60 < reading.at < 80]
    assert all(2 < reading.load < 4 for reading in late)
    assert sum(reading.held_share for reading in late) / len(late) > 0.7


def test_the_command_runs(tmp_path):
    arguments = ["overload", "--service", "100ms", "--duration", "1.5s", "--noise", "0.2"]
    places = ["--folder", str(tmp_path), "--json"]
    done = CliRunner().invoke(app, [*arguments, *places], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    report = json.loads(done.stdout)
    assert 0 < report["targets"]["peak_admitted_share"]["measured"] <= 1
    assert sum(phase["requests"] for phase in report["phases"].values()) > 100
