import json
import os
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from kvtier import InvalidArgument
from kvtier.cli.admin import app
from kvtier.planning.inputs.synthetic import synthetic_trace
from kvtier.planning.inputs.trace import TraceRequest, distinct_blocks, read_trace
from kvtier.planning.simulator.four_tiers import simulate_four_tiers
from kvtier.planning.simulator.hardware import Hardware
from kvtier.planning.simulator.hindsight import Hindsight
from kvtier.planning.simulator.one_tier import simulate_one_tier
from kvtier.planning.simulator.replay import NAMESPACE
from kvtier.planning.simulator.sweep import capacities
from kvtier.policy.eviction.ages import EDGES
from kvtier.policy.eviction.base import Use
from kvtier.policy.eviction.learned.features import describe
from kvtier.policy.eviction.learned.hazard import Hazard
from kvtier.policy.eviction.settings import PolicySettings

BLOCK_BYTES = 256 * 128 * 1024
TRACES = os.environ.get("TEST_TRACES_DIR")


def test_a_trace_file_gives_the_hits_that_are_worked_out_by_hand(tmp_path):
    """Two prompts take turns in a tier with room for one and a half. The last block is short."""
    rows = [
        {"timestamp": at, "input_length": 700, "hash_ids": [f"{at % 2} head", f"{at % 2} tail"]}
        for at in range(4)
    ]
    (path := tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
    lru, belady = (simulate_one_tier(read_trace(path, 512), it, 512, 3) for it in ("lru", "belady"))
    assert lru.by_request == [0, 0, 512, 512]
    assert belady.by_request == [0, 0, 700, 512]


def test_learned_closes_a_quarter_of_the_gap_on_conversations_that_pause():
    requests = synthetic_trace("periodic", 1500)
    lru, learned, belady = (
        simulate_one_tier(requests, policy, 256, 400).hit_ratio
        for policy in ("lru", "learned", "belady")
    )
    assert belady > learned >= lru + 0.25 * (belady - lru)


def test_traffic_without_a_pattern_is_ranked_as_by_lru_and_soon_trains_no_network():
    """By chance, this trace seems to have one for a while."""
    requests, hazard = synthetic_trace("memoryless", 8000)[:1200], Hazard()
    learned = simulate_one_tier(requests, "learned", 256, 200, hazard)
    assert learned.hit_ratio > simulate_one_tier(requests, "lru", 256, 200).hit_ratio - 0.01
    assert hazard.mixture.steps < 100


def test_hindsight_has_no_cold_start():
    requests = synthetic_trace("periodic", 600)
    hazard = Hindsight(requests, 256, folds=1)
    foreseen, learned, belady = (
        simulate_one_tier(requests, name, 256, 400, given).hit_ratio
        for name, given in [("learned", hazard), ("learned", None), ("belady", None)]
    )
    assert learned + 0.02 < foreseen < belady


@pytest.mark.parametrize(("folds", "remembers"), [(1, True), (2, False)])
def test_hindsight_with_folds_is_not_told_a_requests_own_return(folds, remembers):
    """Only the replies of one length are ever followed up, and they are all in one fold."""
    firsts = [TraceRequest(at, 256, [at], 50 + 950 * (at % 2)) for at in range(200)]
    nexts = [TraceRequest(at + 9.5, 512, [at, 200 + at], 50) for at in range(1, 200, 2)]
    hazard = Hindsight(sorted(firsts + nexts), 256, folds)
    counts = {"forks": 0, "turn": 1, "own_tokens": 256, "new_tokens": 256, "passed_tokens": 0}
    features = describe(Use(0, True, 256, output_tokens=1000), None, **counts, family=NAMESPACE)
    chance = hazard.forecast(features, np.zeros(1)).chance[0, np.searchsorted(EDGES, 20)]
    assert (chance > 0.6) == remembers


@pytest.mark.parametrize(
    ("name", "capacity", "lru", "belady"),
    [
        ("chat.jsonl", 1827, 0.0535, 0.2512),
        ("chat.jsonl", 3655, 0.0808, 0.3204),
        ("chat.jsonl", 9139, 0.1996, 0.3736),
        ("chat.jsonl", 18279, 0.2844, 0.3736),
        ("agents.jsonl.gz", 1475, 0.1760, 0.4556),
        ("agents.jsonl.gz", 2950, 0.3411, 0.6400),
        ("agents.jsonl.gz", 7375, 0.7234, 0.8537),
        ("agents.jsonl.gz", 14750, 0.8924, 0.9325),
    ],
)
@pytest.mark.skipif(not TRACES, reason="TEST_TRACES_DIR names no folder of the public traces")
def test_lru_and_belady_give_the_reference_hit_ratios(name, capacity, lru, belady):
    """docs/benchmarks.md says where the traces come from."""
    requests = public_trace(name)
    assert capacity in capacities(distinct_blocks(requests))
    got = [simulate_one_tier(requests, it, 512, capacity).hit_ratio for it in ("lru", "belady")]
    assert got == pytest.approx([lru, belady], abs=5e-5)


@lru_cache(1)
def public_trace(name):
    return read_trace(Path(TRACES, name), 512)


def by_definition(requests, policy, capacity):
    ranks, hits = {}, []
    for at, request in enumerate(requests):
        hits.append(256 * sum(block in ranks for block in request.blocks))
        for depth, block in enumerate(request.blocks):
            later = (to for to in range(at + 1, len(requests)) if block in requests[to].blocks)
            ranks[block] = (at if policy == "lru" else -next(later, len(requests))), -depth
        ranks = dict(sorted(ranks.items(), key=lambda item: item[1], reverse=True)[:capacity])
    return hits


@pytest.mark.parametrize("capacity", [0, 1, 7, 90])
@pytest.mark.parametrize("policy", ["lru", "belady"])
def test_lru_and_belady_match_their_definitions(policy, capacity):
    requests = synthetic_trace("trees", 200)
    got = simulate_one_tier(requests, policy, 256, capacity).by_request
    assert got == by_definition(requests, policy, capacity)


def test_a_trace_cut_short_gives_the_same_early_results():
    requests = synthetic_trace("documents", 1000)
    whole = simulate_one_tier(requests, "learned", 256, 150)
    cut = simulate_one_tier(requests[:600], "learned", 256, 150)
    assert cut.by_request == whole.by_request[:600]
    assert whole.hit_ratio > simulate_one_tier(requests, "lru", 256, 150).hit_ratio + 0.03


@pytest.mark.parametrize("scale", [0.01, 500])
def test_a_rhythm_is_learned_on_any_time_scale(scale):
    requests = [it._replace(at=it.at * scale) for it in synthetic_trace("periodic", 1000)]
    learned, lru = (simulate_one_tier(requests, it, 256, 400) for it in ("learned", "lru"))
    assert learned.hit_ratio > lru.hit_ratio + 0.1


def machine(**blocks):
    return Hardware(capacity_bytes={name: count * BLOCK_BYTES for name, count in blocks.items()})


def test_times_to_first_token_worked_out_by_hand():
    first, other = list(range(40)), list(range(40, 80))
    requests = [TraceRequest(100 * at, 10240, ids) for at, ids in enumerate([first, other, first])]
    hardware = machine(host=40, disk=100)
    compute, load = 10.24 * 0.0213 + 10.24**2 * 0.00047, 0.002 + 40 * BLOCK_BYTES / 6e9

    def last(name, settings=None):
        got = simulate_four_tiers(requests, name, 256, hardware, settings)
        return 3 * got.ttft_mean_seconds - 2 * compute, got

    seconds, lru = last("lru")
    assert seconds == pytest.approx(load, rel=0.001)
    assert lru.hit_tokens_by_tier == {"disk": 10240}
    assert lru.written_bytes["disk"] == 80 * BLOCK_BYTES
    assert last("recompute")[0] == pytest.approx(compute)
    assert last("threshold", PolicySettings(swap_seconds=150))[0] == pytest.approx(compute)
    assert 0.5 * load < last("learned")[0] < 0.56 * load
    queued = simulate_four_tiers(requests[:1] * 3, "recompute", 256, replace(hardware, workers=1))
    assert queued.ttft_mean_seconds == pytest.approx(2 * compute)


def test_learned_gives_the_first_token_soonest():
    requests = synthetic_trace("memoryless", 400)
    hardware = machine(gpu=20, host=100, disk=300, s3=10**6)
    means = {
        name: simulate_four_tiers(requests, name, 256, hardware).ttft_mean_seconds
        for name in ("learned", "lru", "threshold", "recompute")
    }
    assert min(means, key=means.get) == "learned"


@pytest.fixture
def command(tmp_path):
    rows = [{"timestamp": at, "input_length": 700, "hash_ids": [0, 1 + at % 2]} for at in range(4)]
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))

    def run(options, before=()):
        arguments = [*before, "simulate", str(tmp_path / "trace"), *options.split()]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    return run


