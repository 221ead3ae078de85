"""The search for the cheapest fleet: against trying everything, and what a buyer relies on."""

import itertools
import math
import random
import tomllib
from dataclasses import replace

import pytest

from kvtier.planning.models.find import find_model
from kvtier.planning.planner.catalog import GPUS, Prices, Server
from kvtier.planning.planner.inputs import PlanInputs
from kvtier.planning.planner.queueing import Goals
from kvtier.planning.planner.search import search
from kvtier.planning.planner.sizing import WorkerKind
from kvtier.planning.planner.workload import Turns, from_numbers
from kvtier.server.config.settings import Settings

GIB = 2**30
LARGE = "--model llama-3.1-70b --users 20000"
SMALL = "--model llama-3.1-8b --gpu h100 --gpus-per-worker 1 --rate 200"


def test_h200s_come_in_workers_of_8_and_are_no_more_than_h100s(plan):
    answer = plan(f"{LARGE} --gpu h100,h200")
    h100, h200 = answer["alternatives"]
    assert (h200["gpu"], h200["gpus_per_worker"], h200["gpus_needed"]) == ("h200", 8, 176)
    assert (h100["gpu"], h100["gpus_needed"]) == ("h100", 192)
    assert answer["fleet"]["dollars_per_month"] == h100["dollars_per_month"]
    assert 0 < answer["fleet"]["drive_writes_per_day"] <= 3.001
    disk = answer["tiers"]["disk"]
    assert disk["write_bytes_per_day"] <= 3.001 * disk["size_bytes"]


def test_168_h200s_do_only_with_drives_that_are_sturdy_enough(plan):
    flags = f"{LARGE} --gpu h200 --gpus-per-worker 8"
    worn, sturdy = (plan(flags, *more) for more in (
        ("--disk-writes-per-day", "unlimited"), ("--drive-writes", 30)
    ))  # fmt: skip
    assert worn["gpus_needed"] == sturdy["gpus_needed"] == 168
    assert "it is rated for 3 (--drive-writes)" in worn["warnings"][-1]
    assert not sturdy["warnings"] and sturdy["fleet"]["drive_writes_per_day"] <= 30


def test_traffic_that_never_returns_gets_no_tier(plan, run):
    flags = f"{LARGE} --gpu h200 --turns 1"
    answer = plan(flags)
    assert [tier["size_bytes"] for tier in answer["tiers"].values()] == [0] * 4
    assert answer["fleet"]["dollars_per_month"] == answer["gpus_needed"] * 4 * 730
    assert plan(f"{flags} --host-price 0 --disk-price 0")["fleet"]["settings"] == {}
    assert "No tier pays for itself" in " ".join(run(flags).stdout.split())


def test_the_bill_is_the_parts_at_their_prices(plan):
    prices = "--gpu-price 2 --host-price 1 --disk-price 0.05 --s3-price 0.01"
    answer = plan(f"{SMALL} {prices} --host-memory 100GB --disk-size 5TB --s3-size 1TB")
    fleet, gpus = answer["fleet"], answer["gpus_needed"]
    drives = gpus // 8 * 11 + math.ceil(gpus % 8 * 5 / 3.84)
    assert (fleet["servers"], fleet["drives"]) == (math.ceil(gpus / 8), drives)
    assert "comes to 11 drives in a server that holds 8" in " ".join(answer["warnings"])
    # A turn has 1,366 new tokens, in chunks of 256 that are each put once and got once.
    requests = 200 * 1366 / 256 * 730 * 3600 * (0.005 + 0.0004) / 1000
    parts = {"gpus": gpus * 2 * 730, "host": gpus * 100, "disk": fleet["drives"] * 192}
    assert fleet["dollars"] == pytest.approx(parts | {"s3": gpus * 10 + requests}, rel=0.001)
    assert fleet["dollars_per_month"] == pytest.approx(sum(fleet["dollars"].values()))


@pytest.mark.parametrize(("worker_gpus", "disk", "each"), [(8, "4TB", 2), (16, "1TB", 1)])
def test_every_server_is_billed_the_drives_that_it_is_told_to_have(plan, worker_gpus, disk, each):
    flags = f"--gpu h100 --gpus 64 --gpus-per-worker {worker_gpus} --disk-size {disk} --s3-size 0"
    fleet = plan(f"{LARGE} {flags} --host-memory 1TiB")["fleet"]
    assert (fleet["servers"], fleet["drives_per_server"], fleet["drives"]) == (8, each, 8 * each)
    assert fleet["dollars"]["disk"] == pytest.approx(8 * each * 3840 * 0.08)


def test_a_price_decides_between_gpus(plan):
    flags = "--model llama-3.1-8b --gpus-per-worker 1 --rate 200 --turns 1"
    assert len((free := plan(flags))["alternatives"]) == 5 and free["fleet"]["gpu"] != "h200"
    assert plan(f"{flags} --gpu-price h200=1")["fleet"]["gpu"] == "h200"
    assert [one["gpu"] for one in plan(f"{flags} --gpu-price 9")["alternatives"]] == ["h100"]


