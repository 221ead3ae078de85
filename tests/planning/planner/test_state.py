"""Recurrent state in a plan: against a real daemon, the simulator, and sums by hand."""

import dataclasses
import json

import pytest

from kvtier import InvalidArgument
from kvtier.planning.inputs.synthetic import BLOCK_TOKENS, synthetic_trace
from kvtier.planning.inputs.trace import TraceOptions, TraceRequest
from kvtier.planning.models.config import Config
from kvtier.planning.models.find import from_config
from kvtier.planning.planner.recorded import from_trace
from kvtier.planning.planner.tiering import Tiering, TierShare
from kvtier.planning.planner.worker import WorkerModel
from kvtier.planning.planner.workload import Turns, from_numbers
from kvtier.planning.simulator.four_tiers import simulate_four_tiers
from kvtier.planning.simulator.hardware import Hardware
from kvtier.policy.costs.profiles import LINKS
from tests.planning.planner.families import CONFIGS, config
from tests.support import state
from tests.support.kv import tokens_for

MIB = 2**20
# Qwen3.5-27B: 48 layers of 48 matrices in float32 and 3 inputs of 10,240 channels.
STATE, TOKEN, BLOCK = 48 * (48 * 128 * 128 * 4 + 3 * 10240 * 2), 65536, 784
SNAPSHOT = STATE + BLOCK * TOKEN
ONE_GPU = "--gpu h200 --gpus-per-worker 1 --context 4000 --model"


def model(family):
    return from_config(family, Config(CONFIGS[family]))


@pytest.fixture
def saved(tmp_path):
    def save(fields):
        (tmp_path / "config.json").write_text(json.dumps(fields))
        return tmp_path

    return save


def test_state_counts_in_memory_in_tiers_and_in_writes(plan, run, saved):
    flags = (
        "--disk-size 3TB --disk-writes-per-day unlimited " + ONE_GPU,
        saved(CONFIGS["qwen3.5"]),
    )
    answer = plan(*flags)
    assert (answer["kv_bytes_per_token"], answer["state_bytes_per_session"]) == (TOKEN, STATE)
    assert answer["kv_bytes_per_session"] == 4000 * TOKEN + STATE
    running = 6 * BLOCK * TOKEN + STATE
    assert answer["worker"]["request_bytes"] == running
    assert (
        answer["concurrency"]["limits"]["memory"] == answer["worker"]["kv_memory_bytes"] // running
    )

    stored, disk = answer["stored"], answer["tiers"]["disk"]
    assert (stored["bytes_per_snapshot"], stored["snapshots_per_turn"]) == (
        SNAPSHOT,
        pytest.approx(1.25, abs=0.01),
    )
    # One request in four is all new. The others add too little for a snapshot of the prompt.
    written = (4000 / 4 + 456 * 3 / 4) * TOKEN + 1.25 * SNAPSHOT
    assert stored["bytes_per_turn"] == pytest.approx(written, rel=0.005)
    rate = answer["with_tiering"]["requests_per_second_per_gpu"]
    assert disk["write_bytes_per_day"] == pytest.approx(written * rate * 86400, rel=0.005)
    assert disk["load_seconds"] == pytest.approx(0.002 + (4000 * TOKEN + SNAPSHOT) / 6e9)
    assert "64 KiB for a token and 195.8 MiB for a snapshot" in " ".join(run(*flags).stdout.split())


def test_the_engines_settings_change_the_state(plan, saved):
    folder = saved(CONFIGS["qwen3.5"])
    narrow = plan("--state-dtype bf16 --dtype fp8", *ONE_GPU.split(), folder)
    assert narrow["kv_bytes_per_token"] == TOKEN // 2
    assert narrow["state_bytes_per_session"] == STATE - 48 * 48 * 128 * 128 * 2
    drafting = plan("--mtp-tokens 2", *ONE_GPU.split(), folder)
    assert drafting["kv_bytes_per_token"] == TOKEN // 16 * 17
    wider = STATE + 48 * 2 * 10240 * 2
    assert drafting["worker"]["request_bytes"] == 5 * 800 * 17 * 4096 + 3 * wider
    for flags in ("--state-dtype bf16", "--mtp-tokens 1"):
        with pytest.raises(InvalidArgument, match=f"{flags.split()[0]} is for"):
            plan(flags, "--model", "llama-3.1-8b")


def test_a_model_with_no_attention_is_planned(plan, saved):
    answer = plan(ONE_GPU, saved(CONFIGS["mamba-2"]))
    assert answer["kv_bytes_per_token"] == 0 and answer["with_tiering"]["hit_ratio"] > 0.3
    stored = answer["stored"]
    assert stored["load_bytes_per_session"] == answer["state_bytes_per_session"]


def test_a_worker_has_no_more_gpus_than_the_state_has_groups(plan, saved):
    flags = ("--gpu l40s --model", saved(CONFIGS["falcon-h1"]))
    assert plan(*flags)["worker"]["gpus"] == 2
    assert "vLLM refuses" in " ".join(plan(*flags, "--gpus-per-worker", 4)["warnings"])


