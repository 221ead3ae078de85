import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from kvtier import InvalidArgument
from kvtier.cli.admin import app
from kvtier.planning.inputs.synthetic import synthetic_trace
from kvtier.planning.inputs.trace import TraceRequest, read_trace
from kvtier.planning.simulator.four_tiers import simulate_four_tiers
from kvtier.planning.simulator.hardware import Hardware
from kvtier.planning.simulator.one_tier import simulate_one_tier
from kvtier.policy.eviction.settings import PolicySettings

BLOCK_BYTES = 256 * 128 * 1024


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