def test_a_server_is_not_overfilled_and_a_daemon_takes_its_settings(plan):
    server = "--server-gpus 4 --server-memory 200GiB --server-drives 3 --drive-size 7.68TB"
    fleet = plan(
        f"{SMALL} {server} --context 16000 --host-price 0 --disk-price 0.001 --drive-writes 5"
    )["fleet"]
    assert fleet["servers"] == math.ceil(fleet["gpus"] / 4)
    assert (fleet["host_bytes_per_server"], fleet["drives_per_server"]) == (200 * GIB, 3)
    text = "\n".join(f'{name} = "{value}"' for name, value in fleet["settings"].items())
    settings = Settings(**tomllib.loads(text))
    assert (settings.host_memory, settings.disk_size) == (200 * GIB, 7.68e12)
    assert settings.disk_writes_per_day == 5 * 7.68e12


def test_dearer_tiers_make_do_with_the_gpus_that_are_there(plan):
    flags = f"{SMALL} --context 16000 --host-price 8"
    free = plan(flags)
    fewer = plan(flags, "--gpus", free["gpus_needed"] - 2)
    assert fewer["gpus_needed"] <= fewer["fleet"]["gpus"] == free["gpus_needed"] - 2
    assert fewer["fleet"]["dollars_per_month"] > free["fleet"]["dollars_per_month"]


def test_a_system_prompt_is_computed_once_and_held_once(plan):
    flags = f"{SMALL} --turns 1 --context 4256"
    shared, own = plan(f"{flags} --system-tokens 3000"), plan(flags)
    assert shared["with_tiering"]["hit_ratio"] == pytest.approx(3000 / 4000)
    assert shared["worker"]["request_bytes"] == 1256 * 128 * 1024
    assert shared["stored"]["tokens_per_turn"] == 1256
    assert shared["gpus_needed"] < 0.7 * own["gpus_needed"] and not shared["fleet"]["host_bytes"]
    # An engine that keeps nothing gets it from the smallest host tier.
    bare = plan(f"{flags} --system-tokens 3000 --no-prefix-cache")
    assert bare["fleet"]["host_bytes_per_server"] == 64 * GIB
    assert bare["tiers"]["host"]["hit_ratio"] == pytest.approx(0.75)
    assert bare["worker"]["request_bytes"] == own["worker"]["request_bytes"]


def test_a_system_prompt_is_not_counted_again_in_a_return(plan):
    answer = plan(f"{SMALL} --context 4256 --system-tokens 3000 --host-memory 9TiB --disk-size 0")
    assert answer["check"]["hit_ratio"] == pytest.approx((3000 + 3 * 3800) / 4 / 4000, abs=0.001)


def any_inputs(dice):
    context = int(2 ** dice.uniform(10, 14.5))
    turns = Turns(dice.choice([1, 2, 5, 20]), 2 ** dice.uniform(2, 10), dice.choice([20, 200]))
    shared = dice.choice([0, 0, context // 4])
    workload = from_numbers(
        context, context * dice.choice([1, 3]), dice.choice([16, 256]), turns, shared
    )
    hourly = dice.uniform(1, 6)
    return PlanInputs(
        find_model(dice.choice(["llama-3.1-8b", "qwen2.5-32b", "llama-3.1-70b"])),
        workload,
        ("h100",),
        Goals(dice.uniform(1.5, 4), dice.uniform(0.02, 0.08)),
        users=2 ** dice.uniform(6, 16),
        prices=Prices(dict.fromkeys(GPUS, hourly), dice.choice([0.3, 3.24])),
        server=Server(drive_writes_per_day=dice.choice([1, 3, 30])),
    )


@pytest.mark.parametrize("seed", range(2))
def test_no_fleet_on_offer_is_cheaper(seed):
    small = Server(memory_bytes=128 * GIB, drives=2)
    inputs = replace(any_inputs(random.Random(seed)), server=small, sizes={"s3": 0})
    inputs = replace(inputs, gpus_per_worker=search(inputs).best.worker.gpus)
    kind = WorkerKind(inputs, *inputs.workers("h100"))
    choices = itertools.product(*(range(last + 1) for last in kind.largest))
    every = [kind.sized(kind.storage(choice), inputs.goals).dollars for choice in choices]
    assert len(set(every)) > 8 and search(inputs).best.dollars == min(every)


def easier(inputs, dice):
    first, later = inputs.goals
    factor = dice.choice([1.05, 2])
    yield replace(inputs, gpu_kinds=(dice.choice(["h200", "b200"]),))
    yield replace(
        inputs, goals=Goals(*dice.choice([(first * factor, later), (first, later * factor)]))
    )
    yield replace(inputs, users=inputs.users / factor)


@pytest.mark.parametrize("seed", range(3))
def test_a_better_gpu_a_looser_goal_or_fewer_users_never_need_more(seed):
    """Dollars, as memory can stand in for GPUs. With the tiers given, GPUs too."""
    dice = random.Random(seed)
    inputs = any_inputs(dice)
    best = search(inputs).best
    assert best.goals == inputs.goals
    sizes = {tier.name: int(tier.size_bytes) for tier in best.tiers}
    given = {"sizes": sizes, "gpus_per_worker": best.worker.gpus}
    gpus = search(replace(inputs, **given)).best.gpus_needed
    for other in easier(inputs, dice):
        assert search(other).best.dollars <= best.dollars
        assert search(replace(other, **given)).best.gpus_needed <= gpus
