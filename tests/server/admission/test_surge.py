"""The overload benchmark: its targets on the fake clock, and its command at a tiny size."""

import json
import random
import statistics

import pytest
from kvtier_bench.cli import app
from kvtier_bench.overload.figures import summarize
from kvtier_bench.overload.oracle import Holding, best_estimates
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


def test_the_oracle_knows_what_is_no_secret_and_cannot_know_the_rest():
    dice = random.Random(0)
    lengths = [dice.lognormvariate(0, 0.2) for _ in range(300)]
    waits = [(10 * at, took + 1e-6) for at, took in enumerate(lengths)]

    def errors(is_secret):
        holdings = [
            Holding(at, at + wait * is_secret, at + took, 1, took, 9)
            for (at, wait), took in zip(waits, lengths, strict=True)
        ]
        estimates = best_estimates(waits, holdings, 0.2, 0.2)
        return [abs(best / took - 1) for best, took in zip(estimates, lengths, strict=True)]

    assert max(errors(is_secret=False)) < 0.2
    # Within a fifth is within one standard deviation.
    within = statistics.fmean(error <= 0.2 for error in errors(is_secret=True))
    assert within == pytest.approx(0.68, abs=0.08)


def test_the_command_runs(tmp_path):
    arguments = ["overload", "--service", "100ms", "--duration", "1.5s", "--noise", "0.2"]
    places = ["--folder", str(tmp_path), "--json"]
    done = CliRunner().invoke(app, [*arguments, *places], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    report = json.loads(done.stdout)
    assert 0 < report["targets"]["peak_admitted_share"]["measured"] <= 1
    assert sum(phase["requests"] for phase in report["phases"].values()) > 100