def test_json_may_be_asked_for_before_the_command(command):
    assert json.loads(command("--capacity-blocks 3", before=["--json"]).stdout)["requests"] == 4


@pytest.mark.parametrize("policy", ["lru", "belady", "learned"])
def test_the_command_prints_json(command, policy):
    got = json.loads(
        command(f"--block-tokens 512 --capacity-blocks 3 --policy {policy} --json").stdout
    )
    assert (got["hit_tokens"], got["input_tokens"]) == (512 + 2 * 700, 4 * 700)


@pytest.mark.parametrize("options", ["--sweep", "--sweep --model llama-3.1-8b"])
def test_the_command_sweeps_and_plots(command, options, tmp_path):
    pytest.importorskip("matplotlib")
    result = command(f"{options} --plot {tmp_path}/sweep.svg")
    assert result.exit_code == 0 and "Simulated" in result.stdout
    assert "learned" in (tmp_path / "sweep.svg").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "--capacity-blocks"),
        ("--sweep --policy fifo", "belady"),
        ("--sweep --block-tokens 4096", "line 1"),
        ("--sweep --plot out.doc", "plot"),
        ("--model absent.json", "absent.json"),
        ("--model llama-3.1-8b --host-memory 0", "host tier"),
        ("--sweep --workers 8", "--workers has no effect"),
    ],
)
def test_the_command_says_what_to_change(command, options, message):
    with pytest.raises(InvalidArgument, match=message):
        command(options)


@pytest.mark.parametrize("option", ["--host-memory lots", "--disk-speed 0", "--workers 0"])
def test_a_malformed_value_is_a_usage_error(command, option):
    result = command(f"--model llama-3.1-8b {option}")
    assert result.exit_code == 2 and option.split()[0] in result.stderr


@pytest.mark.parametrize("policy", ["learned", "lru"])
def test_a_write_budget_saves_more_by_worth_than_first_come(policy):
    requests = synthetic_trace("memoryless", 600)
    seconds = requests[-1].at - requests[0].at
    hardware = machine(host=100, disk=10**5)

    def run(**changes):
        return simulate_four_tiers(requests, policy, 256, replace(hardware, **changes))

    budget_bytes = run(disk_write_bytes_per_day=float("inf")).written_bytes["disk"] / 4
    per_day = budget_bytes * 86400 / (seconds + 600)
    retention, first_come = (
        run(disk_write_bytes_per_day=per_day, is_first_come=flag) for flag in (False, True)
    )
    assert retention.written_bytes["disk"] <= 1.02 * budget_bytes
    assert retention.prefill_seconds < first_come.prefill_seconds
