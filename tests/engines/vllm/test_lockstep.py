"""Under `external_launcher` each rank has a scheduler. Here each is an engine on a thread."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvtier
from tests.engines.vllm import stubs
from tests.engines.vllm.engine import Engine, sent
from tests.support.kv import tokens_for
from tests.support.requests import requests_of

RANKS = 2
PROMPTS = [tokens_for(seed, 600) for seed in range(4)]
LAUNCHED = {"parallel_config.distributed_executor_backend": "external_launcher"}


class Group(threading.local):
    world_size, cpu_group = RANKS, None


@pytest.fixture
def launch(start, monkeypatch):
    """Runs `script(engine, rank)` on all ranks, which must schedule the same steps."""
    group, barrier, said = Group(), threading.Barrier(RANKS, timeout=30), [None] * RANKS
    schedule = Engine._schedule

    def gather(into, value, _):
        said[group.rank_in_group] = value
        barrier.wait()
        into[:] = sent(said)
        barrier.wait()

    def record(engine):
        scheduled = schedule(engine)
        group.steps.append((list(scheduled.values()), len(engine.pool.free)))
        return scheduled

    def run(script, options, rank):
        group.rank_in_group, group.steps = rank, []
        return script(start(changes=LAUNCHED, **options), rank), group.steps

    def launch(script, *, stays_in_step=True, **options):
        with ThreadPoolExecutor(RANKS) as threads:
            first, *others = threads.map(lambda rank: run(script, options, rank), range(RANKS))
        assert not stays_in_step or all(other == first for other in others)
        return first[0]

    monkeypatch.setattr(stubs, "process", threading.local())
    monkeypatch.setattr(stubs.package.scheduler.peers, "_groups", lambda: [group])
    monkeypatch.setattr(torch.distributed, "all_gather_object", gather)
    monkeypatch.setattr(Engine, "_schedule", record)
    return launch


def hits(engine):
    requests = [engine.add(prompt, 3) for prompt in PROMPTS]
    engine.drain()
    return [request.promised for request in requests]


def test_the_ranks_take_the_same_steps_though_one_is_slow_and_fails_a_load(launch, daemon, session):
    def script(engine, rank):
        transfers = engine.ranks[0].connector._worker._transfers
        end_load = transfers._end_load

        def end_late(load, parts):
            time.sleep(0.01)
            end_load(load, None if load.number == 1 else parts)

        if rank:
            transfers._end_load = end_late
        return hits(engine), hits(engine), engine.failed_requests

    assert launch(script) == ([0] * 4, [592] * 4, 1)
    # Only the first rank reports, and what failed on the other is no hit.
    found = requests_of(daemon, session, 8)
    assert sorted(one["sources"].get("host", 0) for one in found) == [0] * 5 + [592] * 3


def test_an_update_of_one_rank_is_a_miss_on_all(launch):
    def script(engine, rank):
        hits(engine)
        found = []
        for weights in ("second", "first"):
            if rank:
                engine.update(weights)
            found.append(engine.run(PROMPTS[0], 1).promised)
        engine.sleep()
        engine.wake_up()
        return [*found, engine.run(PROMPTS[0], 1).promised]

    assert launch(script) == [0, 592, 592]


def test_an_outage_is_a_miss_on_all(launch, frail):
    def script(engine, rank):
        hits(engine)
        if not rank:
            frail.kill()
        return hits(engine)

    assert launch(script) == [0] * 4


def test_a_call_on_one_rank_amid_saves_is_an_error_and_no_hang(launch):
    def script(engine, rank):
        request = engine.add(PROMPTS[0], 1)
        engine.step_until(lambda: request.stop)
        with pytest.raises(kvtier.InvalidArgument, match="on every rank"):
            (engine.sleep if rank else engine.step)()

    launch(script, stays_in_step=False)