def test_whole_loads_take_no_more_than_a_disks_bandwidth():
    workload = from_numbers(8192, None, None, Turns())
    tiering = Tiering(WorkerModel(model("qwen3.5"), workload, "h200", 1, 256))
    for rate, hit_ratio in ((0.1, 0.72), (7, 0.2), (50, 0.001)):
        use = tiering.prompts(rate, 0, [TierShare("disk", LINKS["disk"], 1e18)]).uses["disk"]
        reads = rate * use.hit_ratio * 7936 / 7736 * (7736 * TOKEN + SNAPSHOT)
        assert use.hit_ratio > hit_ratio
        assert reads + rate * use.stored_share * tiering.written_bytes <= 1.02 * 6e9


def test_snapshots_are_those_that_a_daemon_asks_for_and_keeps(make_daemon, plan, saved):
    """Its stand-in model has 64 KiB of state, and so does this Mamba."""
    daemon = make_daemon().start()
    cache = daemon.cache(dataclasses.replace(state.RECURRENT, chunk_tokens=256))
    # So fast that a snapshot pays from about 1,000 tokens on.
    cache.report(prefills=[(0, tokens, tokens * 22e-9) for tokens in (300, 600, 900, 1200) * 4])
    written, kept = 0, []
    for length in range(9000, 9000 + 8 * 456, 456):
        prompt = tokens_for(1, length - 256)
        wanted = cache.plan("chat", prompt).snapshot_at
        state.save(cache, "chat", tokens_for(1, length), [*wanted, length])
        written += len(wanted) + 1
        kept.append(len(daemon.show("chat")["kv"][0]["snapshots"]))

    fields = config("mamba", "Mamba", 1, 1024, None, None, 2048, 128, state_size=13, conv_kernel=4)
    flags = ("--model", saved(fields), "--gpus-per-worker", 1, "--prefill", "1000=0.022ms")
    stored = plan(f"--context {length} --turns 8", *flags)["stored"]
    assert stored["snapshots_per_session"] == pytest.approx(sum(kept) / 8, abs=0.3)
    assert stored["snapshots_per_turn"] == pytest.approx(written / 8, abs=0.2)
    wide = daemon.admin_json("plan", "--live", *map(str, flags), "--state-dtype", "fp32")
    assert wide["warnings"][0].startswith("The daemon stores 65,680 bytes a snapshot")


def test_a_simulated_hit_ends_at_a_snapshot():
    first = list(range(20))
    prompts = [first, [*first, *range(20, 30)], [*first[:18], 40, 41], [*first[:18], 50, 51]]
    requests = [TraceRequest(100 * at, 1024 * len(ids), ids) for at, ids in enumerate(prompts)]
    hardware = Hardware(model("qwen3.5"), capacity_bytes={"host": 2**40})
    runs = [simulate_four_tiers(requests[:count], "lru", 1024, hardware) for count in (1, 2, 3, 4)]
    # The third has KV for 18 blocks, falls back to an interval, and leaves the fourth a snapshot.
    assert [run.hit_tokens // 1024 for run in runs] == [0, 20, 20 + 16, 20 + 16 + 18]
    assert runs[0].written_bytes["host"] == 20 * 1024 * TOKEN + 4 * SNAPSHOT


@pytest.mark.parametrize("family", ["qwen3.5", "mamba-2"])
def test_hit_ratios_agree_with_the_simulator(tmp_path, family):
    requests = synthetic_trace("heavy-tailed", 800)
    rows = (
        {"timestamp": round(at * 1000), "input_length": tokens, "output_length": 0, "hash_ids": ids}
        for at, tokens, ids, *_ in requests
    )
    (path := tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
    workload = from_trace(path, TraceOptions(BLOCK_TOKENS), None, Turns())
    tiering = Tiering(WorkerModel(model(family), workload, "h100", 1, 256))
    for size_bytes in (8e9, 32e9):
        hardware = Hardware(model(family), capacity_bytes={"host": int(size_bytes)})
        simulated = simulate_four_tiers(requests, "lru", BLOCK_TOKENS, hardware).hit_ratio
        estimate = tiering.found_ratio(size_bytes, workload.prefixes.rate)
        assert estimate == pytest.approx(simulated, abs=0.03)


@pytest.mark.parametrize("policy", ["learned", "lru", "threshold"])
def test_snapshots_go_through_all_simulated_tiers(policy):
    sizes = {"gpu": 2000 * MIB, "host": 4000 * MIB, "disk": 20_000 * MIB, "s3": 2**50}
    hardware = Hardware(model("qwen3.5"), capacity_bytes=sizes)
    requests = synthetic_trace("memoryless", 150)
    result = simulate_four_tiers(requests, policy, BLOCK_TOKENS, hardware)
    cold = simulate_four_tiers(requests, "recompute", BLOCK_TOKENS, hardware)
    assert result.hit_tokens_by_tier["disk"] > 0 and result.prefill_seconds < cold.prefill_seconds
