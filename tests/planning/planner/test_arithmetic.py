"""The closed forms against simulations that share none of their arithmetic."""

import json
from collections import deque
from dataclasses import replace

import numpy as np
import pytest

from kvtier.planning.inputs.synthetic import BLOCK_TOKENS, synthetic_trace
from kvtier.planning.inputs.trace import TraceOptions
from kvtier.planning.models.find import find_model
from kvtier.planning.planner.catalog import Prices
from kvtier.planning.planner.queueing import Queue
from kvtier.planning.planner.recorded import from_trace
from kvtier.planning.planner.retention import retention_by_tier
from kvtier.planning.planner.tiering import Tiering, TierShare
from kvtier.planning.planner.worker import WorkerModel
from kvtier.planning.planner.workload import Turns, from_numbers, with_turns
from kvtier.planning.simulator.one_tier import simulate_one_tier
from kvtier.policy.costs.profiles import LINKS, PUBLISHED

MODEL = find_model("llama-3.1-8b")


def engine(worker, rate, count, slots):
    """Continuous batching, step by step. Returns the p90 first token, token time and in flight."""
    rng = np.random.default_rng(0)
    picks = rng.integers(len(worker.workload.input_tokens), size=count)
    inputs, outputs = worker.workload.input_tokens[picks], worker.workload.output_tokens[picks]
    arrivals = np.cumsum(rng.exponential(1 / rate, count))
    waiting = deque(zip(arrivals.tolist(), inputs.tolist(), outputs.tolist(), strict=True))
    now, batch, firsts, decoding, held = 0.0, [], [], 0.0, 0.0
    while waiting or batch:
        if not batch:
            now = max(now, waiting[0][0])
        if waiting and waiting[0][0] <= now and len(batch) < slots:
            at, prompt, reply = waiting.popleft()
            now += PUBLISHED.seconds(0, prompt)
            firsts.append(now - at)
            batch.append([prompt, prompt + reply - 1, now, at])
            continue
        now += (MODEL.weight_bytes + sum(one[0] for one in batch) * 128 * 1024) / (0.7 * 3.35e12)
        for one in batch:
            one[0] += 1
            if one[0] >= one[1]:
                decoding += now - one[2]
                held += now - one[3]
        batch = [one for one in batch if one[0] < one[1]]
    return np.percentile(firsts, 90), decoding / (outputs - 1).sum(), held / now


@pytest.mark.parametrize(("rate", "slots"), [(1.5, 256), (4.5, 256), (2.0, 6)])
def test_the_queue_agrees_with_a_stepped_engine(rate, slots):
    workload = from_numbers(4000, 16000, 64, Turns(1))
    replies = 1.0 + np.random.default_rng(1).geometric(1 / 63, len(workload.input_tokens))
    worker = WorkerModel(MODEL, replace(workload, output_tokens=replies), "h100", 1, slots)
    load = Queue(worker, Tiering(worker), [], False).at(rate)
    first, token, in_flight = engine(worker, rate, 6000, slots)
    assert load.first_token_seconds == pytest.approx(first, rel=0.1)
    assert load.token_seconds == pytest.approx(token, rel=0.1)
    assert load.in_flight == pytest.approx(in_flight, rel=0.1)


@pytest.mark.parametrize("shape", ["memoryless", "heavy-tailed", "documents"])
def test_hit_ratios_agree_with_the_lru_simulator(tmp_path, shape):
    requests = synthetic_trace(shape, 2000)
    rows = (
        {"timestamp": round(at * 1000), "input_length": tokens, "output_length": 0, "hash_ids": ids}
        for at, tokens, ids, *_ in requests
    )
    (path := tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
    workload = from_trace(path, TraceOptions(BLOCK_TOKENS), None, Turns())
    tiering = Tiering(WorkerModel(MODEL, workload, "h100", 1, 256))
    for blocks in (100, 400, 1600):
        size_bytes = blocks * BLOCK_TOKENS * tiering.token_bytes
        simulated = simulate_one_tier(requests, "lru", BLOCK_TOKENS, blocks).hit_ratio
        estimate = tiering.found_ratio(size_bytes, workload.prefixes.rate)
        assert estimate == pytest.approx(simulated, abs=0.03)


def two_gaps():
    """Half the requests return with all of 10,000 tokens: half after 10 s, and half after 1,000."""
    inputs = np.full(4000, 10_000.0)
    gaps = [10.0] * 1000 + [1000.0] * 1000
    workload = with_turns("", inputs, inputs * 0, inputs, Turns(2, 0, 0), (), gaps)
    return WorkerModel(MODEL, workload, "h100", 1, 256)


def test_a_tier_holds_kv_until_its_return_or_the_horizon():
    tiering, session = Tiering(two_gaps()), 10_000 * 128 * 1024
    held = session * (0.25 * 10 + 0.75 * 100)
    assert tiering.held_bytes(100) == pytest.approx(held)
    assert tiering.horizon_seconds(3 * held, rate=3) == pytest.approx(100)
    assert tiering.found_ratio(3 * held, rate=3) == pytest.approx(0.25)
    assert tiering.found_ratio(30 * held, rate=3) == pytest.approx(0.5)


@pytest.mark.parametrize(("price", "keep"), [(0.1, 1000), (3.24, 10), (1000, 0)])
def test_kv_is_kept_for_as_long_as_its_rent_allows(price, keep):
    worker, host = two_gaps(), TierShare("host", LINKS["host"], 0)
    kept = retention_by_tier(worker, Tiering(worker), [host], set(), Prices(host=price))["host"]
    assert kept.keep_seconds == pytest.approx(keep)
    saved_dollars = (0.26 - 0.001 - 1.31072 / 48) * 3 / 3600
    rent_dollars_per_second = 1.31072 * price / (730 * 3600)
    assert kept.break_even_seconds == pytest.approx(saved_dollars / rent_dollars_per_second)


def test_a_disk_gives_no_more_than_its_bandwidth():
    tiering, disk = Tiering(two_gaps()), TierShare("disk", LINKS["disk"], 1e18)
    for rate in (0.01, 3, 300):
        use = tiering.prompts(rate, 0, [disk]).uses["disk"]
        reads = rate * use.hit_ratio * 10_000 * tiering.token_bytes
        writes = rate * use.stored_share * tiering.new_bytes
        assert 0 < reads + writes <= 1.02 * 6e9
        assert (use.stored_share < 1) == (rate == 300)
